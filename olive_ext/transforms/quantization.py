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
from olive_ext.common.units import KIB, MIB, format_size
from olive_ext.errors import OliveExtError, require_package, some
from olive_ext.graph.emit import recipe_of
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.merge import takes_past
from olive_ext.graph.quantization.patterns import check_patterns, require_node
from olive_ext.graph.quantization.rewrite import quantize
from olive_ext.graph.quantization.scheme import Scheme
from olive_ext.graph.quantization.sites import Site, find_heads, find_sites, matches
from olive_ext.layerwise.calibration import Calibration, guess
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.texts import read_text
from olive_ext.providers.table import Provider
from olive_ext.quant.blockwise import QuantizedWeight, Rounded
from olive_ext.quant.prequantized import Repacked
from olive_ext.transforms.base import Context, LazyModel, Transform
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.skeleton import weights_of

Bits = Literal[4, 8]
BlockSize = Literal[16, 32, 64, 128]
QuantizedWeights = dict[Site, QuantizedWeight]
# Upper bounds on what the graph, alignment and the manifest add to the weights.
_PER_NODE, _PER_SITE, _RECORDS = 400, 6 * KIB, 24 * KIB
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
    head_bits: Bits = Field(
        default=8, description="Bits for the MatMul that gives the logits, and an embedding tied to it."
    )
    embedding_bits: Bits | None = Field(
        default=None, description="Bits for an untied token embedding. By default, `bits`."
    )
    is_symmetric: bool = Field(default=False, description="Fix every zero point in the middle of the range.")
    scale_search: bool = Field(default=True, description="Try several scales for each 4-bit block.")
    balance_columns: bool = Field(
        default=True, description="Even out the columns of v_proj, up_proj and down_proj first."
    )
    last_mlp_bits: Bits = Field(
        default=8, description="Bits for the last layer's up_proj and down_proj, from 8 layers on."
    )
    calibration: list[Literal["awq", "clip", "gptq"]] = Field(
        default=[], description="The calibrated methods to apply."
    )
    calibration_data: str | None = Field(
        default=None, description="A text or .jsonl file, instead of the shipped text."
    )
    calibration_tokens: int = Field(default=16384, ge=1, le=1 << 21, description="The most tokens to calibrate on.")
    calibration_device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="Where torch does the algebra."
    )
    target_size: Literal["same"] | Size | None = Field(
        default=None,
        description="The output's size, met by choosing each tensor's bits and block; `same` keeps the usual one.",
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
            "'target_size' chooses the bits": ("bits", "last_mlp_bits") if isinstance(self.target_size, int) else (),
            "'bits' is 8": ("last_mlp_bits",) if self.bits == 8 else (),
        }
        for reason, names in moot.items():
            if name := next((name for name in names if name in given), None):
                raise ValueError(f"'{name}', which has no effect since {reason}")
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
        if self.head_bits != 8 and not any(map(find_heads, graphs)):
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

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        lazy_model, provider = self.needs_onnx(model), context.provider
        if self.skip:
            return lazy_model
        graphs = list(lazy_model.graphs.values())
        nodes, unsuited = [node for graph in graphs for node in graph.graph.all_nodes()], _unsuited(graphs)
        for pattern in self.nodes_to_exclude or ():
            require_node("nodes_to_exclude", pattern, nodes)
        scheme = Scheme(
            provider,
            self.bits,
            self.block_size,
            self.head_bits,
            self.embedding_bits or self.bits,
            self.last_mlp_bits,
            self.is_symmetric,
            self.scale_search,
            self.balance_columns,
            provider.accuracy_level if self.accuracy_level is None else self.accuracy_level,
            tuple(self.block_size_by_node.items()),
            (*self.eight_bit_nodes, *self._favoured_nodes(lazy_model)),
            any(map(takes_past, lazy_model.graphs.values())),
        )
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
            if self.calibration or self.target_size or self.eight_bit_share:
                chosen |= self._calibrated(lazy_model, graph, chosen, scheme, context)
            quantize(graph, chosen, scheme)
            quantized_weights.update(chosen.values())
        if unsuited:
            context.notes.append(f"Some weights stay in floats: {left}")
        kinds = Counter(
            f"{'repacked without loss at' if isinstance(quantized, Repacked) else 'to'} {quantized.spec.bits} bits"
            for quantized in quantized_weights
        )
        context.notes.append(f"Quantized tensors: {', '.join(f'{n} {kind}' for kind, n in sorted(kinds.items()))}.")
        hidden = [
            node for graph in lazy_model.graphs.values() for node in graph.graph.all_nodes() if node.op_type in _HIDING
        ]
        for kind in sorted({node.op_type for node in hidden}):
            context.notes.append(
                f"The weights inside {kind} nodes stay in floats. To quantize them, optimize with {_HIDING[kind]}."
            )
        return lazy_model

    def _budget(
        self,
        lazy_model: LazyModel,
        graph: ir.Model,
        usual: QuantizedWeights,
        free: Collection[Site],
        provider: Provider,
    ) -> int:
        """The bytes left for the free sites' quantized weights."""
        if not isinstance(self.target_size, int):
            return sum(usual[site].nbytes for site in free)
        replaced = {site.name for site in usual}
        others = sum(weight.nbytes for weight in weights_of(graph) if weight.name not in replaced)
        others += sum(quantized.nbytes for quantized in {usual[site] for site in usual if site not in free})
        others += sum(companion.size for companion in lazy_model.companions.values())
        matrices = len(usual) * (1 if provider.fused_8_bits else 2)
        return self.target_size - others - _PER_NODE * len(graph.graph) - _PER_SITE * matrices - _RECORDS

    def _calibrated(
        self, lazy_model: LazyModel, graph: ir.Model, usual: QuantizedWeights, scheme: Scheme, context: Context
    ) -> QuantizedWeights:
        """Heads, embeddings and weights that came quantized are quantized as usual."""
        SegmentedGraph(graph)  # which refuses what is not a decoder
        require_package("torch", "Calibration")
        heads = find_heads(graph)
        sites = [
            s for s in usual if s.node.op_type == "MatMul" and s.node not in heads and isinstance(usual[s], Rounded)
        ]
        if not sites:
            raise OliveExtError(
                "There is nothing to calibrate: no MatMul with float weights is left, besides the head."
            )
        text = Path(self.calibration_data).expanduser() if self.calibration_data else None
        if text:
            read_text(text, self.calibration_tokens)
            context.files.append(LocalFile(text))
        threads = self.threads or context.cores
        job = Calibration(scheme, self.calibration, text, self.calibration_tokens, self.calibration_device, threads)
        choices = {site: job.choices(site, free=bool(self.target_size), usual=usual[site].spec) for site in sites}
        if "awq" in self.calibration and all(c.spec.bits == 8 for options in choices.values() for c in options):
            raise OliveExtError("'awq' in 'calibration' has no effect: it scales only 4-bit weights. Remove it.")
        budget = self._budget(lazy_model, graph, usual, choices, scheme.provider)
        if self.eight_bit_share:
            if self.target_size or self.bits == 8:
                raise OliveExtError("'eight_bit_share' needs 'bits' of 4, and no 'target_size'.")
            choices = {site: job.with_eight_bits(site, usual[site].spec) for site in sites}
            low, high = (sum(options[index].nbytes for options in choices.values()) for index in (0, -1))
            budget = low + int(self.eight_bit_share * (high - low))
        least = sum(min(quantized.nbytes for quantized in options) for options in choices.values())
        if isinstance(self.target_size, int) and least > budget:
            smallest = format_size(self.target_size + least - budget + MIB // 10)
            raise OliveExtError(f"'target_size' cannot be met: with these options the model takes at least {smallest}.")
        if context.work is not None:
            return job.run(graph, choices, budget, lazy_model.companions.get("tokenizer.json"), context.work)
        guessed = guess(choices, budget)
        context.memory, streams = job.needs(sites, max(weight.size for weight in weights_of(graph)))
        context.disk = streams + sum(quantized.nbytes for quantized in guessed.values())
        return guessed
