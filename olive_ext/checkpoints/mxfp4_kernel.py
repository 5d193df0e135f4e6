"""Apart from mxfp4.py, so that planning does not import numba."""

import numpy as np

from olive_ext.weights.floats import kernel


@kernel
def look_up(codes: np.ndarray, scales: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for block in range(scales.size):
        row = table[scales[block]]
        for i in range(16):
            place = np.uint64(16 * block + i)
            out[place] = row[codes[place]]
