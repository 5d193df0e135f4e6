"""Quantizes the weights of one segment from the activations that reach them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from olive_ext.errors import OliveExtError
from olive_ext.layerwise.segment import Algebra, Values
from olive_ext.quant import awq, gptq
from olive_ext.quant.blockwise import Rounded, dequantized, pack, round_to_nearest

_OUTLIER = 8.0
"""No token counts for more than this many times the usual length. A model's first token can be thousands."""
_CORRECTION = 0.3
"""How much of the error inherited from earlier layers a layer tries to undo. All of it would overfit."""
_BATCH, _STRIP = 4, 2048


@dataclass
class Moments:
    """Of the features x that the quantized model gives a MatMul, where the exact model gives x + d."""

    energy: np.ndarray
    hessian: gptq.Hessian | None
    drift: Any
    """The sum of dᵀx."""


def gather_moments(
    name: str, exact: Sequence[Values], actual: Sequence[Values], algebra: Algebra, tokens: int, *, full: bool
) -> Moments:
    energy: Any = 0
    second = drift = None
    for start in range(0, len(actual), _BATCH):
        x, true = (
            torch.cat([algebra.tensor(values[name]).flatten(0, -2) for values in stream[start : start + _BATCH]])
            for stream in (actual, exact)
        )
        lengths = x.norm(dim=1, keepdim=True)
        if not lengths.isfinite().all():
            raise OliveExtError(f"'{name}' overflows on the calibration text. Build with float32 activations.")
        share = (_OUTLIER * lengths.median() / (lengths + 1e-30)).clamp(max=1)
        d, x = true.sub_(x).mul_(share).to(algebra.fast), x.mul_(share)
        energy, x = energy + x.square().sum(0), x.to(algebra.fast)
        del true
        if full:
            if second is None or drift is None:
                second, drift = (torch.zeros(x.shape[1], x.shape[1], device=algebra.device) for _ in range(2))
            for strip in (slice(first, first + _STRIP) for first in range(0, x.shape[1], _STRIP)):
                second[strip, : strip.stop] += x[:, strip].T @ x[:, : strip.stop]
                drift[strip] += d[:, strip].T @ x
    hessian = None
    if second is not None and drift is not None:
        drift = drift.to(algebra.fast)
        for first in range(_STRIP, len(second), _STRIP):
            second[:first, first : first + _STRIP] = second[first : first + _STRIP, :first].T
        hessian = gptq.Hessian.of(second, gptq.damping_for(len(second), tokens))
    energy = energy.cpu().numpy()
    return Moments(energy + gptq.energy_floor(np.median(energy)), hessian, drift)


@dataclass
class Fitted:
    tensors: tuple[np.ndarray, ...]
    """MatMulNBits' three, and then the factors for the activations."""
    weights: np.ndarray
    """What they amount to."""


def fit(
    weights: np.ndarray, quantized: Rounded, moments: Moments, methods: Collection[str], algebra: Algebra
) -> Fitted:
    spec, hessian, width = quantized.spec, moments.hessian, weights.shape[1]
    importance = moments.energy
    if hessian:
        target = algebra.tensor(weights)
        target = target + _CORRECTION * hessian.solve((target.to(algebra.fast) @ moments.drift).float())
        weights, importance = target.cpu().numpy(), hessian.importance()
    if "awq" in methods and quantized.input_scale:
        factors, _ = awq.best_input_scale(awq.sample_rows(weights), spec, importance)
    else:
        factors = quantized.input_scale.array() if quantized.input_scale else np.ones(width, spec.scale_dtype)
    wide = factors.astype(np.float32)
    importance = importance * np.square(wide)
    codes, scales, zeros = round_to_nearest(
        quantized.checked(weights, 1 / wide),
        spec,
        gains=1 / wide,
        importance=importance / importance.mean() if "clip" in methods else None,
        symmetric=quantized.symmetric,
        search=quantized.search,
    )
    if hessian:
        unpacked = gptq.round_in_turn(algebra.tensor(weights), hessian, spec, scales, zeros, wide)
        codes = pack(unpacked, spec.bits).reshape(codes.shape)
    result = dequantized(codes, scales, zeros, spec.bits)[:, :width]
    result *= wide
    return Fitted((codes, quantized.stored_scales(scales), pack(zeros, spec.bits), factors), result)
