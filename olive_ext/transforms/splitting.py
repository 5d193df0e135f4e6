"""StreamingSplitModel: a decoder becomes stages that each fit one device."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field, PositiveInt

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.common.documents import Size, dump_json
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.memory import USUAL_CONTEXT
from olive_ext.formats.spec import STAGES, STAGES_FORMAT
from olive_ext.graph.genai import recorded_decoder
from olive_ext.layerwise.stages import Layers
from olive_ext.providers.table import CANNOT_SPLIT, Provider
from olive_ext.transforms.base import Context, LazyModel, Transform


class Splitter:
    def __init__(self, lazy_model: LazyModel, provider: Provider, context: int | None, batch: int) -> None:
        if len(lazy_model.graphs) > 1:
            raise OliveExtError("Only a single decoder can be split. Build it without 'decoder_pair'.")
        model, spec = next(iter(lazy_model.graphs.values())), lazy_model.spec(provider)
        self.layers, self.section = Layers(model, spec.graphs[0]), recorded_decoder(model) or {}
        self._provider, self._batch, self.context = provider, batch, context or min(spec.context, USUAL_CONTEXT)

    def need(self, start: int, stop: int, provider: Provider | None = None) -> int:
        return self.layers.memory(start, stop).estimate(provider or self._provider, self.context, self._batch).total

    def ranges(self, budgets: Sequence[int], providers: Sequence[Provider] = ()) -> list[tuple[int, int]]:
        """Each stage takes the layers that fit, and leaves at least one for each stage after it."""
        count, found, start = self.layers.count, [], 0
        if len(budgets) > count:
            depth = len(self.layers.span(0, count))
            why = f": those from {count - 1} on share caches" * (depth > count)
            raise OliveExtError(f"A model of {depth} layers cannot be cut into {len(budgets)} stages{why}.")
        for index, budget in enumerate(budgets):
            provider = providers[index] if providers else None
            most = count - (len(budgets) - index - 1)
            stop = most if most == count else start + 1
            if (need := self.need(start, stop, provider)) > budget:
                raise OliveExtError(
                    f"Stage {index} needs {format_size(need)} for layers {start} to "
                    f"{self.layers.span(start, stop)[-1]} and {self.context} "
                    f"tokens of cache, and its budget is {format_size(budget)}. "
                    "Raise a budget, add a device, or set a shorter 'context'."
                )
            while stop < most and self.need(start, stop + 1, provider) <= budget:
                stop += 1
            found.append((start, stop))
            start = stop
        return found


class StreamingSplitModel(Transform):
    """Cuts a decoder between layers, by the memory of each device that is to run it."""

    twin_of: ClassVar[str] = "SplitModel"
    cannot_honour: ClassVar[dict[str, str]] = {"split_assignments": "'budgets' decide where the cuts go"}

    budgets: list[Size] = Field(
        default=[], min_length=2, validate_default=True, description="Each stage's memory, such as 22GiB, in order."
    )
    context: PositiveInt | None = Field(
        default=None, description="The tokens of cache to count; 4096 at most if unset."
    )
    batch: PositiveInt = Field(default=1, description="The sequences of that length to count.")

    def describe(self, *always: str) -> str:
        return f"{len(self.budgets)} stages"

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        lazy_model = self.needs_onnx(model)
        if not context.provider.splittable:
            raise OliveExtError(CANNOT_SPLIT)
        splitter, stages = Splitter(lazy_model, context.provider, self.context, self.batch), []
        graphs = {}
        for index, (start, stop) in enumerate(splitter.ranges(self.budgets)):
            graphs[f"stage_{index}"] = splitter.layers.stage(start, stop)
            weights, span = splitter.layers.memory(start, stop).weights, splitter.layers.span(start, stop)
            stages.append({"filename": f"stage_{index}.onnx", "layers": len(span), "weight_bytes": weights})
            context.notes.append(
                f"Stage {index}: layers {start} to {span[-1]}, {format_size(splitter.need(start, stop))} "
                f"with {splitter.context} tokens of cache."
            )
        listing = {"format": STAGES_FORMAT, "model": splitter.section, "stages": stages}
        return LazyModel(
            graphs, lazy_model.companions | {STAGES: Companion.of_bytes(dump_json(listing))}, lazy_model.attributes
        )
