"""One HTTP request's way through the service: its body, its generation, and its end if the caller leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from olive_ext.common.documents import parse_json
from olive_ext.common.units import MIB, format_size
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve.metrics import Metrics
from olive_ext.serve.replies import Refusal, error_body, event
from olive_ext.serve.service import Service

MAX_BODY = 4 * MIB


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request's body is larger than {format_size(MAX_BODY)}, the limit.")
    if int(request.headers.get("content-length") or 0) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The connection was closed before the body's end.") from None
    return bytes(body)


async def read_json(request: Request) -> dict[str, Any]:
    """Whatever the content type says: curl sends a form's unless it is told otherwise."""
    return parse_json(await read_body(request), "The request's body")


class RequestHandle:
    def __init__(self, generation: Generation, metrics: Metrics, *, streamed: bool) -> None:
        self.generation, self._changed, loop = generation, asyncio.Event(), asyncio.get_running_loop()

        def on_change() -> None:
            if generation.finish_reason:
                generation.on_change = lambda: None
                metrics.record(generation)
            if streamed or generation.finish_reason:
                with suppress(RuntimeError):  # the server has shut down
                    loop.call_soon_threadsafe(self._changed.set)

        generation.on_change = on_change

    async def spans(self) -> AsyncIterator[tuple[int, int]]:
        """Runs of tokens, each ending with one that gave text or with the last."""
        generation, start = self.generation, 0
        while True:
            await self._changed.wait()
            self._changed.clear()
            finished, count = generation.finish_reason is not None, len(generation.pieces)
            for stop in range(start + 1, count + 1):
                if generation.pieces[stop - 1]:
                    yield start, stop
                    start = stop
            if finished:
                break
        if generation.error:
            raise Refusal(500, str(generation.error))
        if start < count:
            yield start, count

    async def whole(self) -> Generation:
        async for _ in self.spans():
            pass
        return self.generation


class ServerState:
    """What the routes share."""

    def __init__(self, service: Service, name: str) -> None:
        self.service, self.name, self.metrics = service, name, Metrics(service)
        self._watchers: set[asyncio.Task[None]] = set()

    async def start(self, request: Request, prepare: Callable[[Model], Generation], *, streamed: bool) -> RequestHandle:
        self.service.require_room()
        generation = await run_in_threadpool(prepare, self.service.model)
        handle = RequestHandle(generation, self.metrics, streamed=streamed)
        self.service.submit(generation)

        async def watch() -> None:
            try:
                while (await request.receive())["type"] != "http.disconnect":  # which also follows a finished reply
                    pass
            finally:
                generation.cancel()

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        return handle


def event_stream(path: str, events: AsyncIterator[bytes]) -> StreamingResponse:
    """Once the status has gone out, a failure can only be one more event."""

    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for piece in events:
                yield piece
        except Refusal as error:
            yield event(error_body(path, error, error.status))

    return StreamingResponse(guarded(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
