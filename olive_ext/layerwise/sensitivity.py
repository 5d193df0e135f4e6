"""How much each weight's rounding harms the model, for each way of quantizing it.

A short text runs through the model. Each weight in turn is rounded, and its effect is followed to the next norm. There
the effects of an attention's or an MLP's weights are added up, and go on together to the logits. The divergence that
they cause is shared out among them by the size of each one's effect at the norm.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from olive_ext.graph.quantization.sites import Site, find_sites
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.quality import log_softmax
from olive_ext.layerwise.segment import Algebra, Segment, input_name
from olive_ext.quant import awq
from olive_ext.quant.blockwise import QuantSpec, dequantized, round_to_nearest
from olive_ext.quant.gptq import energy_floor

Stream = dict[str, np.ndarray]
_TOKENS = 256
_EMPHASIS = 2.0
"""Effects are enlarged on their way, to stand clear of the noise of 16-bit arithmetic."""


def _normed(segmented: SegmentedGraph, segment: int) -> str | None:
    """A norm's output that this segment makes and a later one reads."""
    later = segmented.read_from(segment + 1)
    for value in (value for node in segmented.segments[segment] for value in node.outputs if value in later):
        node: ir.Node | None = value.producer()
        takes_it = any(user.inputs[0] is value and user.op_type in ("MatMul", "Gemm") for user in value.consumers())
        for _ in range(4 if takes_it else 0):
            if node is None or "Normalization" in node.op_type or "norm" in (node.name or ""):
                return value.name if node is not None else None
            node = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    return None


def _rounded(matrix: np.ndarray, features: np.ndarray, specs: Sequence[QuantSpec]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix on the first spec, and each spec's error as a share of the first's."""
    energy = np.square(features.reshape(-1, matrix.shape[1]).astype(np.float32)).mean(0)
    energy += energy_floor(np.median(energy))
    rows = awq.sample_rows(matrix)
    factors = awq.best_input_scale(rows, specs[0], energy)[0].astype(np.float32)
    rows, energy = rows / factors, energy * np.square(factors)
    errors = np.array([awq.output_error(rows, spec, energy) for spec in specs]) + 1e-30
    codes = round_to_nearest(matrix, specs[0], gains=1 / factors, importance=energy / energy.mean())
    return dequantized(*codes, specs[0].bits)[:, : matrix.shape[1]] * factors, errors / errors[0]


def _effect(found: np.ndarray, true: np.ndarray) -> float:
    """The squared change, with each feature in units of its own spread, so that a few huge ones do not hide it."""
    found, true = (values.reshape(-1, values.shape[-1]).astype(np.float32) for values in (found, true))
    spread = np.median(np.abs(true - np.median(true, axis=0)), axis=0)
    return float(np.square((found - true) / (spread + 0.1 * np.median(spread) + 1e-20)).mean()) + 1e-30


def _together(exact: Stream, disturbed: Collection[Stream]) -> Stream:
    def total(name: str, true: np.ndarray) -> np.ndarray:
        changes = sum(values[name].astype(np.float32) - true for values in disturbed)
        return (true + _EMPHASIS * changes).astype(true.dtype)

    return {name: total(name, true) if true.dtype.kind == "f" else true for name, true in exact.items()}


def measure_sensitivity(
    segmented: SegmentedGraph,
    specs: Mapping[Site, Sequence[QuantSpec]],
    ids: np.ndarray,
    algebra: Algebra,
    advance: Callable[[int], None],
) -> dict[Site, list[float]]:
    """For each site, the KL divergence that each of its specs would cause."""
    matmuls = [site for site in find_sites(segmented.model) if site.node.op_type == "MatMul"]
    exact = segmented.first_step(ids[:_TOKENS])
    disturbed: dict[Site, Stream] = {}
    carried: dict[tuple[Site, ...], Stream] = {}
    shares: dict[Site, np.ndarray] = {}
    for index in range(len(segmented.segments)):
        segment = Segment(segmented, index, matmuls, algebra)
        weights = {site: algebra.tensor(algebra.weights(site), algebra.fast) for site in segment.sites}

        def step(values: Stream, segment: Segment = segment, weights: Mapping[Site, Any] = weights) -> Stream:
            return {name: value for name, value in values.items() if name in segment.later} | segment.run(
                values, weights
            )

        disturbed = {site: step(values) for site, values in disturbed.items()}
        for site in (site for site in segment.sites if site in specs):
            rounded, shares[site] = _rounded(algebra.weights(site), exact[input_name(site)], specs[site])
            disturbed[site] = step(exact, segment, weights | {site: algebra.tensor(rounded, algebra.fast)})
        exact = step(exact)
        if "logits" in exact:
            break
        carried = {sites: step(values) for sites, values in carried.items()}
        if disturbed and (name := _normed(segmented, index)):
            effects = {site: _effect(values[name], exact[name]) for site, values in disturbed.items()}
            shares |= {site: shares[site] * effect / sum(effects.values()) for site, effect in effects.items()}
            carried[tuple(disturbed)], disturbed = _together(exact, disturbed.values()), {}
        advance(1)

    true = log_softmax(exact["logits"])
    likely = np.exp(true)

    def divergence(values: Stream) -> float:
        return max(float((likely * (true - log_softmax(values["logits"]))).sum(-1).mean()), 0.0)

    sensitivity = {site: divergence(values) for site, values in disturbed.items()}
    for sites, values in carried.items():
        sensitivity |= dict.fromkeys(sites, divergence(step(values)) / _EMPHASIS**2)
    return {site: (shares[site] * sensitivity[site]).tolist() for site in specs}
