"""StreamingQuantization: weights become 4- or 8-bit blocks."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import ClassVar, Literal

from pydantic import Field

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.errors import OliveExtError, nearest
from olive_ext.graph.quantize import Scheme, Site, quantize
from olive_ext.quant.prequantized import Repacked
from olive_ext.steps.base import Context, Draft, Transform

Bits = Literal[4, 8]
# Fused operators that take only float weights, and the optimization option that avoids each.
_HIDING = {
    "Attention": "'use_multi_head_attention': true",
    "EmbedLayerNormalization": "'enable_embed_layer_norm': false",
}


def _matches(name: str | None, patterns: list[str]) -> bool:
    return name is not None and any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class StreamingQuantization(Transform):
    """Quantizes the weights of products and embeddings in blocks, for MatMulNBits."""

    twin_of: ClassVar[str] = "OnnxBlockWiseRtnQuantization"

    bits: Bits = Field(4, description="Bits for each weight: 4 or 8.")
    block_size: Literal[16, 32, 64, 128] = Field(32, description="Weights that share a scale: 16, 32, 64 or 128.")
    head_bits: Bits = Field(8, description="Bits for the product that gives the logits, and an embedding tied to it.")
    embedding_bits: Bits | None = Field(None, description="Bits for an untied token embedding. By default, `bits`.")
    is_symmetric: bool = Field(False, description="Fix every zero point in the middle of the range.")
    scale_search: bool = Field(True, description="Try several scales for each 4-bit block.")
    accuracy_level: Literal[0, 1, 2, 3, 4] | None = Field(
        None, description="MatMulNBits' attribute. By default 4 (int8 activations) on the CPU, and 0 elsewhere."
    )
    axis: Literal[0] = Field(0, description="Blocks always run along the inner dimension of the product.")
    nodes_to_include: list[str] | None = Field(None, description="Only these nodes; * and ? are wildcards.")
    nodes_to_exclude: list[str] | None = Field(None, description="Not these nodes; * and ? are wildcards.")

    def _chosen(self, site: Site) -> bool:
        name = site.node.name
        included = not self.nodes_to_include or _matches(name, self.nodes_to_include)
        return included and not _matches(name, self.nodes_to_exclude or [])

    def apply(self, model: Checkpoint | Draft, context: Context) -> Draft:
        draft, provider = self.needs_onnx(model), context.provider
        names = [node.name or "" for graph in draft.graphs.values() for node in graph.graph.all_nodes()]
        for option in ("nodes_to_include", "nodes_to_exclude"):
            for pattern in getattr(self, option) or ():
                if not any(_matches(name, [pattern]) for name in names):
                    raise OliveExtError(f"'{option}' names '{pattern}', which is no node.{nearest(pattern, names)}")
        scheme = Scheme(
            self.bits,
            self.block_size,
            self.head_bits,
            self.embedding_bits or self.bits,
            self.is_symmetric,
            self.scale_search,
            provider.accuracy_level if self.accuracy_level is None else self.accuracy_level,
        )
        codings = {
            coding: None
            for graph in draft.graphs.values()
            for coding in quantize(graph, scheme, provider, context.comparer, self._chosen)
        }
        if not codings:
            raise OliveExtError(
                "StreamingQuantization found no MatMul, Gemm or embedding with float weights to quantize. "
                "The model may be quantized already, or the lists of nodes leave none."
            )
        kinds = Counter(
            f"{'repacked without loss at' if isinstance(coding, Repacked) else 'to'} {coding.grid.bits} bits"
            for coding in codings
        )
        context.notes.append(f"Quantized tensors: {', '.join(f'{n} {kind}' for kind, n in sorted(kinds.items()))}.")
        hidden = [
            node for graph in draft.graphs.values() for node in graph.graph.all_nodes() if node.op_type in _HIDING
        ]
        for kind in sorted({node.op_type for node in hidden}):
            context.notes.append(
                f"The weights inside {kind} nodes stay in floats. To quantize them, optimize with {_HIDING[kind]}."
            )
        return draft
