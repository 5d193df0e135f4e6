"""What each request holds while it lasts, and its line in the log, which has none of its text."""

import json
import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from olive_ext.errors import some
from olive_ext.runtime.generation import Generation
from olive_ext.serve.limits import Claim, MemoryBudget

RECORD = "olive_ext.record"
"""Its key in a request's scope."""
_UNLOGGED = "/markdown"
_MOST_LINES = 4096


@dataclass
class RequestRecord:
    claim: Claim
    cleanup: ExitStack
    status: int = 500
    notes: dict[str, object] = field(default_factory=dict)
    generations: Sequence[Generation] = ()

    def note_dropped(self, fields: Sequence[str]) -> None:
        self.notes |= {"dropped": some(name[:40] for name in fields)} if fields else {}

    def summary(self) -> str:
        notes, answers = self.notes, self.generations
        if answers:
            notes = notes | {
                "prompt_tokens": sum(one.prompt_tokens for one in answers),
                "cached": sum(one.reused_tokens for one in answers),
                "generated": sum(len(one.pieces) for one in answers),
                "first_token_s": round(min(one.first_token_seconds for one in answers), 3),
                "finish": ",".join(sorted({one.finish_reason or "cancelled" for one in answers})),
            }
        return "".join(f" {name}={json.dumps(value)}" for name, value in notes.items())


class _Log:
    """Writes on a thread of its own, and loses lines rather than stop the server when nobody reads them."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str] = queue.Queue(_MOST_LINES)
        threading.Thread(target=self._drain, name="log", daemon=True).start()

    def _drain(self) -> None:
        with suppress(OSError):
            while True:
                os.write(2, f"{self._lines.get()}\n".encode())  # sys.stderr's lock would hold up the exit

    def add(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)


class Accounting:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget, self._log = app, MemoryBudget(), _Log()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        record = scope[RECORD] = RequestRecord(Claim(self._budget), ExitStack())
        record.cleanup.callback(record.claim.release)

        async def sending(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            with record.cleanup:
                await self._app(scope, receive, sending)
        finally:
            if scope["path"] != _UNLOGGED:
                who, what = (scope.get("client") or "-")[0], json.dumps(f"{scope['method']} {scope['path']}"[:100])
                took = time.perf_counter() - start
                self._log.add(
                    f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {who} {what} {record.status} {took:.3f}s{record.summary()}"
                )
