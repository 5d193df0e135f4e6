"""JSON replies and errors, each in its protocol's shape."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError
from olive_ext.runtime.model import TooLong
from olive_ext.serve.service import Busy

_PIECE = 64 * KIB


class Refusal(OliveExtError):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def encoded(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def json_reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(document), status, headers, "application/json")


def long_reply(head: Mapping[str, Any], key: str, items: Iterable[Any]) -> Response:
    """JSON with a list that is made only as fast as the caller reads it."""

    def pieces() -> Iterator[bytes]:
        piece = bytearray(encoded({**head, key: []})[:-2])
        for index, item in enumerate(items):
            piece += b"," * bool(index) + encoded(item)
            if len(piece) > _PIECE:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece + b"]}")

    return StreamingResponse(pieces(), media_type="application/json")


def event(document: Any, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encoded(document) + b"\n\n"


def event_stream(path: str, events: AsyncIterator[bytes]) -> Response:
    """Once the status has gone out, a failure can only be one more event."""

    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for piece in events:
                yield piece
        except Refusal as error:
            yield event(error_body(path, error, error.status))

    return StreamingResponse(guarded(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def error_body(path: str, error: Exception, status: int) -> dict[str, Any]:
    if not path.startswith(("/v1", "/tokenize", "/detokenize")):
        return {"error": str(error)}
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "field", None), "code": code}}


def error_reply(path: str, error: OliveExtError) -> Response:
    status, headers = getattr(error, "status", 400), getattr(error, "headers", None)
    if isinstance(error, Busy):
        status, headers = 429, {"Retry-After": "1"}
    return json_reply(error_body(path, error, status), status, headers)
