"""Builds a run of streaming passes into a folder: plans, checks that it fits, and writes once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from olive_ext.common.console import progress, say
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.manifest import MANIFEST
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.devices import largest_buffer
from olive_ext.hardware.machine import cores
from olive_ext.hardware.usage import measured
from olive_ext.preflight.needs import fit_build
from olive_ext.preflight.plan import Plan, Shared, make_plan
from olive_ext.providers.table import Provider
from olive_ext.transforms.base import Context
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Source
from olive_ext.weights.compare import Comparer
from olive_ext.workflow.cache import Cache, code_digest, digest_of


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
    shared: tuple[Shared, Shared] | None = None
    """For a search: among plans from samples, and among complete ones."""

    def plan(self, source: Source, steps: Sequence[Step], *, final: bool) -> Plan:
        """A plan from headers and samples."""
        context = Context(self.provider, Comparer(thorough=False))
        return make_plan(source, steps, context, final=final, shared=self.shared and self.shared[0])

    @contextmanager
    def _completed(self, source: Source, plan: Plan, *, final: bool) -> Iterator[Plan]:
        """The plan with its comparisons and its calibration really made. Their work outlasts a failure."""
        with ExitStack() as held:
            work = None
            if plan.context.memory:
                cache = self.cache or Cache(Path(held.enter_context(TemporaryDirectory())))
                work = held.enter_context(cache.workspace(f"{self.key(source, plan)}-work", resume=not self.rebuild))
            if plan.is_provisional:
                context = Context(self.provider, Comparer(thorough=True), work=work, cores=cores())
                steps = [result.step for result in plan.passes]
                plan = make_plan(source, steps, context, final=final, shared=self.shared and self.shared[1])
            yield plan

    def key(self, source: Source, plan: Plan) -> str:
        """Differs whenever the result could. The inputs must have been fetched."""
        options = [result.step.transform.identity() for result in plan.passes if result.step.transform]
        inputs = [(blob.name, blob.stamp) for blob in plan.inputs]
        return digest_of(
            code_digest(), self.provider.name, largest_buffer(self.provider), options, source.to_json(), inputs
        )

    def is_current(self, source: Source, plan: Plan, path: Path) -> bool:
        fetched = all(blob.path for blob in plan.inputs)
        if self.cache is None or self.rebuild or not fetched:
            return False
        return self.cache.recall(path, self.key(source, plan)) is not None

    def refuse_clashes(self, plan: Plan, path: Path) -> None:
        data_name = plan.layout.storage.data_name
        names = [*plan.graph_names, *plan.lazy_model.companions, *([data_name] if data_name else [])]
        OutputFolder(path).refuse_clashes(names, [blob.path for blob in plan.inputs if blob.path])

    def build(self, source: Source, plan: Plan, path: Path, *, final: bool) -> Built:
        """Write `plan` into `path`, which the caller holds, unless it is there already."""
        folder = OutputFolder(path)
        self.refuse_clashes(plan, path)
        reused = self.is_current(source, plan, path)
        if not reused:
            fit_build(plan, path, self.max_memory)
            for repository in plan.repositories:
                repository.fetch()
            with self._completed(source, plan, final=final) as complete:
                plan = complete
                for note in plan.context.notes:
                    say(note)
                with measured(plan.passes[-1].usage if plan.passes else None):
                    self._write(plan, folder)
        key, names = self.key(source, plan), folder.files()
        if self.cache and not reused:
            label = f"{source.location}: {', '.join(result.step.type for result in plan.passes)}"
            try:
                self.cache.remember(path, key, [*names, MANIFEST], label, {})
            except OSError as error:  # the model is in place, and the exit code tells of the model alone
                say(f"The cache has no record of this build, so the next run will make it again: {error}")
        return Built(plan, path, key, sum((path / name).stat().st_size for name in names), reused)

    def _write(self, plan: Plan, folder: OutputFolder) -> None:
        effort = fit_build(plan, folder.path, self.max_memory)
        with folder.staging(plan.lazy_model.companions) as staging:
            with progress("Writing weights", sum(recipe.nbytes for recipe in plan.layout.recipes)) as advance:
                digests = plan.layout.write(staging, effort, advance)
            if changed := [blob.name for blob in plan.inputs if blob.has_changed()]:
                raise OliveExtError(f"{some(changed)} changed during the build. Run again once it is complete.")
            spec = plan.spec.model_copy(update={"weight_files": (*plan.spec.weight_files, *digests)})
            folder.commit(digests, {"provider": self.provider.name, "spec": spec.model_dump(mode="json")})
