"""StreamingQuantization: weights become 4- or 8-bit blocks."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar, Literal, Self

import onnx_ir as ir
from pydantic import Field, model_validator

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.common.documents import Size
from olive_ext.errors import OliveExtError, Unscorable, require_package, some
from olive_ext.graph.emit import operator_of, recipe_of
from olive_ext.graph.experts import MOE, fuse_experts
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.merge import takes_past
from olive_ext.graph.quantization.patterns import check_patterns, require_node
from olive_ext.graph.quantization.rewrite import quantize
from olive_ext.graph.quantization.rope_tables import compute_tables_at_load
from olive_ext.graph.quantization.scaling import scaled
from olive_ext.graph.quantization.scheme import QuantizedWeights, Scheme
from olive_ext.graph.quantization.sites import Site, find_heads, find_sites, matches
from olive_ext.hardware.machine import cores
from olive_ext.layerwise.calibration import Calibration
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.probe import PROBE_TOKENS
from olive_ext.layerwise.segment import can_run
from olive_ext.layerwise.texts import WINDOW, read_text
from olive_ext.providers.table import Provider
from olive_ext.quant.balance import Observation
from olive_ext.quant.blockwise import QuantizedWeight, Rounded
from olive_ext.quant.prequantized import Repacked
from olive_ext.transforms.base import Context, LazyModel, Transform
from olive_ext.transforms.sizing import Q4_K_M, Sizer, is_mxfp4
from olive_ext.weights.blob import LocalFile

Bits = Literal[4, 8]
BlockSize = Literal[16, 32, 64, 128]
_CALIBRATION_TOKENS = 16384
_NO_PEER = (
    f"The 'target_size' {Q4_K_M} is known only for one decoder of a family with a builder, so all bits are as usual."
)
# Fused operators that take only float weights, and the optimization option that avoids each.
_HIDING = {
    "Attention": "'use_multi_head_attention': true",
    "EmbedLayerNormalization": "'enable_embed_layer_norm': false",
}


def _unsuited(graphs: Collection[ir.Model]) -> list[str]:
    """The MatMuls with a weight that MatMulNBits cannot take: a stack of matrices, or the left operand."""
    return [
        node.name or "unnamed"
        for graph in graphs
        for node in graph.graph.all_nodes()
        if node.op_type == "MatMul"
        and (recipe_of(node.inputs[0]) or ((right := recipe_of(node.inputs[1])) and math.prod(right.shape[:-2]) > 1))
    ]


def _summary(graphs: Collection[ir.Model], weights: Collection[QuantizedWeight]) -> Iterator[str]:
    kinds = Counter(
        f"{'repacked without loss at' if isinstance(quantized, Repacked) else 'to'} {quantized.spec.bits} bits"
        for quantized in weights
    )
    yield f"Quantized tensors: {', '.join(f'{n} {kind}' for kind, n in sorted(kinds.items()))}."
    if any(quantized.spec.bits == 4 and is_mxfp4(quantized.source) for quantized in weights):
        yield (
            "The experts came as 4-bit floats, which QMoE runs only on CUDA, so they are rounded again, to integers. "
            'At twice their size, "eight_bit_nodes": ["*/experts/*"] keeps them all but exact.'
        )
    nodes = [node for graph in graphs for node in graph.graph.all_nodes()]
    for kind in sorted({node.op_type for node in nodes}.intersection(_HIDING)):
        yield f"The weights inside {kind} nodes stay in floats. To quantize them, optimize with {_HIDING[kind]}."
    if floats := [node.name or "unnamed" for node in nodes if operator_of(node) == MOE]:
        yield f"The experts of {some(floats, 3)} stay in floats: they are excluded, or no block suits their widths."


class StreamingQuantization(Transform):
    """Quantizes the weights of MatMuls and embeddings in blocks, for MatMulNBits."""

    twin_of: ClassVar[str] = "OnnxBlockWiseRtnQuantization"

    skip: bool = Field(default=False, description="Quantize nothing, for the unquantized candidate of a search.")
    bits: Bits = Field(default=4, description="Bits for each weight: 4 or 8.")
    block_size: BlockSize = Field(default=32, description="Weights that share a scale: 16, 32, 64 or 128.")
    block_size_by_node: dict[str, BlockSize] = Field(
        default={}, description="Longer blocks for the nodes that match, where they divide the width."
    )
    eight_bit_nodes: list[str] = Field(default=[], description="Nodes that get 8 bits in a 4-bit model.")
    eight_bit_layers: Literal["k_quant_down", "k_quant_mixed"] | None = Field(
        default=None, description="8 bits for down_proj, or Q, K and V too, in the layers that llama.cpp favours."
    )
    eight_bit_share: float | None = Field(
        default=None, gt=0, lt=1, description="The share of the weights that get 8 bits: the most sensitive."
    )
    head_bits: Bits | None = Field(
        default=None,
        description="Bits for the MatMul that gives the logits, and an embedding tied to it: 8, unless a size decides.",
    )
    embedding_bits: Bits | None = Field(
        default=None, description="Bits for an untied token embedding. By default, `bits`."
    )
    is_symmetric: bool = Field(default=False, description="Fix every zero point in the middle of the range.")
    scale_search: bool = Field(default=True, description="Try several scales for each 4-bit block.")
    probe: bool = Field(
        default=True, description="Run a few tokens through a decoder, to find its sensitive columns and matrices."
    )
    balance_columns: bool = Field(
        default=True, description="Scale a decoder's 4-bit columns before rounding, and their activations to match."
    )
    last_mlp_bits: Bits | None = Field(
        default=None, description="8 gives 8 bits to the last layer's up_proj and down_proj, from 8 layers on."
    )
    calibration: list[Literal["awq", "clip", "gptq"]] = Field(
        default=[], description="The calibrated methods to apply."
    )
    calibration_data: str | None = Field(
        default=None, description="A text or .jsonl file, instead of the shipped text."
    )
    calibration_tokens: int = Field(
        default=_CALIBRATION_TOKENS, ge=1, le=1 << 21, description="The most tokens to calibrate on."
    )
    calibration_device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="Where torch does the algebra."
    )
    target_size: Literal["same", "Q4_K_M"] | Size | None = Field(
        default=None,
        description="The output's size, met by choosing each tensor's bits and block. `same` keeps the usual one, "
        "and `Q4_K_M` is that of llama.cpp's format.",
    )
    accuracy_level: Literal[0, 1, 2, 3, 4] | None = Field(
        default=None, description="MatMulNBits' attribute. By default 4 (int8 activations) on the CPU, and 0 elsewhere."
    )
    axis: Literal[0] = Field(default=0, description="Blocks always run along the inner dimension of the MatMul.")
    nodes_to_include: list[str] | None = Field(default=None, description="Only these nodes; * and ? are wildcards.")
    nodes_to_exclude: list[str] | None = Field(default=None, description="Not these nodes; * and ? are wildcards.")

    @model_validator(mode="after")
    def _every_option_counts(self) -> Self:
        given = self.model_dump(exclude_defaults=True, exclude={*Transform.model_fields, "skip"})
        moot = {
            "'skip' quantizes nothing": given if self.skip else (),
            "none of 'calibration', 'target_size' and 'eight_bit_share' is set": ()
            if self.calibration or self.target_size or self.eight_bit_share
            else ("calibration_data", "calibration_tokens", "calibration_device"),
            "'target_size' chooses the bits": ("bits",) if self.target_size not in (None, "same") else (),
            "'bits' is 8": ("last_mlp_bits",) if self.bits == 8 and self.last_mlp_bits == 4 else (),
        }
        for reason, names in moot.items():
            if name := next((name for name in names if name in given), None):
                raise ValueError(f"'{name}', which has no effect since {reason}")
        if self.eight_bit_share and (self.target_size or self.bits == 8):
            raise ValueError("'eight_bit_share', which needs 'bits' of 4, and no 'target_size'")
        return self

    def describe(self, *always: str) -> str:
        if self.skip:
            return "unquantized"
        longer = f" to {max(self.block_size_by_node.values())}" if self.block_size_by_node else ""
        others = super().describe("bits", "block_size", "block_size_by_node", "eight_bit_nodes")
        mixed = f", 8-bit {' '.join(pattern.strip('*/') for pattern in self.eight_bit_nodes)}" * bool(
            self.eight_bit_nodes
        )
        return f"{self.bits}-bit, blocks of {self.block_size}{longer}{mixed}{', ' if others else ''}{others}"

    def _chosen(self, site: Site) -> bool:
        included = not self.nodes_to_include or matches(site.node, self.nodes_to_include)
        return included and not matches(site.node, self.nodes_to_exclude or [])

    def _unused_bits(self, graphs: Collection[ir.Model], chosen: QuantizedWeights) -> Iterator[str]:
        """One workflow serves models with and without a head or a tied embedding, so these are only notes."""
        if self.head_bits == 4 and not any(map(find_heads, graphs)):
            yield "'head_bits' does not apply: no MatMul gives this model's logits."
        tables = {quantized.spec.bits for site, quantized in chosen.items() if site.is_embedding}
        if self.embedding_bits and self.embedding_bits not in tables:
            why = "the embedding has the bits of a tied head, or of 'eight_bit_nodes'" if tables else ""
            yield f"'embedding_bits' does not apply: {why or 'no embedding is quantized'}."

    def _favoured_nodes(self, lazy_model: LazyModel) -> list[str]:
        """The first and the last eighth of the layers, and every third between."""
        if self.eight_bit_layers is None:
            return []
        if not (built := recorded_decoder(next(iter(lazy_model.graphs.values())))):
            raise OliveExtError("'eight_bit_layers' needs a decoder that StreamingOnnxConversion built.")
        depth = built["decoder"]["num_hidden_layers"]
        layers = [i for i in range(depth) if not depth / 8 <= i < 7 * depth / 8 or (i - depth // 8) % 3 == 2]
        names = ["down", *("qkv" if self.eight_bit_layers == "k_quant_mixed" else "")]
        return [f"/model/layers.{layer}/*/{name}_proj/*" for layer in layers for name in names]

    def _scheme(self, lazy_model: LazyModel, provider: Provider) -> Scheme:
        return Scheme(
            provider,
            self.bits,
            self.block_size,
            self.head_bits or 8,
            self.embedding_bits or self.bits,
            self.last_mlp_bits or self.bits,
            self.is_symmetric,
            self.scale_search,
            self.balance_columns,
            provider.accuracy_level if self.accuracy_level is None else self.accuracy_level,
            tuple(self.block_size_by_node.items()),
            (*self.eight_bit_nodes, *self._favoured_nodes(lazy_model)),
            any(map(takes_past, lazy_model.graphs.values())),
        )

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        lazy_model = self.needs_onnx(model)
        if self.skip:
            return lazy_model
        graphs = list(lazy_model.graphs.values())
        for graph in graphs:
            fuse_experts(graph)
        nodes, unsuited = [node for graph in graphs for node in graph.graph.all_nodes()], _unsuited(graphs)
        for pattern in self.nodes_to_exclude or ():
            require_node("nodes_to_exclude", pattern, nodes)
        scheme = self._scheme(lazy_model, context.provider)
        usual = [
            scheme.quantized_weights(graph, list(filter(self._chosen, find_sites(graph))), context.comparer)
            for graph in graphs
        ]
        everything = {site: quantized for chosen in usual for site, quantized in chosen.items()}
        check_patterns(scheme, self.nodes_to_include or (), self.eight_bit_nodes, nodes, everything)
        left = f"MatMulNBits takes no stack of matrices, and no weight on the left, as in {some(unsuited, 3)}."
        if not everything:
            raise OliveExtError(
                "StreamingQuantization found no MatMul, Gemm or embedding with float weights to quantize. "
                + (left if unsuited else "The model may be quantized already, or the lists of nodes leave none.")
            )
        context.notes += self._unused_bits(graphs, everything)
        quantized_weights: set[QuantizedWeight] = set()
        for graph, chosen in zip(graphs, usual, strict=True):
            chosen = self._decided(lazy_model, graph, chosen, scheme, context)
            quantize(graph, chosen, scheme)
            quantized_weights.update(chosen.values())
            if self.target_size:
                compute_tables_at_load(graph)
        if unsuited:
            context.notes.append(f"Some weights stay in floats: {left}")
        context.notes += _summary(graphs, quantized_weights)
        return lazy_model

    def _segmented(self, lazy_model: LazyModel, graph: ir.Model, usual: QuantizedWeights) -> SegmentedGraph | None:
        """The graph, if it is to be run."""
        insists = self.calibration or self.eight_bit_share or self.target_size not in (None, Q4_K_M)
        coarse = any(isinstance(quantized, Rounded) and quantized.spec.bits == 4 for quantized in usual.values())
        if not (insists or (self.probe and (coarse or self.target_size) and len(lazy_model.graphs) == 1)):
            return None
        try:
            return SegmentedGraph(graph)
        except Unscorable:
            if insists:
                raise
            return None

    def _job(self, lazy_model: LazyModel, graph: ir.Model, layers: Collection[Site], context: Context) -> Calibration:
        text = Path(self.calibration_data).expanduser() if self.calibration_data else None
        if text:
            read_text(text, self.calibration_tokens)
            context.files.append(LocalFile(text))
        if self.calibration:
            require_package("torch", "Calibration")
            if not layers:
                raise OliveExtError("There is nothing to calibrate: no layer has a MatMul with float weights.")
            if "awq" in self.calibration and self.bits == 8 and not self.target_size:
                raise OliveExtError("'awq' in 'calibration' has no effect: it scales only 4-bit weights. Remove it.")
        asked = self.calibration or text or self.calibration_tokens != _CALIBRATION_TOKENS
        return Calibration(
            graph,
            lazy_model.companions.get("tokenizer.json"),
            self.calibration,
            text,
            self.calibration_tokens,
            self.calibration_device,
            self.threads or cores(),
            min(self.calibration_tokens, WINDOW) if asked else PROBE_TOKENS,
        )

    def _decided(
        self, lazy_model: LazyModel, graph: ir.Model, usual: QuantizedWeights, scheme: Scheme, context: Context
    ) -> QuantizedWeights:
        """While only sizes are wanted, the model is not run, and the result is a stand-in of the same size."""
        segmented, last = self._segmented(lazy_model, graph, usual), find_heads(graph)
        heads = [site for site in usual if site.node in last]
        if self.target_size == Q4_K_M and not (recorded_decoder(graph) and len(lazy_model.graphs) == 1):
            context.notes += [] if _NO_PEER in context.notes else [_NO_PEER]
            target = None
        else:
            target = self.target_size
        rounded = [site for site in usual if isinstance(usual[site], Rounded) and can_run(site)]
        job = self._job(lazy_model, graph, [s for s in rounded if not (s.is_embedding or s in heads)], context)
        seen: dict[Site, Observation] = {}
        if segmented and context.work is None:
            (context.memory, context.disk), context.seconds = job.needs(usual), job.seconds(rounded)
        elif segmented and context.work and self.probe:
            try:
                seen = job.observe(segmented, context.work)
            except Unscorable as error:
                context.notes.append(f"The model is quantized from its weights alone, and so less well. {error}")
        sizer = Sizer(target, self.eight_bit_share, bool(self.head_bits), bool(self.embedding_bits))
        others = sum(companion.size for companion in lazy_model.companions.values())
        specs = sizer.specs(graph, usual, rounded, {site: seen[site].cost for site in seen}, scheme, others)
        chosen = scaled(usual | {site: scheme.rounded(site, spec) for site, spec in specs.items()}, seen, heads, scheme)
        if segmented and self.calibration and context.work:
            return chosen | job.run(
                segmented, {s: q for s in rounded if isinstance(q := chosen[s], Rounded)}, context.work
            )
        context.disk += sum(chosen[site].nbytes for site in rounded) if self.calibration else 0
        return chosen
