"""OpenAI's routes for models, completions, chats and responses."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from olive_ext.serve.chat_completions import ChatCompletion, ChatReply
from olive_ext.serve.choices import Reply
from olive_ext.serve.completions import Completion, CompletionReply
from olive_ext.serve.replies import Refusal, event, event_stream, json_reply, long_reply
from olive_ext.serve.requests import RequestHandle, ServerState, read_json
from olive_ext.serve.responses import ResponseFields, ResponseWriter
from olive_ext.serve.service import Service

_PING = b": ping\n\n"


async def _start(
    state: ServerState, request: Request, fields: Completion | ChatCompletion
) -> tuple[RequestHandle, str]:
    name, service = state.find(request, Service, fields)
    return await state.start(request, service, fields.prepare, streamed=fields.stream, count=fields.count), name


async def _choices(request: Request, handle: RequestHandle, reply: Reply) -> Response:
    fields = reply.fields
    if not fields.stream:
        await handle.whole()
        head = reply.head | {"usage": reply.usage()}
        if fields.count > 1 or fields.alternatives is not None or fields.prompt_logprobs is not None:
            return long_reply(head, "choices", reply.choices())
        return json_reply(head | {"choices": list(reply.choices())})

    def chunk(choice: dict[str, Any]) -> bytes:
        usage = {"usage": reply.usage(final=False)} if fields.stream_options.continuous_usage_stats else {}
        return event({**reply.head, "choices": [choice], **usage})

    async def events() -> AsyncIterator[bytes]:
        for choice in reply.opening():
            yield chunk(choice)
        async for span in handle.spans():
            yield chunk(reply.choice(span)) if span else _PING
        if fields.stream_options.include_usage:
            yield event({**reply.head, "choices": [], "usage": reply.usage()})
        yield b"data: [DONE]\n\n"

    return event_stream(request.url.path, events())


async def _response(request: Request, handle: RequestHandle, writer: ResponseWriter, *, streamed: bool) -> Response:
    if not streamed:
        async for span in handle.spans():
            list(writer.events(span) if span else ())
        return json_reply(writer.document)

    async def events() -> AsyncIterator[bytes]:
        for one in writer.opening():
            yield event(one, one["type"])
        try:
            async for span in handle.spans():
                yield b"".join(event(one, one["type"]) for one in writer.events(span)) if span else _PING
        except Refusal as error:
            yield event(writer.failure(error), "response.failed")

    return event_stream(request.url.path, events())


def openai_routes(state: ServerState) -> APIRouter:
    router, cards = APIRouter(prefix="/v1"), {}
    for name, served in state.models.items():
        task, context = ("generate", served.model.context) if isinstance(served, Service) else ("embed", served.context)
        card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "olive-ext"}
        cards[name] = card | {"task": task, "max_model_len": context}

    @router.get("/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": list(cards.values())})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        state.require_name(name)
        return json_reply(cards[name])

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        fields = Completion.of(await read_json(request))
        handle, name = await _start(state, request, fields)
        return await _choices(request, handle, CompletionReply(fields, handle.generations, name))

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        fields = ChatCompletion.of(await read_json(request))
        handle, name = await _start(state, request, fields)
        return await _choices(request, handle, ChatReply(fields, handle.generations, name))

    @router.post("/responses")
    async def responses(request: Request) -> Response:
        fields, chat = ResponseFields.with_chat(await read_json(request))
        handle, name = await _start(state, request, chat)
        return await _response(
            request, handle, ResponseWriter(fields, chat, handle.generations[0], name), streamed=chat.stream
        )

    return router
