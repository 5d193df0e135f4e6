"""JSON replies and errors, each in its protocol's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from olive_ext.errors import OliveExtError
from olive_ext.runtime.model import TooLong
from olive_ext.serve.service import Busy


class Refusal(OliveExtError):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def encoded(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def json_reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(document), status, headers, "application/json")


def event(document: Any) -> bytes:
    return b"data: " + encoded(document) + b"\n\n"


def error_body(path: str, error: Exception, status: int) -> dict[str, Any]:
    if not path.startswith("/v1"):
        return {"error": str(error)}
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "field", None), "code": code}}


def error_reply(path: str, error: OliveExtError) -> Response:
    status, headers = getattr(error, "status", 400), getattr(error, "headers", None)
    if isinstance(error, Busy):
        status, headers = 429, {"Retry-After": "1"}
    return json_reply(error_body(path, error, status), status, headers)
