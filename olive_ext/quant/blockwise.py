"""A matrix as the three tensors of MatMulNBits: packed codes, scales and packed zero points."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.joint import Joint, Output
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import not_finite, too_large_for_float16

_UINT8 = np.dtype(np.uint8)
_STRETCHES = (-0.8, -0.4, 0.0, 0.3, 0.6, 0.9, 1.2, 1.6, 2.0)


@dataclass(frozen=True)
class Grid:
    """How the rows of a matrix are cut into blocks and coded."""

    bits: int
    block: int
    blocks: int
    """In each row. They may reach past the matrix's width, where the weights are zero."""
    scale_dtype: np.dtype


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of codes as bytes, the first of two 4-bit codes in the low half, each row ending on a whole byte."""
    if bits == 8:
        return codes
    even = np.pad(codes, ((0, 0), (0, 1))) if codes.shape[1] % 2 else codes
    pairs = np.ascontiguousarray(even).view(np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


@dataclass(frozen=True)
class Blockwise(Joint):
    """`source` has one row for each output feature."""

    source: Recipe
    grid: Grid

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        rows, grid = self.source.height, self.grid
        return (
            Output(self, 0, _UINT8, (rows, grid.blocks, grid.block * grid.bits // 8)),
            Output(self, 1, grid.scale_dtype, (rows, grid.blocks)),
            Output(self, 2, _UINT8, (rows, math.ceil(grid.blocks * grid.bits / 8))),
        )

    def padded(self, matrix: np.ndarray) -> np.ndarray:
        missing = self.grid.blocks * self.grid.block - matrix.shape[1]
        return np.ascontiguousarray(np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix)

    def stored_scales(self, scales: np.ndarray) -> np.ndarray:
        return arrays.to_float16(scales) if self.grid.scale_dtype == arrays.FLOAT16 else scales


@dataclass(frozen=True)
class Rounded(Blockwise):
    symmetric: bool = False
    search: bool = True

    def working_bytes(self, rows: int) -> int:
        width = self.grid.blocks * self.grid.block
        return super().working_bytes(rows) + (rows * width * self.source.dtype.itemsize) * (width > self.source.width)

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        from olive_ext.quant import rtn

        grid = self.grid
        values = self.source.read_rows(rows)
        half = grid.scale_dtype == arrays.FLOAT16
        peak = arrays.magnitude(values)
        if not math.isfinite(peak):
            raise not_finite(self.source)
        if half and peak > arrays.FLOAT16_MAX:
            raise too_large_for_float16(self.source, peak)
        kind = {arrays.FLOAT16: rtn.FROM_FLOAT16, arrays.BFLOAT16: rtn.FROM_BFLOAT16}.get(values.dtype)
        if kind is None:
            kind, values = rtn.FROM_FLOAT32, arrays.to_float32(values)
        codes = np.empty((len(rows), *self.outputs[0].shape[1:]), np.uint8)
        scales = np.empty((len(rows), grid.blocks), np.float32)
        zeros = np.empty(scales.shape, np.uint8)
        # Symmetric codes reach one step less on one side, so without a search they leave that step free.
        plain = (-2.0 if self.symmetric else 0.0,)
        stretches = _STRETCHES if self.search and grid.bits == 4 else plain
        rtn.quantize_blocks(
            np.require(self.padded(values), requirements="W").reshape(-1).view(np.uint8),
            kind,
            grid.block,
            grid.bits,
            self.symmetric,
            half,
            np.array(stretches, np.float32),
            codes.reshape(-1).view(np.uint32),
            scales.reshape(-1),
            zeros.reshape(-1),
        )
        return codes, self.stored_scales(scales), pack(zeros, grid.bits)
