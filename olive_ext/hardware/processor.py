"""How fast this machine multiplies matrices, found without torch."""

import time
import timeit

import numpy as np

_SIDE = 512


def operations_per_second(threads: int) -> float:
    """In float32. Timing the processor's work, and not the clock, leaves out the threads of NumPy's library."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    seconds, repeats = 0.0, 2
    while seconds < 0.05:  # Windows counts a process's time in steps of 16 ms
        repeats *= 2
        seconds = timeit.timeit(lambda: matrix @ matrix, timer=time.process_time, number=repeats)
    return threads * repeats * 2 * _SIDE**3 / seconds


def has_bfloat16() -> bool:
    return bool(np._core._multiarray_umath.__cpu_features__.get("AVX512BF16"))  # type: ignore[attr-defined]
