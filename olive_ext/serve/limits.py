"""Bounds the memory and the time that callers can hold, however many they are and however slowly they go."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from olive_ext.common.units import KIB, MIB, format_size
from olive_ext.serve.replies import Refusal
from olive_ext.serve.service import Busy

MAX_BODY = 4 * MIB
MAX_CONNECTIONS = 1000
MAX_HELD = 64 * MIB
"""For all requests together."""
READ_SECONDS, WRITE_SECONDS = 30.0, 60.0
PING_SECONDS = 15.0
_ALLOWANCE = 64 * KIB
"""What each request may hold beside that, so that large ones cannot lock out the usual ones."""
_BYTES_PER_VALUE = 40


def parsing_overhead(body: bytearray) -> int:
    """Roughly, in bytes. JSON's small values take many times their text's room."""
    return _BYTES_PER_VALUE * sum(map(body.count, (b",", b":", b"{", b"[")))


class MemoryBudget:
    def __init__(self) -> None:
        self.held = 0


class Claim:
    """One request's part of the budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._size = budget, 0

    def _charge(self) -> int:
        return max(self._size - _ALLOWANCE, 0)

    def add(self, size: int) -> None:
        before = self._charge()
        self._size += size
        self._budget.held += self._charge() - before
        if self._size > MAX_HELD:
            raise Refusal(413, f"The request would take more than {format_size(MAX_HELD)}, the limit. Split it.")
        if self._charge() and self._budget.held > MAX_HELD:
            raise Busy("The server holds too many large requests. Try again shortly.")

    def release(self) -> None:
        self._budget.held -= self._charge()
        self._size = 0


class Connection(H11Protocol):
    """uvicorn waits for ever for a request's head, and for a caller to read its reply."""

    _idle: asyncio.TimerHandle | None = None
    _stalled: asyncio.TimerHandle | None = None

    def _expect_request(self, seconds: float) -> None:
        def give_up() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

        if self._idle:
            self._idle.cancel()
        self._idle = self.loop.call_later(seconds, give_up)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_request(READ_SECONDS)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def on_response_complete(self) -> None:
        self._expect_request(WRITE_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._stalled = self.loop.call_later(WRITE_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stalled:
            self._stalled.cancel()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._idle, self._stalled)):
            timer.cancel()
        super().connection_lost(exc)
