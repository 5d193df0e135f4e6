"""Finds the batch sizes at which a sequence's logits do not depend on its neighbours, to the last bit.

A runtime picks its kernels by the batch's size and by the processor. Their results differ in the last digits, which
int8 activations enlarge, and sooner or later another token wins. So it is tried out when the model is loaded.
"""

import numpy as np

from olive_ext.runtime.backend import Backend

_PROMPT = np.arange(3, 10)[None]
_SMALL_SIZES = (1, 2, 3, 4, 5)
_SHORT, _LONG = 16, 150


def _logits(backend: Backend, size: int, row: int, others: int) -> bytes:
    backend.run(row, _PROMPT, np.array([_PROMPT.size]), None)
    lengths = np.full(size, others)
    lengths[row] = _PROMPT.size + 1
    return backend.run(0, np.full((size, 1), _PROMPT.size), lengths, None)[row].tobytes()


def least_batch(backend: Backend, slots: int) -> int | None:
    """The size from which on all batches agree; None if not even batches of one size do."""
    backend.resize(slots, _SHORT, ())
    full = _logits(backend, slots, 0, 1)
    steady = _logits(backend, slots, slots - 1, _SHORT) == full
    differing = [size for size in _SMALL_SIZES if size < slots and _logits(backend, size, size - 1, 1) != full]
    least = slots if set(differing) - {1} else len(differing) + 1
    pair = min(max(least, 2), slots)
    backend.resize(pair, _LONG, ())
    steady = steady and _logits(backend, pair, 0, _LONG) == full
    backend.resize(1, 1, ())
    return least if steady else None
