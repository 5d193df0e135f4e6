"""Gives the 4-bit matrices their input scales, and tells their rounding which columns matter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from olive_ext.graph.quantization.fold_scales import can_fold
from olive_ext.graph.quantization.scheme import QuantizedWeights, Scheme
from olive_ext.graph.quantization.sites import Site, sharing_input
from olive_ext.quant.balance import Balance, Observation, input_scale
from olive_ext.quant.blockwise import Rounded
from olive_ext.weights.arrays import to_float32
from olive_ext.weights.layout import joined
from olive_ext.weights.recipe import InMemory, Recipe


def _takes_scale(group: Sequence[Site], by_node: dict, heads: Collection[Site], scheme: Scheme) -> bool:
    site = group[0]
    if site.is_second:
        return site.is_linear
    saves_launches = scheme.provider.is_gpu and scheme.provider.streamlines
    return site.is_expert or site in heads or not saves_launches or can_fold(site, by_node)


def _factors(group: Sequence[Site], coarse: Sequence[Site], seen: Mapping[Site, Observation]) -> Recipe | None:
    """MatMuls that share their factors can be packed, and their norm can take the factors over."""
    dtype = group[0].dtype.numpy()
    if not all(site in seen for site in group):
        matrices = [site.matrix for site in coarse]
        alike = len({matrix.dtype for matrix in matrices}) == 1
        return None if group[0].is_expert else Balance(joined(matrices, 0) if alike else matrices[0], dtype)
    own = {site: to_float32(seen[site].columns) for site in coarse}
    columns = np.sum([(seen[s].cost + 1e-30) * (own[s] / own[s].mean(1, keepdims=True)) for s in coarse], 0)
    factors = input_scale(columns, to_float32(seen[group[0]].energy), dtype)
    return InMemory(factors if group[0].is_second else factors[0])


def scaled(
    chosen: QuantizedWeights, seen: Mapping[Site, Observation], heads: Collection[Site], scheme: Scheme
) -> QuantizedWeights:
    result, by_node = dict(chosen), {site.node: site for site in chosen if site.node.op_type == "MatMul"}
    sites = [s for s, q in chosen.items() if isinstance(q, Rounded) and (s.is_expert or s.node in by_node)]
    for group in sharing_input(sites):
        if not (coarse := [site for site in group if chosen[site].spec.bits == 4]):
            continue
        wanted = scheme.balance and scheme.decodes and _takes_scale(group, by_node, heads, scheme)
        factors = _factors(group, coarse, seen) if wanted else None
        energy = InMemory(seen[group[0]].energy) if all(site in seen for site in group) else None
        for site in group:
            result[site] = replace(chosen[site], input_scale=factors, energy=energy)  # type: ignore[call-arg]
    tied = {chosen[head]: result[head] for head in heads}
    return result | {site: tied[chosen[site]] for site in chosen if site.is_embedding and chosen[site] in tied}
