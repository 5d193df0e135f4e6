"""Takes each job through survey, admission, running, judging and promotion. No job's fate touches another's."""

import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout

from olive_ext.common.console import say
from olive_ext.common.files import locked
from olive_ext.common.isolation import call_alone
from olive_ext.errors import OliveExtError, explain, nearest
from olive_ext.nightly.chatting import Reach, reach_of
from olive_ext.nightly.executors import Executor, Ticket, open_executor
from olive_ext.nightly.jobs import Job, Night, folder_of, read_night
from olive_ext.nightly.results import Result, Status, discard_results, save_results, tally
from olive_ext.nightly.store import LOG, MODEL, JobFolder
from olive_ext.providers.table import Provider, parse_provider
from olive_ext.workflow.cache import Cache

_READING_SECONDS = 600
_ATTEMPTS = 3
_POLL_SECONDS = 0.2


@dataclass
class _Entry:
    job: Job
    folder: JobFolder
    result: Result
    survey: dict[str, Any] = field(default_factory=dict)
    run: Path = Path()
    worker: str = ""
    future: Any = None
    attempts: int = 0
    since: float = field(default_factory=time.monotonic)
    """When it last started, or began to wait."""


class _Coordinator:
    def __init__(self, night: Night, results: list[Result], executor: Executor, *, force: bool, accept: bool) -> None:
        self.night, self.executor, self.force, self.accept = night, executor, force, accept
        self.entries = [_Entry(night.jobs[one.name], JobFolder(night.folder, one.name), one) for one in results]
        self.results = results

    def _near(self, path: Path) -> str:
        """As the job's process sees it, which keeps this machine's paths out of the footprints."""
        return str(path.relative_to(self.night.home) if path.is_relative_to(self.night.home) else path)

    def _end(self, entry: _Entry, status: Status, message: str) -> None:
        entry.result.status, entry.result.message, entry.future = status, message, None
        say(f"{entry.result.name}: {status}. {entry.result.details}")
        last = entry.result.last
        damaged = last and not last.get("intact") and entry.result.is_bad  # then its run has the only good copy
        entry.folder.prune(self.night.retention, last["run"] if last and damaged else None)
        with suppress(OliveExtError):  # the night's end tries again, and reports it
            save_results(self.night.folder, self.results)

    @contextmanager
    def _isolated(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(entry, "failed", explain(error))

    def _survey(self, entry: _Entry) -> None:
        places = self._near(entry.folder.path), self._near(self.night.folder / "cache")
        last = entry.result.last = entry.folder.last_accepted()
        entry.survey = call_alone(
            "olive_ext.nightly.task:survey",
            entry.job.as_json(),
            *places,
            timeout=entry.job.timeout,
            cwd=self.night.home,
        )
        entry.since = time.monotonic()
        if last and last["intact"] and last["fingerprint"] == entry.survey["fingerprint"] and not self.force:
            entry.result.record = last
            self._end(entry, "unchanged", f"Nothing has changed since the run {last['run']}.")
        elif entry.survey["problems"]:
            self._end(entry, "refused", " ".join(entry.survey["problems"]))

    def _place(self, entry: _Entry, workers: list[str], busy: Collection[str]) -> None:
        objections = []
        for worker in (worker for worker in workers if worker not in busy):
            if objection := self.executor.objection(worker, entry.survey["memory"], entry.survey["provider"]):
                objections.append(f"On {worker}, it {objection}.")
                continue
            entry.run, entry.worker, entry.since = entry.folder.new_run(), worker, time.monotonic()
            entry.attempts, entry.result.log = entry.attempts + 1, self._near(entry.run / LOG)
            places = (self._near(path) for path in (entry.run, self.night.folder / "cache", entry.folder.accepted))
            arguments = [entry.job.as_json(), *places, entry.result.last]
            say(f"{entry.result.name}: running on {worker}.")
            ticket = Ticket(arguments, str(self.night.home), str(entry.run / LOG), entry.job.timeout)
            entry.future = self.executor.start(worker, ticket)
            return
        # A busy worker may suit it later, and a lost one may come back.
        hoping = (not workers or entry.attempts) and time.monotonic() - entry.since < self.executor.patience
        if not busy and not hoping:
            self._end(entry, "refused", " ".join(objections) or "The cluster has no worker.")

    def _collect(self, entry: _Entry, workers: list[str]) -> None:
        if not entry.future.done():
            if entry.worker not in workers:
                entry.future.cancel()
                say(f"{entry.result.name}: its worker {entry.worker} was lost.")
                entry.future, entry.since = None, time.monotonic()
                if entry.attempts == _ATTEMPTS:
                    self._end(entry, "failed", f"Its worker was lost {_ATTEMPTS} times.")
            return
        outcome, entry.result.seconds = entry.future.result(), time.monotonic() - entry.since
        if "error" in outcome:
            return self._end(entry, "failed", outcome["error"])
        self._settle(entry, outcome)

    def _settle(self, entry: _Entry, outcome: dict[str, Any]) -> None:
        folder, last, record = entry.folder, entry.result.last, outcome["record"]
        entry.result.record, worse = record, "; ".join(outcome["regressions"])
        reach, before = reach_of(record), Reach[outcome["chat_before"]]
        if worse and not self.accept:
            if reach and not before and not folder.last_chatting.exists():
                folder.keep_chatting(entry.run / MODEL)
            return self._end(entry, "regressed", f"Its {worse}. --accept would promote it.")
        if last and reach < before and (before is Reach.answer or not folder.last_chatting.exists()):
            folder.keep_chatting(folder.accepted, folder.model_of(last["run"]))
        folder.promote(entry.run, record | {"fingerprint": entry.survey["fingerprint"]})
        if reach is Reach.answer:
            shutil.rmtree(folder.last_chatting, ignore_errors=True)
        although = f", by --accept, although its {worse}" if worse else ""
        said = [f"{self._near(folder.accepted)} has {record['label']}{although}.", *outcome["notes"]]
        if folder.last_chatting.exists():
            said.append(f"The last model that could chat is in {self._near(folder.last_chatting)}.")
        self._end(entry, "promoted", " ".join(said))

    def run(self) -> None:
        while pending := [entry for entry in self.entries if entry.result.status == "unfinished"]:
            before = [(entry.result.status, entry.future is None) for entry in pending]
            for entry in pending:
                workers = self.executor.workers()
                busy = {other.worker for other in pending if other.future is not None}
                with self._isolated(entry):
                    # It is surveyed when its turn comes, so that it sees the disk as the jobs before it left it.
                    if not entry.survey and (not busy or set(workers) - busy):
                        self._survey(entry)
                    if entry.survey and entry.future is None and entry.result.status == "unfinished":
                        self._place(entry, workers, busy)
                    if entry.future is not None:
                        self._collect(entry, workers)
            if before == [(entry.result.status, entry.future is None) for entry in pending]:
                time.sleep(_POLL_SECONDS)


def _building_for(provider: Provider, night: Night, names: list[str]) -> list[str]:
    """A job whose workflow is broken stays, so that it is reported."""
    jobs = [night.jobs[name].as_json() for name in names]
    found = call_alone("olive_ext.nightly.task:providers_of", jobs, timeout=_READING_SECONDS, cwd=night.home)
    if not (kept := [name for name, own in zip(names, found, strict=True) if own in (provider.name, None)]):
        raise OliveExtError(f"No job builds for {provider.title}. Add the workflow llama_v2_{provider.kind}.")
    return kept


def run_night(
    path: Path, scheduler: str | None, only: Collection[str], provider: str | None, *, force: bool, accept: bool
) -> None:
    folder = folder_of(path)
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder, wait=False))
        except Timeout:
            raise OliveExtError(f"Another nightly run is still using {folder}.") from None
        except OSError:
            discard_results(folder)
            raise
        discard_results(folder)  # whatever stops this night, the last one's must not pass for its own
        night = read_night(path)
        if unknown := next((name for name in only if name not in night.jobs), None):
            raise OliveExtError(f"{path} has no job '{unknown}'.{nearest(unknown, night.jobs)}")
        names = [name for name in night.jobs if name in only or not only]
        names = _building_for(parse_provider(provider), night, names) if provider else names
        results = [Result(name, last=JobFolder(folder, name).record()) for name in names]
        save_results(folder, results)
        executor = held.enter_context(open_executor(scheduler, night.folder))
        coordinator = _Coordinator(night, results, executor, force=force, accept=accept)
        coordinator.run()
        Cache(night.folder / "cache").prune(keep_bytes=night.retention.cache)
        save_results(folder, results)
    verdict = f"{tally(coordinator.results)}. See {night.folder / 'summary.md'}."
    if any(result.is_bad for result in coordinator.results):
        raise OliveExtError(verdict)
    say(verdict)
