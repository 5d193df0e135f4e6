"""The chat page's files, and the rendering of its Markdown."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock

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
_MAX_TAGS = 30_000
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src data:; "
        "style-src-attr 'unsafe-inline'; "  # a table's alignment
        "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
}


def _refuse_too_many(state: StateBlock, *_: object) -> bool:
    """A table fills in its short rows, so its cells can far outnumber the text's characters."""
    if len(state.tokens) > _MAX_TAGS:
        raise Refusal(413, f"The text gives more than {_MAX_TAGS} tags, the limit for Markdown.")
    return False


@cache
def _markdown() -> MarkdownIt:
    """HTML stays text, and an image becomes a link, so that an answer can neither run nor fetch anything.

    Each use of a reference would repeat its address, so that a short text could give gigabytes.
    """
    parser = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 20})
    parser.block.ruler.before("table", "limit", _refuse_too_many, {"alt": ["blockquote"]})  # so at each row too
    return parser.disable(["image", "reference"])


def _file_route(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = Path(__file__).with_name(name).read_bytes()

    async def route() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return route


def page_routes() -> APIRouter:
    router, turn = APIRouter(), asyncio.Lock()
    for path, file in _FILES.items():
        router.get(path)(_file_route(*file))

    @router.post("/markdown")
    async def markdown(request: Request) -> Response:
        body = await read_body(request)
        if len(body) > MAX_MARKDOWN:
            raise Refusal(413, f"The text is larger than {format_size(MAX_MARKDOWN)}, the limit for Markdown.")
        async with turn:  # the other threads are the models'
            html = await run_in_threadpool(_markdown().render, decode_text(body, "The request's body"))
        return Response(html, media_type="text/plain")

    return router
