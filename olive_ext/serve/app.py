"""The whole HTTP application, and running it."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from olive_ext.errors import OliveExtError
from olive_ext.runtime.embedder import Embedder
from olive_ext.serve.accounting import Accounting
from olive_ext.serve.embeddings import embedding_routes
from olive_ext.serve.guard import Access, Guard, is_loopback
from olive_ext.serve.limits import Connection
from olive_ext.serve.openai import openai_routes
from olive_ext.serve.page import page_routes
from olive_ext.serve.replies import Refusal, error_reply, json_reply
from olive_ext.serve.requests import ServerState
from olive_ext.serve.service import Service
from olive_ext.serve.tokenizing import tokenizing_routes
from olive_ext.serve.triton import triton_routes

KEY_VARIABLE = "OLIVE_EXT_API_KEY"
_GRACE_SECONDS = 10


def make_app(models: Mapping[str, Service | Embedder], access: Access, max_queue: int) -> FastAPI:
    app, state = FastAPI(openapi_url=None), ServerState(models)
    app.add_middleware(Guard, access=access)
    app.add_middleware(Accounting)
    app.include_router(openai_routes(state))
    app.include_router(embedding_routes(state, max_queue))
    app.include_router(tokenizing_routes(state))
    app.include_router(triton_routes(state))
    app.include_router(page_routes())

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        return json_reply({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(OliveExtError)
    async def refused(request: Request, error: OliveExtError) -> Response:
        return error_reply(request.url.path, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return error_reply(request.url.path, Refusal(error.status_code, message, error.headers))

    return app


def listen(access: Access, port: int) -> socket.socket:
    """Takes the port before the model is loaded, so that a mistake costs no time."""
    if not access.key and not is_loopback(access.host):
        raise OliveExtError(
            f"Binding '{access.host}' lets other machines in, which needs an API key. Set {KEY_VARIABLE} or --api-key."
        )
    try:
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        listener = socket.create_server((access.host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OliveExtError(f"Cannot listen on {access.host}, port {port}: {cause}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
    return listener


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, close_services: Callable[[], None]) -> None:
        settings: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none", "proxy_headers": False}
        super().__init__(uvicorn.Config(app, http=Connection, timeout_graceful_shutdown=2 * _GRACE_SECONDS, **settings))
        self._close_services = close_services

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers that are under way get a while to finish, and then an error."""
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._close_services)
        await super().shutdown(sockets)
