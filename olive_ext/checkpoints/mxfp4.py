"""MXFP4, in which gpt-oss keeps its experts: 4-bit floats, with a power of two for each block of 32."""

import functools
from dataclasses import dataclass

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.weights.arrays import BFLOAT16, bits_of
from olive_ext.weights.layout import reshaped
from olive_ext.weights.recipe import Derived, Recipe, as_slice

BLOCK = 32
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def _pairs() -> np.ndarray:
    """For each scale and byte, the two numbers that it stands for. The last scale means NaN."""
    scales = np.append(2.0 ** np.arange(-127, 128), np.nan)
    with np.errstate(over="ignore"):
        numbers = np.outer(scales, [*_SIZES, *(-size for size in _SIZES)]).astype(np.float32).astype(BFLOAT16)
    codes = np.arange(256)
    return np.ascontiguousarray(bits_of(numbers)[:, np.stack([codes & 15, codes >> 4], 1)]).view(np.uint32)[..., 0]


@dataclass(frozen=True)
class Mxfp4(Derived):
    """The numbers as bfloat16, which holds them exactly. `source` has two to a byte, the lower half first."""

    source: Recipe
    scales: Recipe

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return BFLOAT16

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return *self.source.shape[:-1], 2 * self.source.width

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.source, self.scales

    def read(self, rows: range, columns: range) -> np.ndarray:
        from olive_ext.checkpoints.mxfp4_kernel import look_up

        blocks, half = range(columns.start // BLOCK, -(-columns.stop // BLOCK)), BLOCK // 2
        codes = self.source.read(rows, range(blocks.start * half, blocks.stop * half))
        out = np.empty(codes.shape, np.uint32)
        look_up(codes.ravel(), self.scales.read(rows, blocks).ravel(), _pairs(), out.reshape(-1))
        return out.view(BFLOAT16)[:, as_slice(columns, blocks.start * BLOCK)]


def mxfp4(blocks: Recipe, scales: Recipe) -> Recipe:
    if blocks.shape != (*scales.shape, BLOCK // 2) or {blocks.dtype.name, scales.dtype.name} != {"uint8"}:
        raise OliveExtError(f"Tensor {blocks.label} and its scales are not MXFP4 blocks. Download the model again.")
    return Mxfp4(reshaped(blocks, (*scales.shape[:-1], scales.width * BLOCK // 2)), scales)
