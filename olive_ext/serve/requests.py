"""One HTTP request's way through the service: its body, its generations, and its end if the caller leaves."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from olive_ext.common.documents import parse_json
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError, some
from olive_ext.runtime.embedder import Embedder
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve import limits
from olive_ext.serve.accounting import RECORD, RequestRecord
from olive_ext.serve.choices import Span
from olive_ext.serve.fields import OpenAiFields
from olive_ext.serve.metrics import Metrics
from olive_ext.serve.replies import Refusal
from olive_ext.serve.service import Busy, Service

_PREPARED_AT_ONCE = 4


def record_of(request: Request) -> RequestRecord:
    return request.scope[RECORD]


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request's body is larger than {format_size(limits.MAX_BODY)}, the limit.")
    if int(request.headers.get("content-length") or 0) > limits.MAX_BODY:
        raise too_large
    body, claim = bytearray(), record_of(request).claim
    try:
        async with asyncio.timeout(limits.READ_SECONDS):
            async for piece in request.stream():
                if len(body) + len(piece) > limits.MAX_BODY:
                    raise too_large
                claim.add(len(piece))
                body += piece
        claim.add(limits.parsing_overhead(body))
        return bytes(body)
    except ClientDisconnect:
        raise Refusal(400, "The connection was closed before the body's end.") from None
    except TimeoutError:
        message = f"The request's body did not arrive within {limits.READ_SECONDS:.0f} s."
        raise Refusal(408, message, {"Connection": "close"}) from None
    finally:
        body.clear()  # an error's traceback would keep it until the next collection


async def read_json(request: Request) -> dict[str, Any]:
    """Whatever the content type says: curl sends a form's unless it is told otherwise."""
    return parse_json(await read_body(request), "The request's body")


def on_leaving(request: Request, action: Callable[[], object]) -> None:
    """Once the caller has gone, or else when the request is over."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        action()

    cleanup = record_of(request).cleanup
    cleanup.callback(action)
    cleanup.callback(asyncio.create_task(watch()).cancel)


class RequestHandle:
    def __init__(self, generations: Sequence[Generation], metrics: Metrics, *, streamed: bool) -> None:
        self.generations, self._changed, loop = generations, asyncio.Event(), asyncio.get_running_loop()

        def follow(generation: Generation) -> None:
            def on_change() -> None:
                if generation.finish_reason:
                    generation.on_change = lambda: None
                    metrics.record(generation)
                if streamed or generation.finish_reason:
                    with suppress(RuntimeError):  # the server has shut down
                        loop.call_soon_threadsafe(self._changed.set)

            generation.on_change = on_change

        for generation in generations:
            follow(generation)

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()

    async def spans(self) -> AsyncIterator[Span | None]:
        """Runs of tokens, each ending with one that released something. An answer's last run may be empty.

        None comes now and then, so that a stream can show life during a long prompt or tool call.
        """
        places, loop = dict.fromkeys(range(len(self.generations)), (0, 0)), asyncio.get_running_loop()
        ping = loop.time() + limits.PING_SECONDS
        while places:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ping):
                    await self._changed.wait()
            self._changed.clear()
            if loop.time() >= ping:
                ping = loop.time() + limits.PING_SECONDS
                yield None
            for number, (start, seen) in list(places.items()):
                generation = self.generations[number]
                finished, count = generation.finish_reason is not None, len(generation.pieces)
                for stop in range(seen + 1, count + 1):
                    if any(generation.pieces[stop - 1]):
                        yield Span(number, start, stop, False)
                        start = stop
                places[number] = start, count
                if finished:
                    if generation.error:
                        raise Refusal(500, str(generation.error))
                    del places[number]
                    yield Span(number, start, count, True)

    async def whole(self) -> None:
        async for _ in self.spans():
            pass


class ServerState:
    """What the routes share."""

    def __init__(self, models: Mapping[str, Service | Embedder]) -> None:
        self.models = models
        self.metrics = Metrics([one for one in models.values() if isinstance(one, Service)])
        self._preparing = asyncio.Semaphore(_PREPARED_AT_ONCE)
        self._unsent: Counter[object] = Counter()

    def require_name(self, name: str) -> None:
        if name not in self.models:
            known = some(f"'{other}'" for other in self.models)
            raise Refusal(404, f"There is no model '{name:.200}'; this server has {known}.")

    def find[Served: (Service, Embedder)](
        self, request: Request, kind: type[Served], fields: OpenAiFields | None = None
    ) -> tuple[str, Served]:
        """The model that the fields name, or else the first of that kind."""
        if name := fields and fields.model:
            self.require_name(name)
        for other, model in self.models.items():
            if isinstance(model, kind) and other == (name or other):
                record_of(request).notes["model"] = other
                record_of(request).note_dropped(fields.dropped if fields else ())
                return other, model
        task = "generate text" if kind is Service else "make embeddings"
        raise OliveExtError(f"'{name}' cannot {task}." if name else f"No model of this server can {task}.")

    @contextmanager
    def places(self, model: object, count: int, most: int) -> Iterator[None]:
        """Counts answers from before they are prepared until their callers have read them."""
        if self._unsent[model] + count > most:
            raise Busy("The server is busy. Try again shortly.")
        self._unsent[model] += count
        try:
            yield
        finally:
            self._unsent[model] -= count

    async def prepared[Result](self, work: Callable[[], Result]) -> Result:
        """For tokenizing and compiling, which take time and much memory for a moment."""
        async with self._preparing:
            return await run_in_threadpool(work)

    async def start(
        self,
        request: Request,
        service: Service,
        prepare: Callable[[Model], Sequence[Generation]],
        *,
        streamed: bool,
        count: int = 1,
    ) -> RequestHandle:
        record = record_of(request)
        service.require_room(count)
        record.cleanup.enter_context(self.places(service, count, 2 * service.places))
        generations = await self.prepared(lambda: prepare(service.model))
        handle = RequestHandle(generations, self.metrics, streamed=streamed)
        service.submit(*generations)
        record.generations = generations
        on_leaving(request, handle.cancel)
        return handle
