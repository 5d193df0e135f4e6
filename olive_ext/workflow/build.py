"""Builds a run of streaming passes into a folder: plans, checks that it fits, and writes once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from olive_ext.checkpoints.locations import Pins, pinned
from olive_ext.common.console import progress, say
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.manifest import MANIFEST
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.devices import largest_buffer
from olive_ext.hardware.usage import measured
from olive_ext.preflight.download import Download
from olive_ext.preflight.needs import fit_build
from olive_ext.preflight.plan import Plan, Sampler, Shared, make_plan
from olive_ext.providers.table import Provider
from olive_ext.transforms.base import Context
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Source
from olive_ext.weights.compare import Comparer
from olive_ext.workflow.cache import Cache, code_digest, digest_of
from olive_ext.workflow.streaming import Stream, streaming


@dataclass
class Built:
    plan: Plan
    folder: Path
    key: str
    size: int
    reused: bool

    @property
    def result(self) -> Source:
        return self.plan.result_at(self.folder.absolute())


@dataclass
class Builder:
    provider: Provider
    cache: Cache | None
    """None for a pass that is called by itself, whose caller decides what to reuse."""
    max_memory: int | None = None
    rebuild: bool = False
    sampled: Shared = field(default_factory=Shared)
    compared: Shared = field(default_factory=Shared)
    """Among plans from samples, and among complete ones for which a sample was not enough."""
    pins: Pins = field(default_factory=dict)

    def plan(self, source: Source, steps: Sequence[Step], *, final: bool) -> Plan:
        """A plan from headers and samples."""
        with pinned(self.pins):
            return make_plan(source, steps, Context(self.provider, Sampler()), final=final, shared=self.sampled)

    @contextmanager
    def _completed(self, source: Source, plan: Plan, *, final: bool) -> Iterator[Plan]:
        """The plan with its comparisons and its calibration really made. Their work outlasts a failure."""
        with ExitStack() as held:
            work = None
            if plan.context.memory:
                if self.cache:
                    kept = self.cache.workspace(f"{self.key(source, plan)}-work", resume=not self.rebuild)
                    with suppress(OSError):  # a cache that cannot be written is told of when the build is recorded
                        work = held.enter_context(kept)
                work = work or Path(held.enter_context(TemporaryDirectory()))
            if plan.is_provisional:
                context = Context(self.provider, Comparer(thorough=True), work=work)
                steps = [result.step for result in plan.passes]
                shared = self.compared if self.sampled.guessed else self.sampled
                with pinned(self.pins):
                    plan = make_plan(source, steps, context, final=final, shared=shared)
            yield plan

    def key(self, source: Source, plan: Plan) -> str:
        """Differs whenever the result could. Fetching an input changes it."""
        options = [result.step.transform.identity() for result in plan.passes if result.step.transform]
        inputs = [(blob.name, blob.stamp) for blob in plan.inputs]
        return digest_of(
            code_digest(), self.provider.name, largest_buffer(self.provider), options, source.to_json(), inputs
        )

    def is_current(self, source: Source, plan: Plan, path: Path) -> bool:
        if self.cache is None or self.rebuild:
            return False
        return self.cache.recall(path, self.key(source, plan)) is not None

    def refuse_clashes(self, plan: Plan, path: Path) -> None:
        data_name = plan.layout.storage.data_name
        names = [*plan.graph_names, *plan.lazy_model.companions, *([data_name] if data_name else [])]
        OutputFolder(path).refuse_clashes(names, [blob.path for blob in plan.inputs if blob.path])

    @contextmanager
    def _fetched(
        self, source: Source, plan: Plan, folder: OutputFolder, download: Download | None
    ) -> Iterator[Stream | None]:
        if not (download and download.streamed):
            folder.discard_unfinished()
            for repository in plan.repositories:
                repository.fetch()
            yield None
            return
        for blob in (blob for blob in plan.inputs if blob not in download.streamed):
            blob.fetch()
        with (
            folder.unfinished(self.key(source, plan), resume=not self.rebuild) as work,
            streaming(plan, download, work) as stream,
        ):
            yield stream

    def build(self, source: Source, plan: Plan, path: Path, *, final: bool, download: Download | None = None) -> Built:
        """Write `plan` into `path`, which the caller holds, unless it is there already."""
        folder = OutputFolder(path)
        self.refuse_clashes(plan, path)
        reused = self.is_current(source, plan, path)
        if not reused:
            fit_build(plan, path, self.max_memory)
            with (
                self._fetched(source, plan, folder, download) as stream,
                self._completed(source, plan, final=final) as complete,
            ):
                plan = complete
                for note in plan.context.notes:
                    say(note)
                with measured(plan.passes[-1].usage if plan.passes else None):
                    self._write(plan, folder, stream)
        key, names = self.key(source, plan), folder.files()
        if self.cache and not reused:
            label = f"{source.location}: {', '.join(result.step.type for result in plan.passes)}"
            try:
                self.cache.remember(path, key, [*names, MANIFEST], label, {})
            except OSError as error:  # the model is in place, and the exit code tells of the model alone
                say(f"The cache has no record of this build, so the next run will make it again: {error}")
        return Built(plan, path, key, sum((path / name).stat().st_size for name in names), reused)

    def _write(self, plan: Plan, folder: OutputFolder, stream: Stream | None) -> None:
        effort = fit_build(plan, folder.path, self.max_memory)
        with folder.staging(plan.lazy_model.companions) as staging:
            with progress("Writing weights", sum(recipe.nbytes for recipe in plan.layout.recipes)) as advance:
                digests = plan.layout.write(
                    staging, effort, advance, stream.resumption(plan.layout) if stream else None
                )
            if changed := [blob.name for blob in plan.inputs if blob.has_changed()]:
                raise OliveExtError(f"{some(changed)} changed during the build. Run again once it is complete.")
            spec = plan.spec.model_copy(update={"weight_files": (*plan.spec.weight_files, *digests)})
            folder.commit(digests, {"provider": self.provider.name, "spec": spec.model_dump(mode="json")})
