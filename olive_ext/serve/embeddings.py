"""OpenAI's route for embeddings."""

import asyncio
import base64
import threading
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BeforeValidator, Field

from olive_ext.runtime import options
from olive_ext.runtime.embedder import MAX_TEXTS, Embedder
from olive_ext.serve.completions import Text, as_batch
from olive_ext.serve.fields import OpenAiFields
from olive_ext.serve.replies import long_reply
from olive_ext.serve.requests import ServerState, on_leaving, read_json, record_of

_AT_ONCE = 8
_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class _Embeddings(OpenAiFields):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("add_special_tokens", "normalize", "use_activation"), (True,)),
        **{"embd_normalize": (2,), "embed_dtype": ("float32",), "endianness": ("native", "little"), "messages": ()},
        "truncate_prompt_tokens": (-1,),
    }

    input: Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True), BeforeValidator(as_batch)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: options.Count | None = None
    prompt_name: Annotated[str, Field(max_length=256)] | None = None
    input_type: Literal["query", "document", "passage"] | None = None
    truncate: bool = True

    def prompt_for(self, embedder: Embedder) -> str | None:
        """A model that has no prompt for a type of input needs none."""
        names = _PROMPTS.get((self.input_type or "").replace("passage", "document"), ())
        return self.prompt_name or next((name for name in names if name in embedder.prompts), None)

    def entry(self, index: int, vector: np.ndarray) -> dict[str, Any]:
        packed = self.encoding_format == "base64"
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": values}


def embedding_routes(state: ServerState, max_queue: int) -> APIRouter:
    router, threads = APIRouter(prefix="/v1"), asyncio.Semaphore(_AT_ONCE)

    @router.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        fields, record, cancelled = _Embeddings.of(await read_json(request)), record_of(request), threading.Event()
        name, embedder = state.find(request, Embedder, fields)
        record.cleanup.enter_context(state.places(embedder, 1, _AT_ONCE + max_queue))
        record.claim.add(len(fields.input) * embedder.dimensions * np.dtype(np.float32).itemsize)
        on_leaving(request, cancelled.set)
        asked: dict[str, Any] = fields.model_dump(include={"dimensions", "truncate"}) | {
            "prompt_name": fields.prompt_for(embedder)
        }
        async with threads:
            found = await run_in_threadpool(embedder.embed, fields.input, cancelled=cancelled, **asked)
        tokens = sum(found.token_counts)
        state.metrics.record_embedded(tokens)
        record.notes |= {"texts": len(found.vectors), "truncated": len(found.truncated), "prompt_tokens": tokens}
        head: dict[str, Any] = {
            "object": "list",
            "model": name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        head |= {"truncated": found.truncated} if found.truncated else {}
        return long_reply(head, "data", (fields.entry(*pair) for pair in enumerate(found.vectors)))

    return router
