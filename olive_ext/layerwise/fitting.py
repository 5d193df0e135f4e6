"""Quantizes weights from the activations that reach them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from olive_ext.errors import OliveExtError
from olive_ext.layerwise.algebra import Algebra
from olive_ext.quant import awq, gptq
from olive_ext.quant.blockwise import THOROUGH, Rounded, dequantized, pack, round_to_nearest
from olive_ext.weights import arrays
from olive_ext.weights.recipe import bands

_OUTLIER = 8.0
"""No token counts for more than this many times the usual length. A model's first token can be thousands."""
_CORRECTION = 0.3
"""How much of the error inherited from earlier layers a layer tries to undo. All of it would overfit."""
_OF_STREAM = 0.25
"""The same for the error in the residual stream, for a MatMul that adds to it."""
_STRIP = 2048
BAND = 1 << 24
"""The weights that are fitted at once."""


@dataclass
class Moments:
    """Of the features x that the quantized model gives a MatMul, where the exact model gives x + d."""

    energy: np.ndarray
    hessian: gptq.Hessian | None
    drift: Any
    """The sum of dᵀx, if the exact features are known."""
    owed: Any
    """The sum of rᵀx, where the residual stream lacks r."""

    @property
    def importance(self) -> np.ndarray:
        return self.hessian.importance() if self.hessian else self.energy


class Batch(NamedTuple):
    """Rows of x, of x + d and of r."""

    actual: np.ndarray
    exact: np.ndarray | None = None
    lacking: np.ndarray | None = None


def _within_reason(rows: Any) -> Any:
    """The factor for each row."""
    lengths = rows.norm(dim=1, keepdim=True)
    return (_OUTLIER * lengths.median() / (lengths + 1e-30)).clamp(max=1)


def gather_moments(name: str, batches: Iterable[Batch], algebra: Algebra, tokens: int, *, full: bool) -> Moments:
    """`tokens` is how many of the rows are not repeats."""
    energy: Any = 0
    second = drift = owed = None
    for actual, exact, lacking in batches:
        x = algebra.tensor(actual)
        share, width = _within_reason(x), x.shape[1]
        if not (share > 0).all():
            raise OliveExtError(f"'{name}' overflows on the calibration text. Build with float32 activations.")
        d = (algebra.tensor(exact) - x).mul_(share).to(algebra.fast) if full and exact is not None else None
        x = x * share
        energy, x = energy + x.square().sum(0), x.to(algebra.fast)
        if full and lacking is not None:
            r = algebra.tensor(lacking) * share
            owed = ((r * _within_reason(r)).to(algebra.fast).T @ x).float().add_(0 if owed is None else owed)
        if full and second is None:
            second = torch.zeros(width, width, device=algebra.device)
            drift = None if d is None else torch.zeros_like(second)
        for strip in (slice(first, first + _STRIP) for first in range(0, width, _STRIP)):
            if second is not None:
                second[strip, : strip.stop] += x[:, strip].T @ x[:, : strip.stop]
            if drift is not None and d is not None:
                drift[strip] += d[:, strip].T @ x
    hessian, floor = None, gptq.energy_floor(energy.median(), tokens)
    if second is not None:
        drift = None if drift is None else drift.to(algebra.fast)
        for first in range(_STRIP, len(second), _STRIP):
            second[:first, first : first + _STRIP] = second[first : first + _STRIP, :first].T
        hessian = gptq.Hessian.of(second, gptq.damping_for(len(second), tokens), floor)
    return Moments((energy + floor).cpu().numpy(), hessian, drift, owed)


def shared_factors(group: Sequence[Rounded], moments: Moments, dtype: np.dtype) -> np.ndarray:
    """AWQ's search, over a sample of every 4-bit matrix that reads the input."""
    coarse = [quantized for quantized in group if quantized.spec.bits == 4]
    rows = np.concatenate([awq.sample_rows(quantized.source) for quantized in coarse])
    return awq.best_input_scale(rows, coarse[0].spec, moments.importance, dtype)


@dataclass
class Fitted:
    rows: range
    tensors: tuple[np.ndarray, ...]
    """MatMulNBits' three."""
    weights: np.ndarray
    """What they amount to."""


def fit(
    quantized: Rounded, rows: range, factors: np.ndarray, moments: Moments, methods: Collection[str], algebra: Algebra
) -> Iterator[Fitted]:
    spec, hessian, width = quantized.spec, moments.hessian, quantized.source.width
    wide = factors.astype(np.float32)
    importance = moments.importance * np.square(wide) if "clip" in methods else quantized.importance(rows.start, wide)
    for band in bands(rows, max(BAND // width, 1)):
        weights = arrays.to_float32(quantized.checked(quantized.source.read_rows(band), 1 / wide))
        if hessian and moments.drift is not None:
            target = algebra.tensor(weights)
            pull = _CORRECTION * (target.to(algebra.fast) @ moments.drift).float()
            pull += 0 if moments.owed is None else _OF_STREAM * moments.owed[band.start : band.stop]
            weights = (target + hessian.solve(pull)).cpu().numpy()
        codes, scales, zeros = round_to_nearest(
            weights,
            spec,
            gains=1 / wide,
            importance=importance,
            symmetric=quantized.symmetric,
            search=quantized.search and THOROUGH,
        )
        if hessian and spec.bits == 4:
            target = algebra.tensor(weights)
            unpacked = gptq.round_in_turn(target, hessian, spec, scales, zeros, wide)
            scales = gptq.fitted_scales(target, hessian, spec, unpacked, scales, zeros, wide, algebra.fast)
            codes = pack(unpacked, spec.bits).reshape(codes.shape)
        result = dequantized(codes, scales, zeros, spec.bits)[:, :width]
        result *= wide
        yield Fitted(band, (codes, quantized.stored_scales(scales), pack(zeros, spec.bits)), result)
