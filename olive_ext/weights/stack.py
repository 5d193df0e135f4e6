"""Recipes for a layer's experts, which are many matrices of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from olive_ext.weights.arrays import bits_of
from olive_ext.weights.recipe import Derived, Recipe
from olive_ext.weights.values import cast


@dataclass(frozen=True)
class Stack(Recipe):
    """Tensors of one shape and type, along a new first axis. Nothing here takes longer for having many of them."""

    parts: tuple[Recipe, ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.parts)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.parts[0].dtype

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return len(self.parts), *self.parts[0].shape

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.parts

    @property
    def label(self) -> str:
        return f"{self.parts[0].label}, or the same of another expert,"

    @property
    def strided(self) -> bool:
        return self.parts[0].strided

    def working_bytes(self, rows: int, columns: int) -> int:
        one = self.parts[0]
        return rows * columns * self.dtype.itemsize + one.working_bytes(min(rows, one.height), columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        height = self.parts[0].height
        first, start = divmod(rows.start, height)
        if rows and start + len(rows) <= height:
            return self.parts[first].read(range(start, start + len(rows)), columns)
        out = np.empty((len(rows), len(columns)), self.dtype)
        for index in range(first, -(-rows.stop // height)):
            top = index * height
            span = range(max(rows.start - top, 0), min(rows.stop - top, height))
            place = top + span.start - rows.start
            bits_of(out)[place : place + len(span)] = bits_of(self.parts[index].read(span, columns))
        return out


@dataclass(frozen=True)
class Alternating(Derived):
    """The rows of `source` and `odd` in turn."""

    source: Recipe
    odd: Recipe

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.source, self.odd

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        *outer, rows, columns = self.source.shape
        return *outer, 2 * rows, columns

    def working_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.dtype.itemsize + self.source.working_bytes(-(-rows // 2), columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        out = np.empty((len(rows), len(columns)), self.dtype)
        for parity, part in enumerate(self.inputs):
            if span := range((rows.start + 1 - parity) // 2, (rows.stop + 1 - parity) // 2):
                bits_of(out)[(rows.start + parity) % 2 :: 2] = bits_of(part.read(span, columns))
        return out


@dataclass(frozen=True)
class EveryOtherRow(Derived):
    source: Recipe
    parity: int

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        *outer, rows, columns = self.source.shape
        return *outer, rows // 2, columns

    def working_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.dtype.itemsize + self.source.working_bytes(2 * rows, columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        both = self.source.read(range(2 * rows.start, 2 * rows.stop), columns)
        return np.ascontiguousarray(bits_of(both)[self.parity :: 2]).view(self.dtype)


def _of_one_type(parts: Sequence[Recipe]) -> tuple[Recipe, ...]:
    return tuple(parts if len({part.dtype for part in parts}) == 1 else (cast(part, np.float32) for part in parts))


def stacked(parts: Sequence[Recipe]) -> Recipe:
    return Stack(_of_one_type(parts))


def alternating(even: Recipe, odd: Recipe) -> Recipe:
    if isinstance(even, EveryOtherRow) and not even.parity and odd == EveryOtherRow(even.source, 1):
        return even.source
    return Alternating(*_of_one_type((even, odd)))
