"""Finds the batch sizes at which a sequence's logits do not depend on its neighbours, to the last bit.

A runtime picks its kernels by the processor and the batch's size: one row alone, or the last of an odd number, may
get another. Their results differ in the last digits, which int8 activations enlarge, and sooner or later another
token wins. So batches are always even, and whether that is enough is tried out when the model is loaded. A trial alone
would not do: rounding to int8 often hides a difference for a few steps.
"""

from dataclasses import dataclass

import numpy as np

from olive_ext.runtime.backend import Backend

_TOKENS = (3, 40, 17, 25)
_SHORT, _LONG = 5, 150


@dataclass(frozen=True)
class Padding:
    multiple: int = 1
    least: int = 1

    def __call__(self, size: int) -> int:
        return -(-max(size, self.least) // self.multiple) * self.multiple


def _results(backend: Backend, size: int, others: int = 0) -> set[bytes]:
    """The distinct logits of rows that all hold the same tokens; with `others`, of the first beside longer ones."""
    steps = []
    for length, token in enumerate(_TOKENS, 1):
        lengths = np.array([length, *[length + others] * (size - 1)])
        steps.append(backend.run(0, np.full((size, 1), token), lengths, None).copy())
    return {row.tobytes() for row in np.concatenate(steps, axis=1)[: 1 if others else size]}


def invariant_padding(backend: Backend, slots: int, least: int) -> Padding | None:
    """None if not even batches of one size agree."""
    backend.resize(Padding(4, least)(slots) + slots, _SHORT, ())
    found = None
    for padding in (Padding(multiple, least) for multiple in (2, 4, slots)):
        sizes = sorted({padding(min(count * padding.multiple, slots)) for count in (1, 2, 3, 5, slots)})
        expected = _results(backend, sizes[0])
        if len(expected) == 1 and all(_results(backend, size) == expected for size in sizes[1:]):
            backend.resize(padding(2), _LONG, ())
            found = padding if _results(backend, padding(2), _LONG - _SHORT) == expected else None
            break
    backend.resize(1, 1, ())
    return found
