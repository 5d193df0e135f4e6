"""Chooses how to quantize each weight without any data, from its shape and its place in the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.quantization.sites import Site, find_heads, matches
from olive_ext.providers.table import Provider
from olive_ext.quant.blockwise import BLOCK_SIZES, QuantizedWeight, QuantSpec, Rounded
from olive_ext.quant.prequantized import Repacked, group_coded
from olive_ext.weights.arrays import BFLOAT16
from olive_ext.weights.compare import Comparer

QuantizedWeights = dict[Site, QuantizedWeight]
_DEEP = 8
"""`last_mlp_bits` applies from this many layers on."""
_INT8_ACTIVATIONS = 4


@dataclass(frozen=True)
class Scheme:
    provider: Provider
    bits: int
    block: int
    head_bits: int
    embedding_bits: int
    last_mlp_bits: int
    symmetric: bool
    search: bool
    balance: bool
    accuracy_level: int
    longer_blocks: tuple[tuple[str, int], ...] = ()
    """Patterns of node names, each with the longest block that those nodes may have."""
    eight_bit_nodes: tuple[str, ...] = ()
    decodes: bool = False
    """Whether the model will be run one token at a time."""
    half_scales: bool = False
    """Whether a float32 graph stores its scales in bfloat16, which has the same range, and widens them as it loads."""

    @property
    def shortest_block(self) -> int:
        """Of those that a target size chooses from. The int8 kernels are a third slower in blocks of 16."""
        return min(self.block, 32 if self.accuracy_level == _INT8_ACTIVATIONS else 16)

    def spec(self, site: Site, bits: int, block: int) -> QuantSpec:
        planes = bits == 8 and self.decodes and not self.provider.fused_8_bits
        dtype = BFLOAT16 if self.half_scales else site.dtype.numpy()
        return QuantSpec(bits, block, math.ceil(site.matrix.width / block), dtype, planes)

    def padded_blocks(self, spec: QuantSpec) -> int:
        """How many blocks the provider wants in a row. The graph adds those that the file lacks."""
        fused = self.provider.fused_width if self.decodes else 1
        width = math.lcm(spec.block * (2 if self.provider.paired_blocks else 1), fused)
        return math.ceil(spec.blocks * spec.block / width) * width // spec.block

    def longest_block(self, site: Site) -> int | None:
        return next((size for pattern, size in self.longer_blocks if matches(site.node, [pattern])), None)

    def wants_eight_bits(self, site: Site) -> bool:
        return matches(site.node, self.eight_bit_nodes)

    def in_fused_mlp(self, site: Site) -> bool:
        return self.provider.fused_mlp and matches(site.node, ["*/gate_proj/*", "*/up_proj/*"])

    def is_symmetric(self, site: Site, spec: QuantSpec) -> bool:
        """A GPU's fast kernels for experts, for a gated MLP and for looking up 4-bit rows take no zero points."""
        is_table = site.is_embedding or matches(site.node, ["/lm_head/*"])
        gathered = self.provider.gathers_blocks and self.decodes and is_table
        fused = self.in_fused_mlp(site) and not spec.unfused
        return self.symmetric or (site.is_expert and self.provider.is_gpu) or fused or gathered

    def implies_zeros(self, site: Site, spec: QuantSpec) -> bool:
        """Whether the zero points are left out of the file."""
        gathered = self.decodes or not site.is_embedding
        return self.is_symmetric(site, spec) and (site.is_expert or (self.provider.fused_mlp and gathered))

    def expert_blocks(self, site: Site) -> list[int]:
        """Those that divide both matrices' rows. ONNX Runtime 1.24 miscomputes a row that is a single block."""
        widths = site.matrix.width, len(site.rows_of(0)) // (1 if site.is_second else 2)
        return [size for size in BLOCK_SIZES if not math.gcd(*widths) % size and size < min(widths)]

    def usual_spec(self, site: Site, bits: int) -> QuantSpec:
        """8 bits among 4-bit tensors are exact enough in long blocks, unless activations are rounded by block too."""
        if site.is_expert:
            most = max(self.block, self.longest_block(site) or 0)
            return self.spec(site, bits, max(size for size in self.expert_blocks(site) if size <= most))
        long = bits > self.bits and self.accuracy_level != _INT8_ACTIVATIONS
        most = self.longest_block(site) or (BLOCK_SIZES[-1] if long else 0)
        dividing = (size for size in BLOCK_SIZES if size <= most and not site.matrix.width % size)
        return self.spec(site, bits, max([self.block, *dividing]))

    def rounded(self, site: Site, spec: QuantSpec) -> Rounded:
        return Rounded(site.matrix, spec, self.is_symmetric(site, spec), self.search)

    def _quantized(self, site: Site, bits: int) -> QuantizedWeight:
        if not site.is_expert and (coded := group_coded(site.matrix)):
            fits = [size for size in BLOCK_SIZES if coded.group == coded.width or not coded.group % size]
            if fits:
                block = min(fits[-1], max(BLOCK_SIZES[0], 1 << (coded.width - 1).bit_length()))
                return Repacked(coded, self.spec(site, max(coded.bits, 4), block))
        return self.rounded(site, self.usual_spec(site, bits))

    def quantized_weights(self, model: ir.Model, sites: Sequence[Site], comparer: Comparer) -> QuantizedWeights:
        built, last_matmuls = recorded_decoder(model), find_heads(model)
        depth = built["decoder"]["num_hidden_layers"] if built else 0
        last_mlp = tuple(f"/model/layers.{depth - 1}/mlp/{name}_proj/" for name in ("up", "down") if depth >= _DEEP)
        heads, tables = [s for s in sites if s.node in last_matmuls], [s for s in sites if s.is_embedding]
        largest = max((site.matrix.height for site in tables), default=0)

        def is_tied(head: Site, table: Site) -> bool:
            # The builder has given a tied pair one recipe; an exporter may have stored it twice.
            alike = not built and head.matrix.shape == table.matrix.shape
            return head.matrix == table.matrix or (alike and comparer.same(head.matrix, table.matrix))

        ties = {table: head for table in tables if (head := next((h for h in heads if is_tied(h, table)), None))}

        def bits_for(site: Site) -> int:
            if any(map(self.wants_eight_bits, [site, *(table for table in ties if ties[table] is site)])):
                return 8
            if site.node in last_matmuls:
                return self.head_bits
            if site.is_embedding:
                # Tables of positions and segments are small, and an error in them reaches every token.
                return self.embedding_bits if site.matrix.height == largest else 8
            return max(self.bits, self.last_mlp_bits) if (site.node.name or "").startswith(last_mlp) else self.bits

        own = {site: self._quantized(site, bits_for(site)) for site in sites if site not in ties}
        return {site: own[ties.get(site, site)] for site in sites}
