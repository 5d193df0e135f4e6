"""Where jobs run: this machine, or the workers of a dask.distributed cluster. Each takes one job at a time."""

import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from olive_ext import __version__
from olive_ext.common.isolation import Failed, call_alone
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.hardware.machine import memory_supplies
from olive_ext.providers.table import parse_provider

_CONNECT_SECONDS = 30


class Ticket(NamedTuple):
    """All that a worker needs to run a job."""

    arguments: list[Any]
    home: str
    log: str
    timeout: float


def run_ticket(ticket: Ticket) -> dict[str, Any]:
    with Path(ticket.log).open("ab") as log:
        try:
            target = "olive_ext.nightly.task:build"
            return dict(call_alone(target, *ticket.arguments, timeout=ticket.timeout, log=log, cwd=ticket.home))
        except Failed as error:
            log.write(f"error: {error}\n".encode(errors="replace"))
            return {"error": str(error)}


def _lacks_memory(need: int, limit: int | None = None) -> str | None:
    supply = min(memory_supplies())
    has, name = (limit, "its memory limit") if limit and limit < supply.bytes else supply
    return f"needs {format_size(need)} of memory, and {name} allows {format_size(has)}" if need > has else None


def worker_objection(need: int, provider: str, token: str, version: str, dask_worker: Any) -> str | None:
    """Runs on a worker, which says why it cannot take a job."""
    if version != __version__:
        return f"needs olive-ext {version}, and the worker has {__version__}"
    if not Path(token).is_file():
        return f"needs {Path(token).parent} shared under that path"
    try:
        located(Device(parse_provider(provider)))
    except CannotStart as error:
        return f"needs {provider}: {error}".rstrip(".")
    return _lacks_memory(need, dask_worker.memory_manager.memory_limit)


class Executor(Protocol):
    patience: float
    """The seconds to wait for a worker that is not there."""

    def workers(self) -> list[str]: ...

    def objection(self, worker: str, memory: int, provider: str) -> str | None: ...

    def start(self, worker: str, ticket: Ticket) -> Any:
        """A future of `run_ticket`'s result."""


class ThisMachine:
    """A provider that is not here leaves a job's timings absent; it still builds."""

    patience = 0.0

    def workers(self) -> list[str]:
        return ["this machine"]

    def objection(self, worker: str, memory: int, provider: str) -> str | None:
        return _lacks_memory(memory)

    def start(self, worker: str, ticket: Ticket) -> Any:
        future: Future[dict[str, Any]] = Future()
        future.set_result(run_ticket(ticket))
        return future


class Cluster:
    patience = 60.0

    def __init__(self, client: Any, token: Path) -> None:
        self._client, self._token = client, token

    def workers(self) -> list[str]:
        try:
            return sorted(self._client.nthreads())
        except Exception as error:  # dask's own errors have no common base
            raise OliveExtError(f"The scheduler was lost ({error}). Run again to resume.") from None

    def objection(self, worker: str, memory: int, provider: str) -> str | None:
        asked = memory, provider, str(self._token), __version__
        try:
            return self._client.run(worker_objection, *asked, workers=[worker])[worker]
        except Exception as error:
            return f"needs a worker that answers and has olive-ext ({error!r})"

    def start(self, worker: str, ticket: Ticket) -> Any:
        return self._client.submit(run_ticket, ticket, workers=[worker], pure=False)


@contextmanager
def open_executor(scheduler: str | None, folder: Path) -> Iterator[Executor]:
    if scheduler is None:
        yield ThisMachine()
        return
    try:
        from distributed import Client
    except ImportError:
        raise OliveExtError("--scheduler needs dask. Install olive-ext with the extra 'cluster'.") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OliveExtError(f"No scheduler answers at {scheduler}: {error}") from None
    token = folder / f".shared-{secrets.token_hex(4)}"  # a worker that sees it shares the folder
    try:
        token.touch()
        yield Cluster(client, token)
    finally:
        token.unlink(missing_ok=True)
        with suppress(OSError):
            client.close()
