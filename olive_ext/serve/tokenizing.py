"""/tokenize and /detokenize, as both vLLM and llama.cpp have them."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError
from olive_ext.runtime.model import CHARACTERS_PER_TOKEN, Model, encode_prompt, require_tokens
from olive_ext.runtime.options import make_options
from olive_ext.serve.chat_completions import ChatCompletion
from olive_ext.serve.fields import OpenAiFields
from olive_ext.serve.replies import json_reply
from olive_ext.serve.requests import ServerState, read_json
from olive_ext.serve.service import Service

_MAX_TEXT = 512 * KIB
"""In characters or tokens, unless the context allows more."""


class _Tokenize(OpenAiFields):
    aliases: ClassVar[dict[str, str]] = {"add_special": "add_special_tokens"}
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {"parse_special": (True,)}

    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    """vLLM, which takes a `prompt`, adds them unless told otherwise. llama.cpp, which takes a `content`, does not."""
    return_token_strs: bool = False
    with_pieces: bool = False


class _Detokenize(OpenAiFields):
    tokens: list[StrictInt] = Field(max_length=_MAX_TEXT, fail_fast=True)


def _piece(model: Model, token: int) -> str | list[int]:
    try:
        return model.tokenizer.bytes_of(token).decode()
    except UnicodeDecodeError:
        return list(model.tokenizer.bytes_of(token))


def _tokenized(model: Model, fields: _Tokenize, chat: ChatCompletion | None) -> Response:
    prompt = chat.history() if chat else fields.content if fields.prompt is None else fields.prompt
    if prompt is None:
        raise OliveExtError("Give a 'prompt', a 'content' or 'messages'.")
    start = fields.prompt is not None if fields.add_special_tokens is None else fields.add_special_tokens
    options = make_options(start_token=start, **(chat.prompt_options() if chat else {}))
    room = max(model.context, _MAX_TEXT // CHARACTERS_PER_TOKEN)
    tokens, _ = encode_prompt(prompt, model.tokenizer, room, raw=True, options=options)
    found: dict[str, Any] = {"count": len(tokens), "max_model_len": model.context, "tokens": tokens}
    if fields.return_token_strs:
        found["token_strs"] = list(map(model.tokenizer.name_of, tokens))
    if fields.with_pieces:
        entries = {token: {"id": token, "piece": _piece(model, token)} for token in set(tokens)}
        found["tokens"] = [entries[token] for token in tokens]
    return json_reply(found)


def tokenizing_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read_json(request)
        fields, chat = _Tokenize.of(given), ChatCompletion.of(given) if given.get("messages") else None
        _, service = state.find(request, Service, chat or fields)
        return await state.prepared(lambda: _tokenized(service.model, fields, chat))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        fields = _Detokenize.of(await read_json(request))
        model = state.find(request, Service, fields)[1].model
        require_tokens(fields.tokens, model.folder.vocab)
        text = await state.prepared(lambda: model.tokenizer.decode(fields.tokens, specials=True))
        return json_reply({"prompt": text, "content": text})

    @router.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        return json_reply(state.find(request, Service)[1].model.tokenizer.describe())

    return router
