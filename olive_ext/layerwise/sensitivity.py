"""How much each weight's rounding harms the model, for each way of coding it.

One window runs through the model. Each weight in turn is rounded, and its effect is followed to the next norm, where
it has reached the residual stream and is seen as the next layer sees it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from olive_ext.graph.sites import Site
from olive_ext.layerwise.cut import Ranked
from olive_ext.layerwise.products import Algebra, Rank, input_name
from olive_ext.quant import awq
from olive_ext.quant.blockwise import Grid, dequantized, round_to_grid


def _normed(ranked: Ranked, rank: int) -> str | None:
    """A norm's output that this rank makes and a later one reads."""
    later = ranked.read_from(rank + 1)
    for value in (value for node in ranked.ranks[rank] for value in node.outputs if value in later):
        node: ir.Node | None = value.producer()
        takes_it = any(user.inputs[0] is value and user.op_type in ("MatMul", "Gemm") for user in value.consumers())
        for _ in range(4 if takes_it else 0):
            if node is None or "Normalization" in node.op_type or "norm" in (node.name or ""):
                return value.name if node is not None else None
            node = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    return None


def measure_harm(
    ranked: Ranked,
    grids: Mapping[Site, Sequence[Grid]],
    ids: np.ndarray,
    algebra: Algebra,
    advance: Callable[[int], None],
) -> dict[Site, list[float]]:
    """For each site, the harm of each of its grids. The first is measured, and the others follow from their errors."""
    exact = ranked.first_step(ids)
    disturbed: dict[Site, dict[str, np.ndarray]] = {}
    harm: dict[Site, list[float]] = {}
    for index in range(len(ranked.ranks)):
        if len(harm) == len(grids) and not disturbed:
            break
        rank = Rank(ranked, index, grids, algebra)
        originals = {site: algebra.weights(site) for site in rank.sites}
        weights = {site: algebra.tensor(matrix, algebra.fast) for site, matrix in originals.items()}
        for values in disturbed.values():
            values |= rank.run(values, weights)
        for site, matrix in originals.items():
            features = exact[input_name(site)].reshape(-1, matrix.shape[1]).astype(np.float32)
            energy = np.square(features).mean(0)
            energy += np.median(energy) * 1e-3 + 1e-20
            rows, first = awq.sample_rows(matrix), grids[site][0]
            factors = awq.best_input_scale(rows, first, energy)[0].astype(np.float32)
            rows, energy = rows / factors, energy * np.square(factors)
            errors = np.array([awq.output_error(rows, grid, energy) for grid in grids[site]]) + 1e-30
            harm[site] = (errors / errors[0]).tolist()
            codes = round_to_grid(matrix, first, gains=1 / factors, importance=energy / energy.mean())
            rounded = algebra.tensor(dequantized(*codes, first.bits)[:, : matrix.shape[1]] * factors, algebra.fast)
            disturbed[site] = exact | rank.run(exact, weights | {site: rounded})
            advance(1)
        exact = {name: value for name, value in (exact | rank.run(exact, weights)).items() if name in rank.later}
        if name := "logits" if "logits" in exact else _normed(ranked, index):
            true = exact[name].astype(np.float32)
            for site, values in disturbed.items():
                shift = np.square(values[name].astype(np.float32) - true).sum(-1) / (np.square(true).sum(-1) + 1e-30)
                harm[site] = [share * float(shift.mean()) for share in harm[site]]
            disturbed = {}
    return harm
