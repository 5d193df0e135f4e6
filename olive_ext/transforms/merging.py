"""StreamingOptimumMerging: a decoder pair becomes one graph."""

from typing import ClassVar

from pydantic import Field

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.graph.merge import free_head_size, merge, takes_past
from olive_ext.transforms.base import SINGLE, Context, LazyModel, Transform

_MERGED = "decoder_model_merged"


class StreamingOptimumMerging(Transform):
    """Merges a decoder and a decoder-with-past behind `use_cache_branch`, storing shared weights once."""

    twin_of: ClassVar[str] = "OptimumMerging"

    strict: bool = Field(
        default=True, description="False lets the decoder give outputs that the decoder-with-past lacks."
    )

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        lazy_model = self.needs_onnx(model)
        later = [name for name, graph in lazy_model.graphs.items() if takes_past(graph)]
        first = [name for name in lazy_model.graphs if name not in later and "encoder" not in name]
        if len(later) == 1 and not first:
            context.notes.append("One graph already serves the prompt and decoding, so there is nothing to merge.")
            return lazy_model
        if not later and len(lazy_model.graphs) == 1:
            raise OliveExtError(
                "StreamingOptimumMerging needs one decoder without past inputs and one with them. This model has no "
                "cache at all, so a workflow for generating text does not fit it. For an encoder such as BERT, run "
                "encoder_int8 on its checkpoint, or onnx_int8 on its ONNX file."
            )
        if len(later) != 1 or len(first) != 1:
            raise OliveExtError(
                "StreamingOptimumMerging needs one decoder without past inputs and one with them, but has "
                f"{len(first)} and {len(later)} ({', '.join(lazy_model.graphs)})."
            )
        pair = lazy_model.graphs.pop(first[0]), lazy_model.graphs.pop(later[0])
        merged, shared = merge(*pair, context.comparer, strict=self.strict)
        config = lazy_model.attributes
        if "d_kv" in config and config["d_kv"] * config.get("num_heads", 0) != config.get("d_model"):
            free_head_size(merged)  # Optimum takes a T5's head size to be d_model / num_heads
        lazy_model.graphs[_MERGED if lazy_model.graphs else SINGLE] = merged
        context.notes.append(f"Merged {first[0]} and {later[0]}, which share {format_size(shared)} of weights.")
        return lazy_model
