"""Applies streaming passes to graphs and recipes. That gives the exact result, short of moving its bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from olive_ext.checkpoints.repository import Repository, files_used
from olive_ext.common.documents import dump_json
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.companions import Companion
from olive_ext.formats.spec import GENAI_CONFIG, IN_PLACE, ModelSpec
from olive_ext.graph.capture import for_capture
from olive_ext.graph.check import checked_skeleton
from olive_ext.graph.genai import genai_config, recorded_decoder
from olive_ext.graph.genai_search import recorded_search
from olive_ext.graph.oversize import split_oversize
from olive_ext.graph.streamline import streamline
from olive_ext.graph.verifying import allow_verifying
from olive_ext.graph.workarounds import avoid_provider_bugs
from olive_ext.hardware.devices import largest_buffer
from olive_ext.hardware.usage import Usage, measured
from olive_ext.transforms.base import Context, LazyModel
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Opened, Source, described
from olive_ext.weights.blob import Blob
from olive_ext.weights.compare import Comparer
from olive_ext.weights.onnx_writer import Layout, Storage
from olive_ext.weights.recipe import Recipe


class Sampler(Comparer):
    """Compares by samples, and notes what a complete plan will have to read."""

    def __init__(self) -> None:
        super().__init__(thorough=False)
        self.pairs: list[tuple[Recipe, Recipe]] = []

    def confirm(self, first: Recipe, second: Recipe) -> bool:
        self.pairs += [(first, second)] * (first != second)
        return super().confirm(first, second)


@dataclass
class PassResult:
    """What one pass did."""

    step: Step
    usage: Usage
    size: int


@dataclass
class Plan:
    lazy_model: LazyModel
    layout: Layout
    passes: list[PassResult]
    repositories: list[Repository]
    context: Context
    spec: ModelSpec

    @property
    def is_provisional(self) -> bool:
        """Whether it rests on samples of weights, or leaves out a probe. The complete plan may spend less of a size."""
        return self.context.comparer.guessed or bool(self.context.memory)

    @property
    def inputs(self) -> list[Blob]:
        return [*files_used(self.repositories), *self.context.files]

    @property
    def graph_names(self) -> list[str]:
        return list(self.layout.skeletons)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes + sum(companion.size for companion in self.lazy_model.companions.values())

    def result_at(self, folder: Path) -> Source:
        """The written model, as Olive describes one."""
        files = [str(folder / name) for name in dict.fromkeys(n.partition("/")[0] for n in self.lazy_model.companions)]
        return described([folder / name for name in self.graph_names], self.lazy_model.attributes, files)


def _describe_for_genai(lazy_model: LazyModel, context: Context) -> None:
    provider = context.provider
    if any(map(recorded_decoder, lazy_model.graphs.values())):
        lazy_model.companions.pop(GENAI_CONFIG, None)
    (name, model), *others = lazy_model.graphs.items()
    if not others and (config := genai_config(model, f"{name}.onnx", provider)):
        config["search"] |= recorded_search(model)
        lazy_model.companions[GENAI_CONFIG] = Companion.of_bytes(dump_json(config))
        if provider.captures and IN_PLACE not in model.metadata_props:
            context.notes.append(
                f"This graph's cache grows, so GenAI cannot run it on {provider.title}, and olive-ext runs it more "
                "slowly. For a cache in place, optimize it with 'keep_io_types' false and 'use_gqa' left out."
            )


def _finish(lazy_model: LazyModel, context: Context, *, final: bool) -> None:
    """The rewrites that would hide the builder's blocks from a later pass."""
    provider, graphs = context.provider, lazy_model.graphs
    for name, model in graphs.items() if final else ():
        streamline(model, provider)
        if (limit := largest_buffer(provider)) and (split := split_oversize(model, limit)):
            context.notes.append(f"Split to fit a GPU buffer of {format_size(limit)}: {some(split)}.")
        graphs[name] = for_capture(model, provider, alone=len(graphs) == 1)
        allow_verifying(graphs[name], provider)


@dataclass
class Shared:
    """What all but the last pass gave, from which a plan with the same passes starts."""

    key: object = None
    opened: Opened | None = None
    passes: Sequence[PassResult] = ()
    notes: Sequence[str] = ()
    guessed: bool = False


def _copy_of(lazy_model: LazyModel) -> LazyModel:
    graphs = {name: graph.clone() for name, graph in lazy_model.graphs.items()}
    return LazyModel(graphs, dict(lazy_model.companions), dict(lazy_model.attributes))


def make_plan(source: Source, steps: Sequence[Step], context: Context, *, final: bool, shared: Shared) -> Plan:
    """`final` means that no pass follows, so the result must suit the provider."""
    provider, key = context.provider, (source, [step.transform for step in steps[:-1]])
    passes: list[PassResult] = []
    with measured() as usage:
        if shared.key == key and shared.opened and isinstance(shared.opened.model, LazyModel):
            opened, passes = Opened(_copy_of(shared.opened.model), shared.opened.repositories), list(shared.passes)
            context.comparer.guessed, context.notes = shared.guessed, list(shared.notes)
        else:
            opened = source.open(context.comparer)
    model, storage = opened.model, Storage()
    for step in steps[len(passes) :]:
        assert step.transform is not None
        plain = passes and not (context.memory or context.files)
        if shared.key != key and step is steps[-1] and plain and isinstance(model, LazyModel):
            shared.key, shared.passes, shared.guessed = key, list(passes), context.comparer.guessed
            shared.opened, shared.notes = Opened(_copy_of(model), opened.repositories), list(context.notes)
        with measured(usage if not passes else None) as usage:
            model, storage = step.transform.apply(model, context), step.transform.storage
        passes.append(PassResult(step, usage, model.weight_bytes))
    if not isinstance(model, LazyModel):
        raise OliveExtError("The workflow's result is a checkpoint, not an ONNX model. End it with a conversion.")
    with measured(usage):
        _finish(model, context, final=final)
        _describe_for_genai(model, context)
        for graph in model.graphs.values():
            avoid_provider_bugs(graph, provider)
        skeletons = {f"{name}.onnx": checked_skeleton(g, provider, final=final) for name, g in model.graphs.items()}
        layout, spec = Layout(skeletons, storage), model.spec(provider, skeletons)
    return Plan(model, layout, passes, opened.repositories, context, spec)
