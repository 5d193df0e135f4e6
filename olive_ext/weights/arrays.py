"""Fast conversions of whole arrays. numba is imported on first use, so that planning never pays for it."""

import ml_dtypes
import numpy as np

FLOAT16, BFLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
FLOAT16_MAX = 65504.0


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def magnitude(array: np.ndarray) -> float:
    """The largest absolute value of a float array; NaN if it holds one.

    Floats of one sign are ordered as their bit patterns are, and NumPy reduces integers far faster.
    """
    if not array.size:
        return 0.0
    sign = 1 << (8 * array.itemsize - 1)
    largest = max(int(array.view(f"i{array.itemsize}").max()), int(bits_of(array).max()) - sign, 0)
    return float(np.array(largest, f"u{array.itemsize}").view(array.dtype))


def to_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype not in (FLOAT16, BFLOAT16):
        return array.astype(np.float32, copy=False)
    from olive_ext.weights.floats import widen

    out = np.empty(array.shape, np.float32)
    widen(bits_of(array).ravel(), array.dtype == BFLOAT16, out.reshape(-1))
    return out


def to_float16(array: np.ndarray) -> np.ndarray:
    """`array`, whose values must be finite and within float16's range."""
    if array.dtype == FLOAT16:
        return array
    from olive_ext.weights.floats import narrow

    out = np.empty(array.shape, np.float16)
    narrow(to_float32(array).ravel(), bits_of(out).reshape(-1))
    return out


def transpose_into(source: np.ndarray, out: np.ndarray, first_column: int) -> None:
    from olive_ext.weights import floats

    floats.transpose_into(bits_of(np.ascontiguousarray(source)), bits_of(out), first_column)
