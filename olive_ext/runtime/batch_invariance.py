"""Finds the batch sizes at which a sequence's logits do not depend on its neighbours, to the last bit.

A runtime picks its kernels by the processor and the batch's size: one row alone, or the last of an odd number, may
get another. Their results differ in the last digits, which int8 activations enlarge, and sooner or later another
token wins. So batches are always even, and whether that is enough is tried out when the model is loaded. A trial alone
would not do: rounding to int8 often hides a difference for a few steps.

With quantized weights on a GPU, padding would take a lone request off the fast kernel. There the sizes that agree with
the smallest are found instead, and a larger batch runs in parts. A model with experts runs one row at a time.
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


def _ignores_neighbours(backend: Backend, size: int, expected: set[bytes]) -> bool:
    backend.resize(size, _LONG, ())
    return _results(backend, size, _LONG - _SHORT) == expected


def _agreeing_sizes(backend: Backend, least: int, most: int) -> range:
    """From `least` on. Empty if not even that size agrees with itself."""
    backend.resize(most, _SHORT, ())
    expected = _results(backend, least)
    stop = next((size for size in range(least + 1, most + 1) if _results(backend, size) != expected), most + 1)
    sizes = (size for size in (stop - 1, least) if len(expected) == 1 and _ignores_neighbours(backend, size, expected))
    return range(least, next(sizes, least - 1) + 1)


def _without_padding(backend: Backend, slots: int) -> Padding | None:
    best = max((_agreeing_sizes(backend, sizes[0], min(sizes[-1], slots)) for sizes in backend.trial_sizes), key=len)
    backend.sizes = best or backend.sizes
    backend.resize(1, 1, ())
    return Padding() if best else None


def invariant_padding(backend: Backend, slots: int, least: int) -> Padding | None:
    """None if not even batches of one size agree."""
    if backend.trial_sizes:
        return _without_padding(backend, slots)
    backend.resize(Padding(4, least)(slots) + slots, _SHORT, ())
    found = None
    for padding in (Padding(multiple, least) for multiple in (2, 4, slots)):
        sizes = sorted({padding(min(count * padding.multiple, slots)) for count in (1, 2, 3, 5, slots)})
        expected = _results(backend, sizes[0])
        if len(expected) == 1 and all(_results(backend, size) == expected for size in sizes[1:]):
            found = padding if _ignores_neighbours(backend, padding(2), expected) else None
            break
    backend.resize(1, 1, ())
    return found
