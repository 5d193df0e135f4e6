"""GPTQ: columns are rounded in turn, most active first, and later columns make up for each one's error.

Every block's scale and zero point are fixed beforehand, so the result needs no `g_idx`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from olive_ext.quant.blockwise import QuantSpec
from olive_ext.weights.floats import f32, kernel

_PANEL = 128
_LANES = 256


def energy_floor(median: Any, tokens: int) -> Any:
    """What is added to each feature's energy, so that one that the text never woke still counts."""
    return median * (1e-3 + 16 / tokens) + 1e-20


def damping_for(width: int, tokens: int) -> float:
    """The fewer tokens there are for each feature, the less their correlations are believed."""
    return min(0.25 + 0.5 * width / tokens, 2.0)


@dataclass
class Hessian:
    """The inputs' second moments H, damped and in the order of rounding, as H = factor @ factor.T."""

    order: Any
    factor: Any
    """Upper triangular."""

    @classmethod
    def of(cls, moments: Any, damping: float, floor: Any) -> Hessian:
        """`damping` is added to each feature's energy, in proportion to it, and so is `floor`."""
        energy = moments.diagonal().clone()
        backwards = energy.argsort(stable=True)
        moments = moments.index_select(0, backwards).index_select(1, backwards)
        while True:
            moments.diagonal().copy_(energy[backwards] * (1 + damping) + floor)
            lower, failed = torch.linalg.cholesky_ex(moments)
            if not failed:
                del moments
                return cls(backwards.flip(0), lower.flip(0, 1))
            damping *= 4  # rounding has left the moments slightly indefinite

    def solve(self, rows: Any) -> Any:
        """rows @ inverse(H)"""
        half = torch.linalg.solve_triangular(self.factor.T, rows[:, self.order], upper=False, left=False)
        return torch.linalg.solve_triangular(self.factor, half, upper=True, left=False)[:, self.order.argsort()]

    def importance(self) -> np.ndarray:
        """What a column's rounding error costs once the later columns have made up for it."""
        return self.factor.diagonal().square()[self.order.argsort()].cpu().numpy()


@kernel
def _round_panel(
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    top: float,
    codes: np.ndarray,
) -> None:
    """Every array but `feedback` has a row for each column of the matrix. `carried` is replaced by the errors."""
    limit = f32(top)
    for start in range(0, weights.shape[1], _LANES):
        count = min(_LANES, weights.shape[1] - start)
        for k in range(weights.shape[0]):
            own, weight, scale, zero = carried[k, start:], weights[k, start:], scales[k, start:], zeros[k, start:]
            for j in range(k):
                earlier, share = carried[j, start:], feedback[j, k]
                for i in range(count):
                    own[i] += share * earlier[i]
            code = codes[k, start:]
            for i in range(count):
                steps = np.rint((weight[i] + own[i]) / scale[i]) if scale[i] != 0 else f32(0)
                level = min(max(steps + zero[i], f32(0)), limit)
                code[i] = np.uint8(level)
                own[i] = weight[i] - (level - zero[i]) * scale[i]


def round_in_turn(
    weights: Any, hessian: Hessian, spec: QuantSpec, scales: np.ndarray, zeros: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    """The codes of `weights`, one to a byte, padded with zero points. A column's step is its factor times its scale."""
    order, factor = hessian.order, hessian.factor
    columns = weights.T.index_select(0, order).contiguous()
    errors, places = torch.empty_like(columns), order.cpu().numpy()
    by_block = np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T, np.float32)
    codes = np.repeat(zeros.T, spec.block, axis=0)
    for start in range(0, len(places), _PANEL):
        panel = slice(start, start + _PANEL)
        feedback = factor[: panel.stop, panel] / factor.diagonal()[panel]
        carried = (feedback[:start].T @ errors[:start]).cpu().numpy()
        rounded = np.empty(carried.shape, np.uint8)
        within = np.ascontiguousarray(feedback[start:].cpu().numpy())
        scale, zero = (part[places[panel] // spec.block] for part in by_block)
        scale *= factors[places[panel], None]
        _round_panel(columns[panel].cpu().numpy(), carried, within, scale, zero, 2.0**spec.bits - 1, rounded)
        errors[panel], codes[places[panel]] = torch.from_numpy(carried), rounded
    return np.ascontiguousarray(codes.T)


def fitted_scales(
    weights: Any,
    hessian: Hessian,
    spec: QuantSpec,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    factors: np.ndarray,
    dtype: Any,
) -> np.ndarray:
    """With the codes fixed, one step of least squares towards the outputs that `weights` give.

    Each scale moves as if it were alone, and each row then goes as far along that direction as helps. Only errors
    and changes are multiplied in `dtype`, so it may be coarse.
    """
    width, blocks = weights.shape[1], (len(codes), spec.blocks, spec.block)
    whole = np.subtract(codes.reshape(blocks), zeros[..., None], dtype=np.float32)
    whole *= spec.padded(factors[None]).reshape(blocks[1:])
    steps, old = (torch.from_numpy(array).to(weights.device) for array in (whole, scales))
    factor = hessian.factor.to(dtype)[hessian.order.argsort()]

    def spread(by_block: Any) -> Any:
        return (steps * by_block[..., None]).flatten(1)[:, :width]

    def gathered(rows: Any) -> Any:
        return (torch.nn.functional.pad(rows, (0, spec.blocks * spec.block - width)).view(blocks) * steps).sum(2)

    slope = gathered((weights - spread(old)).to(dtype) @ factor @ factor.T)
    energy = hessian.factor.norm(dim=1).square()[hessian.order.argsort()]
    change = slope / (gathered(spread(torch.ones_like(old)) * energy) + 1e-30)
    curvature = (spread(change).to(dtype) @ factor).float().square().sum(1)
    return (old + ((slope * change).sum(1) / (curvature + 1e-30))[:, None] * change).cpu().numpy()
