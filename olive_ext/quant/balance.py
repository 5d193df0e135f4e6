"""Evens out a matrix's columns before it is rounded, without any data.

A column of small weights tends to meet large activations, and beside larger columns in one block it would be rounded
to almost nothing. So each column is divided by a power of its size, and its activation is multiplied to match.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.recipe import Derived, Recipe, as_slice

_BANDS, _BAND_ROWS = 4, 32
_BEYOND_CHANCE = 1.5
INPUT_SCALES = (1 / 8, 2.0)
"""The range of an activation's factor, which keeps float16 from overflowing and from running out of digits."""


def input_scale(sizes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Factors in proportion to `sizes`, around 1."""
    usual = float(np.median(sizes))
    return (np.clip(sizes / usual, *INPUT_SCALES) if 0 < usual < np.inf else np.ones_like(sizes)).astype(dtype)


@dataclass(frozen=True)
class Balance(Derived):
    """The factor for each input feature, from a sample of the matrix's rows."""

    source: Recipe
    strength: float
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
        height, energy = self.source.height, np.zeros(self.width)
        starts = sorted({height * band // _BANDS for band in range(_BANDS)})
        spans = [range(start, min(start + _BAND_ROWS, stop)) for start, stop in pairwise([*starts, height])]
        with np.errstate(all="ignore"):  # the quantizer names a weight that is not finite
            for span in spans:
                energy += np.square(arrays.to_float32(self.source.read_rows(span))).sum(0)
            energy = np.nan_to_num(energy)
            # Columns of one size also differ in a sample, by chance. Balancing them would only add error.
            spread = np.log(energy[energy > 0]).var() if energy.any() else 0.0
        is_real = spread > _BEYOND_CHANCE * 2 / sum(map(len, spans))
        return input_scale(energy ** (self.strength / 2 * is_real), self.to)

    def read(self, rows: range, columns: range) -> np.ndarray:
        return self._factors[None, as_slice(columns)]
