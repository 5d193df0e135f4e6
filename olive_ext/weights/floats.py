"""Vectorized loops for 16-bit floats and transposition, where NumPy is several times slower.

The conversions use integer arithmetic only, so they need no particular instruction set and round alike everywhere.
"""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from olive_ext.weights.native import Kernel

kernel = Kernel
inlined = njit(inline="always")
u32, f32 = np.uint32, np.float32


def _bitcast(source: Any, target: Any) -> Any:
    def cast(_typing: Any, _value: Any) -> Any:
        return target(source), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(target)
        )

    return intrinsic(cast)


from_bits = _bitcast(types.uint32, types.float32)
_as_bits = _bitcast(types.float32, types.uint32)


@inlined
def from_bfloat16(bits: Any) -> Any:
    return from_bits(u32(u32(bits) << u32(16)))


@inlined
def from_float16(bits: Any) -> Any:
    size = u32((u32(bits) & u32(0x7FFF)) << u32(13))
    normal = u32(size + u32(112 << 23))
    subnormal = _as_bits(from_bits(u32(size + u32(113 << 23))) - f32(2.0**-14))
    wide = subnormal if size < u32(1 << 23) else normal
    wide = u32(size | u32(0x7F800000)) if size >= u32(31 << 23) else wide
    return from_bits(u32(wide | ((u32(bits) & u32(0x8000)) << u32(16))))


@inlined
def to_float16(value: Any) -> Any:
    """Rounds a finite value within float16's range to the nearest, ties to even."""
    bits = _as_bits(value)
    size = u32(bits & u32(0x7FFFFFFF))
    normal = u32(u32(size - u32(112 << 23) + u32(0xFFF) + ((size >> u32(13)) & u32(1))) >> u32(13))
    subnormal = u32(_as_bits(from_bits(size) + f32(0.5)) - u32(126 << 23))
    narrow = subnormal if size < u32(113 << 23) else normal
    return np.uint16(narrow | ((bits >> u32(16)) & u32(0x8000)))


@kernel
def widen(bits: np.ndarray, is_bfloat16: bool, out: np.ndarray) -> None:
    if is_bfloat16:
        for i in range(bits.size):
            out[i] = from_bfloat16(bits[i])
    else:
        for i in range(bits.size):
            out[i] = from_float16(bits[i])


@kernel
def narrow(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(values.size):
        out[i] = to_float16(values[i])


@kernel
def transpose_into(source: np.ndarray, out: np.ndarray, first_column: int) -> None:
    """out[:, first_column:][:, :len(source)] = source.T, through a small tile that stays in the cache."""
    rows, columns = source.shape
    side = 64
    tile = np.empty((side, side), source.dtype)
    for left in range(0, columns, side):
        width = min(side, columns - left)
        for top in range(0, rows, side):
            height = min(side, rows - top)
            for i in range(height):
                line = source[top + i, left : left + width]
                for j in range(width):
                    tile[j, i] = line[j]
            for j in range(width):
                target = out[left + j, first_column + top : first_column + top + height]
                for i in range(height):
                    target[i] = tile[j, i]


@kernel
def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """out += left @ right. Unlike BLAS, it adds in one order whatever the shapes, so chunking changes no bit."""
    rank, width = right.shape
    total = np.empty(512, np.float32)
    for start in range(0, width, total.size):
        count = min(total.size, width - start)
        for row in range(out.shape[0]):
            total[:] = 0
            for k in range(0, rank - 3, 4):
                a, b, c, d = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3]
                w, x, y, z = right[k, start:], right[k + 1, start:], right[k + 2, start:], right[k + 3, start:]
                for i in range(count):
                    total[i] += (a * w[i] + b * x[i]) + (c * y[i] + d * z[i])
            for k in range(rank // 4 * 4, rank):
                a, w = left[row, k], right[k, start:]
                for i in range(count):
                    total[i] += a * w[i]
            target = out[row, start:]
            for i in range(count):
                target[i] += total[i]
