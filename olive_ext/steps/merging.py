"""StreamingOptimumMerging: a decoder pair becomes one graph."""

from typing import ClassVar

from pydantic import Field

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.errors import OliveExtError
from olive_ext.graph.merge import merge, takes_past
from olive_ext.steps.base import SINGLE, Context, Draft, Transform
from olive_ext.units import format_size

_MERGED = "decoder_model_merged"


class StreamingOptimumMerging(Transform):
    """Merges a decoder and a decoder-with-past behind `use_cache_branch`, storing shared weights once."""

    twin_of: ClassVar[str] = "OptimumMerging"

    strict: bool = Field(
        default=True, description="False lets the decoder give outputs that the decoder-with-past lacks."
    )

    def apply(self, model: Checkpoint | Draft, context: Context) -> Draft:
        draft = self.needs_onnx(model)
        later = [name for name, graph in draft.graphs.items() if takes_past(graph)]
        first = [name for name in draft.graphs if name not in later and "encoder" not in name]
        if len(later) == 1 and not first:
            context.notes.append("One graph already serves the prompt and decoding, so there is nothing to merge.")
            return draft
        if len(later) != 1 or len(first) != 1:
            raise OliveExtError(
                "StreamingOptimumMerging needs one decoder without past inputs and one with them, but has "
                f"{len(first)} and {len(later)} ({', '.join(draft.graphs)})."
            )
        pair = draft.graphs.pop(first[0]), draft.graphs.pop(later[0])
        merged, shared = merge(*pair, context.comparer, strict=self.strict)
        draft.graphs[_MERGED if draft.graphs else SINGLE] = merged
        context.notes.append(f"Merged {first[0]} and {later[0]}, which share {format_size(shared)} of weights.")
        return draft
