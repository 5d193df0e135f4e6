"""Activation-aware scaling: columns that meet large activations are enlarged, and so rounded more finely."""

import numpy as np

from olive_ext.quant.balance import around_one
from olive_ext.quant.blockwise import QuantSpec, dequantized, round_to_nearest
from olive_ext.weights import arrays
from olive_ext.weights.recipe import Recipe, bands

_SAMPLE_BAND = 16
# The powers of a feature's energy, and of its column's, that are tried.
_POWERS = ((0, 0), (0.125, 0), (0.25, 0), (0.125, 0.125), (0.25, 0.25), (0.375, 0.25), (0, 0.25), (0.125, 0.375))


def sample_rows(matrix: Recipe) -> np.ndarray:
    spans = list(bands(range(matrix.height), _SAMPLE_BAND))
    return np.concatenate([arrays.to_float32(matrix.read_rows(span)) for span in spans[:: max(len(spans) // 8, 1)]])


def output_error(rows: np.ndarray, spec: QuantSpec, energy: np.ndarray) -> float:
    """The squared error of the MatMul, if the features had these energies and were independent."""
    rounded = dequantized(*round_to_nearest(rows, spec, importance=energy), spec.bits)
    return float(np.square(rounded[:, : rows.shape[1]] - rows).sum(0) @ energy)


def best_input_scale(rows: np.ndarray, spec: QuantSpec, energy: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The factors for the activations that round a sample of the rows best."""
    columns = np.square(rows).mean(0) + 1e-30
    tried = []
    for of_energy, of_column in _POWERS:
        factors = around_one(columns**of_column / energy**of_energy, dtype)
        wide = factors.astype(np.float32)
        tried.append((factors, output_error(rows / wide, spec, energy * np.square(wide))))
    return min(tried, key=lambda attempt: attempt[1])[0]
