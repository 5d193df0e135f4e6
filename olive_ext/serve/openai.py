"""OpenAI's routes for models, completions and chat."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from olive_ext.runtime import options
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve.fields import Fields
from olive_ext.serve.replies import Refusal, event, json_reply
from olive_ext.serve.requests import ServerState, event_stream, read_json

_SHARED = {
    *("temperature", "top_p", "top_k", "seed", "logit_bias", "bad_words", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


class _StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    include_usage: bool = False


class _Request(Fields):
    model: str | None = None
    max_tokens: options.Count | None = None
    temperature: options.Temperature = 1
    top_p: options.TopP = 1
    presence_penalty: options.Penalty = 0
    frequency_penalty: options.Penalty = 0
    logit_bias: options.Biases = {}
    seed: options.Seed | None = None
    stop: options.Words = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    top_k: options.TopK = 0
    repetition_penalty: options.Repetition = 1
    bad_words: options.Words = []
    min_tokens: options.TokenId = 0

    def sampling(self) -> dict[str, Any]:
        return {**self.model_dump(include=_SHARED), "stop_words": self.stop}


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("send one prompt in each request; requests that arrive together are batched")
        return value[0]
    return value


class Completion(_Request):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {"n": (1,), "best_of": (1,), "suffix": ("",)}
    id_prefix: ClassVar[str] = "cmpl"

    prompt: Annotated[str | Annotated[list[StrictInt], Field(fail_fast=True)], BeforeValidator(_one_prompt)]
    echo: bool = False

    def prepare(self, model: Model) -> Generation:
        return model.prepare(self.prompt, raw=True, max_tokens=self.max_tokens, usual_tokens=16, **self.sampling())

    def kind(self) -> str:
        return "text_completion"

    def opening(self, model: Model) -> str:
        return (
            ""
            if not self.echo
            else self.prompt
            if isinstance(self.prompt, str)
            else model.tokenizer.decode(self.prompt)
        )

    def choice(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}


def _plain_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of the type 'text' can be read")
    return "".join(part["text"] for part in content)


def _without_empty(message: Any) -> Any:
    """Clients send an earlier answer back with all its unused fields."""
    return (
        {key: value for key, value in message.items() if value not in (None, [])}
        if isinstance(message, dict)
        else message
    )


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_plain_text)]
    name: str | None = None


class ChatCompletion(_Request):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("logprobs", "store", "top_logprobs"), (False,)),
        **dict.fromkeys(("tools", "functions"), ([],)),
        "n": (1,),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    id_prefix: ClassVar[str] = "chatcmpl"

    messages: list[Annotated[_Message, BeforeValidator(_without_empty)]] = Field(
        min_length=1, max_length=10_000, fail_fast=True
    )
    max_completion_tokens: options.Count | None = None

    def prepare(self, model: Model) -> Generation:
        messages = [
            message.model_dump(exclude_none=True) | {"role": message.role.replace("developer", "system")}
            for message in self.messages
        ]
        most = self.max_completion_tokens or self.max_tokens
        return model.prepare(messages, max_tokens=most, usual_tokens=model.context, **self.sampling())

    def kind(self) -> str:
        return "chat.completion.chunk" if self.stream else "chat.completion"

    def opening(self, model: Model) -> str:
        return ""

    def choice(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"delta" if self.stream else "message": {**({"role": "assistant"} if first else {}), "content": text}}


def _usage(generation: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": len(generation.tokens),
        "total_tokens": len(generation.sequence),
        "prompt_tokens_details": {"cached_tokens": generation.reused_tokens},
    }


def _require_model(state: ServerState, name: str | None) -> None:
    if name not in (None, state.name):
        raise Refusal(404, f"There is no model '{name}'; this server has '{state.name}'.")


async def _answer(state: ServerState, request: Request, fields: Completion | ChatCompletion) -> Response:
    _require_model(state, fields.model)
    handle = await state.start(request, fields.prepare, streamed=fields.stream)
    generation, opening = handle.generation, fields.opening(state.service.model)
    identity = f"{fields.id_prefix}-{secrets.token_hex(12)}"
    head = {"id": identity, "object": fields.kind(), "created": int(time.time()), "model": state.name}

    def body(text: str, *, first: bool = False, last: bool = False) -> dict[str, Any]:
        reason = ("length" if generation.finish_reason == "length" else "stop") if last else None
        choice = {"index": 0, **fields.choice(text, first=first), "logprobs": None, "finish_reason": reason}
        return {**head, "choices": [choice]}

    if not fields.stream:
        await handle.whole()
        return json_reply(body(opening + generation.text, first=True, last=True) | {"usage": _usage(generation)})

    async def events() -> AsyncIterator[bytes]:
        yield event(body(opening, first=True))
        async for _, stop in handle.spans():
            if text := generation.pieces[stop - 1]:
                yield event(body(text))
        yield event(body("", last=True))
        if fields.stream_options.include_usage:
            yield event({**head, "choices": [], "usage": _usage(generation)})
        yield b"data: [DONE]\n\n"

    return event_stream(request.url.path, events())


def openai_routes(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {"id": state.name, "object": "model", "created": int(time.time()), "owned_by": "olive-ext"}
    card["max_model_len"] = state.service.model.context

    @router.get("/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        _require_model(state, name)
        return json_reply(card)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await _answer(state, request, Completion.of(await read_json(request)))

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(state, request, ChatCompletion.of(await read_json(request)))

    return router
