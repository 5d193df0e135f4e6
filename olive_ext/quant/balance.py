"""Scales a matrix's columns before it is rounded, and its activations to match.

A column that meets large activations is enlarged, and so rounded more finely. So is one of small weights, which
beside larger columns in one block would be rounded to almost nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.recipe import Derived, Recipe, as_slice

_BANDS, _BAND_ROWS = 4, 32
_BEYOND_CHANCE = 1.5
_OF_COLUMNS, _OF_FEATURES = 0.27, 0.17
"""The powers of the two energies in a factor. A quarter of each would be best if both were known exactly."""
_OUTLIER = 16.0
"""No token counts for more than this many times the usual length. A model's first token can be thousands."""
INPUT_SCALES = (1 / 8, 2.0)
"""The range of an activation's factor, which keeps float16 from overflowing and from running out of digits."""


@dataclass(frozen=True)
class Observation:
    """What running the model shows of a matrix. The arrays have one row, or one for each expert."""

    columns: np.ndarray
    energy: np.ndarray
    """Of the input's features."""
    cost: float
    """The KL divergence, up to a factor for the whole model, of 4 bits in blocks of 32."""


def _middle(values: np.ndarray) -> np.ndarray:
    """The median along the last axis, which it keeps. NumPy's own takes several times as long."""
    half = values.shape[-1] // 2
    return np.partition(values, half)[..., half : half + 1]


def column_energy(weights: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", weights, weights) / len(weights) + np.float32(1e-30)


def feature_energy(x: np.ndarray) -> np.ndarray:
    """The fewer tokens there are, the more is granted to a feature that they happened not to wake."""
    squares = np.einsum("ij,ij->i", x, x) + np.float32(1e-30)
    energy = np.einsum("ij,ij,i->j", x, x, np.minimum(_OUTLIER**2 * _middle(squares) / squares, 1)) / len(x)
    return energy + (0.3 + 8 / len(x)) * _middle(energy) + 1e-6 * energy.mean() + np.float32(1e-30)


def sampled_columns(matrix: Recipe) -> np.ndarray:
    """The energies of the columns, from a sample of the rows. They are all alike if they differ only by chance."""
    starts = sorted({matrix.height * band // _BANDS for band in range(_BANDS)})
    spans = [range(start, min(start + _BAND_ROWS, stop)) for start, stop in pairwise([*starts, matrix.height])]
    with np.errstate(all="ignore"):  # the quantizer names a weight that is not finite
        energy = np.mean([column_energy(arrays.to_float32(matrix.read_rows(span))) for span in spans], 0)
        is_real = np.log(energy).var() > _BEYOND_CHANCE * 2 / sum(map(len, spans))
        return energy if is_real else np.full_like(energy, energy.mean())


def around_one(sizes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Factors in proportion to `sizes`."""
    with np.errstate(all="ignore"):
        return np.clip(np.nan_to_num(sizes / _middle(sizes), nan=1), *INPUT_SCALES).astype(dtype)


def input_scale(columns: np.ndarray, energy: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The factor for each input feature."""
    return around_one(columns**_OF_COLUMNS / energy**_OF_FEATURES, dtype)


@dataclass(frozen=True)
class Balance(Derived):
    """The factors from the weights alone: a column of small weights tends to meet large activations."""

    source: Recipe
    to: np.dtype

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.to

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.source.width,)

    @property
    def strided(self) -> bool:
        return False

    def working_bytes(self, rows: int, columns: int) -> int:
        return 4 * _BAND_ROWS * columns + self.source.working_bytes(_BAND_ROWS, columns)

    @cached_property
    def _factors(self) -> np.ndarray:
        return around_one(sampled_columns(self.source) ** (_OF_COLUMNS + _OF_FEATURES / 2), self.to)

    def read(self, rows: range, columns: range) -> np.ndarray:
        return self._factors[None, as_slice(columns)]
