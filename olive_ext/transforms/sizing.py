"""Turns a target size into a budget for the quantized weights, and has it spent."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Final

import onnx_ir as ir

from olive_ext.checkpoints.mxfp4 import Mxfp4
from olive_ext.common.units import KIB, MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.quantization.mixing import Mixer, Specs
from olive_ext.graph.quantization.peer_size import q4_k_m_bytes
from olive_ext.graph.quantization.rope_tables import large_tables
from olive_ext.graph.quantization.scheme import QuantizedWeights, Scheme
from olive_ext.graph.quantization.sites import Site, find_heads
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import weights_of

Q4_K_M: Final = "Q4_K_M"
# Upper bounds on what the graph, alignment and the manifest add to the weights.
_PER_NODE, _PER_SITE, _PER_PADDED_SITE, _RECORDS = 400, 2 * KIB, 8 * KIB, 40 * KIB
_PAGE = 4 * KIB
_TOY = 0.15
"""Where the rest takes more than this share of Q4_K_M's size, the weights are not squeezed to make up for it."""


def is_mxfp4(recipe: Recipe) -> bool:
    return isinstance(recipe, Mxfp4) or any(map(is_mxfp4, recipe.inputs[:1]))


def _overhead(graph: ir.Model, usual: QuantizedWeights, scheme: Scheme) -> int:
    """What the model's files take beside the quantized weights."""
    absent = {site.name for site in usual} | {value.name for value in large_tables(graph)}
    total = sum(weight.nbytes for weight in weights_of(graph) if weight.name not in absent)
    for site, quantized in usual.items():
        total += _PER_PADDED_SITE if scheme.padded_blocks(quantized.spec) > quantized.spec.blocks else _PER_SITE
        total += _PAGE * (site.matrix.size >= MIB) + site.experts * site.matrix.width * site.dtype.bitwidth // 8
    return total + _PER_NODE * len(graph.graph) + _RECORDS


@dataclass(frozen=True)
class Sizer:
    target: str | int | None
    eight_bit_share: float | None
    fixes_head: bool
    fixes_embedding: bool

    def specs(
        self,
        graph: ir.Model,
        usual: QuantizedWeights,
        sites: Collection[Site],
        costs: Mapping[Site, float],
        scheme: Scheme,
        companions: int,
    ) -> Specs:
        """For those of `sites` that the budget decides."""
        last, built = find_heads(graph), recorded_decoder(graph)
        heads = [site for site in usual if site.node in last]
        tied = {site for site in usual for head in heads if usual[site] is usual[head]}
        tables, mixer = {*tied, *(site for site in usual if site.is_embedding)}, Mixer(scheme, usual, costs)
        if self.eight_bit_share:
            options = mixer.usual_or_eight([s for s in sites if s not in tables and usual[s].spec.bits == 4])
            low, high = (sum(mixer.nbytes(group[index]) for group in options) for index in (0, 1))
            return mixer.choose(options, low + int(self.eight_bit_share * (high - low)))
        if not self.target:
            return {}

        def is_fixed(site: Site) -> bool:
            if site in tied:
                return self.fixes_head or any(map(scheme.wants_eight_bits, tied)) or not tied <= set(sites)
            if site.is_embedding:
                return self.fixes_embedding or usual[site].spec.bits > scheme.bits
            return self.target == Q4_K_M and is_mxfp4(site.matrix)  # which llama.cpp leaves as it is

        free = [site for site in sites if not is_fixed(site)]
        if not scheme.provider.is_gpu and not any(graph.graph.subgraphs()):
            mixer = Mixer(replace(scheme, half_scales=True), usual, costs)
        options = mixer.options(free, tables)
        least = sum(min(map(mixer.nbytes, group)) for group in options)
        budget = mixer.nbytes({site: usual[site].spec for site in free})
        overhead = _overhead(graph, usual, scheme) + companions
        fixed = {site: usual[site].spec for site in usual.keys() - free}
        if isinstance(self.target, int):
            budget = self.target - overhead - mixer.nbytes(fixed)
            if least > budget:
                smallest = format_size(self.target + least - budget + MIB // 10)
                raise OliveExtError(
                    f"'target_size' cannot be met: with these options the model takes at least {smallest}."
                )
        elif self.target == Q4_K_M and built:
            counted = [*free, *(site for site in fixed if site in tables)]
            whole = q4_k_m_bytes(counted, heads, built["decoder"]["num_hidden_layers"])
            budget = whole - overhead - mixer.nbytes({site: fixed[site] for site in tables.intersection(fixed)})
            if overhead > _TOY * whole:
                return {}
        return mixer.choose(options, budget) if options else {}
