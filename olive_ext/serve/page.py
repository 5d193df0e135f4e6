"""The chat page's files, and the rendering of its Markdown."""

from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from markdown_it import MarkdownIt

from olive_ext.common.documents import decode_text
from olive_ext.common.units import KIB, format_size
from olive_ext.serve.replies import Refusal
from olive_ext.serve.requests import read_body

_FILES = {
    "/": ("chat.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat_log.js": ("chat_log.js", "text/javascript"),
    "/chat_server.js": ("chat_server.js", "text/javascript"),
}
OPEN_PATHS = tuple(_FILES)
"""What a browser loads before it can ask for the key."""
MAX_MARKDOWN = 256 * KIB
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src data:; "
        "style-src-attr 'unsafe-inline'; "  # a table's alignment
        "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
}


@cache
def _markdown() -> MarkdownIt:
    """HTML stays text, and an image becomes a link, so that an answer can neither run nor fetch anything."""
    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


def _file_route(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = Path(__file__).with_name(name).read_bytes()

    async def route() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return route


def page_routes() -> APIRouter:
    router = APIRouter()
    for path, file in _FILES.items():
        router.get(path)(_file_route(*file))

    @router.post("/markdown")
    async def markdown(request: Request) -> Response:
        body = await read_body(request)
        if len(body) > MAX_MARKDOWN:
            raise Refusal(413, f"The text is larger than {format_size(MAX_MARKDOWN)}, the limit for Markdown.")
        html = await run_in_threadpool(_markdown().render, decode_text(body, "The request's body"))
        return Response(html, media_type="text/plain")

    return router
