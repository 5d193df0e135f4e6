"""Keeps out other web pages, requests meant for other host names, and callers without the key."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from olive_ext.serve.page import OPEN_PATHS
from olive_ext.serve.replies import Refusal, error_reply

_OPEN = (*OPEN_PATHS, "/health", "/v1/health", "/v2/health/live", "/v2/health/ready")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    """The address that is bound."""
    key: str | None = None
    names: Collection[str] = ()
    """Further host names that callers may use."""

    def knows(self, host_header: str) -> bool:
        """A web page can point a name of its own at this machine, but not an address."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        named = name in (other.lower() for other in (self.host, *self.names))
        return named or is_loopback(name) or (not is_loopback(self.host) and _address(name) is not None)

    def refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self.knows(host):
            return Refusal(403, f"This server does not answer to the host name '{host}'. Add it with --allow-host.")
        foreign = origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower())
        if foreign or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/"):
            return Refusal(403, "This server does not answer pages of other web origins.")
        if self.key and scope["path"] not in _OPEN:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self.key.encode()):
                message = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
                return Refusal(401, message, {"WWW-Authenticate": "Bearer"})
        return None


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._access.refusal(scope) if scope["type"] == "http" else None
        await (error_reply(scope["path"], refusal) if refusal else self._app)(scope, receive, send)
