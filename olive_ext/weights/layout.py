"""Recipes that move elements without changing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.recipe import Derived, Recipe, Stored, as_slice, bands, piece_height

_MIN_TRANSPOSE_BAND = 64


@dataclass(frozen=True)
class Transposed(Derived):
    source: Recipe

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.source.width, self.source.height

    @property
    def strided(self) -> bool:
        return not self.source.strided

    def _band(self, rows: int) -> int:
        return max(1, piece_height(rows) // _MIN_TRANSPOSE_BAND) * _MIN_TRANSPOSE_BAND

    def working_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.dtype.itemsize + self.source.working_bytes(min(columns, self._band(rows)), rows)

    def read(self, rows: range, columns: range) -> np.ndarray:
        out = np.empty((len(rows), len(columns)), self.dtype)
        for band in bands(columns, self._band(len(rows))):
            arrays.transpose_into(self.source.read(band, rows), out, band.start - columns.start)
        return out


@dataclass(frozen=True)
class Window(Derived):
    """A rectangle of a matrix."""

    source: Recipe
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return len(self.rows), len(self.columns)

    def working_bytes(self, rows: int, columns: int) -> int:
        return self.source.working_bytes(rows, columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        return self.source.read(self.rows[as_slice(rows)], self.columns[as_slice(columns)])


@dataclass(frozen=True)
class Joined(Derived):
    """Matrices stacked (axis 0) or set side by side (axis 1)."""

    parts: tuple[Recipe, ...]
    axis: int

    @property
    def source(self) -> Recipe:  # type: ignore[override]
        return self.parts[0]

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.parts

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        if self.axis:
            return *self.source.shape[:-1], sum(part.width for part in self.parts)
        return sum(part.height for part in self.parts), self.source.width

    def read(self, rows: range, columns: range) -> np.ndarray:
        wanted = columns if self.axis else rows
        pieces, start = [], 0
        for part in self.parts:
            length = part.width if self.axis else part.height
            span = range(max(wanted.start - start, 0), min(wanted.stop - start, length))
            if span:
                pieces.append(part.read(rows, span) if self.axis else part.read(span, columns))
            start += length
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self.axis)


@dataclass(frozen=True)
class Reshaped(Derived):
    source: Recipe
    new_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.new_shape

    def read(self, rows: range, columns: range) -> np.ndarray:
        width = self.source.width
        if width == self.width:
            return self.source.read(rows, columns)
        first, last = rows.start * self.width, rows.stop * self.width
        flat = self.source.read_rows(range(first // width, math.ceil(last / width))).reshape(-1)
        return flat[first % width :][: last - first].reshape(len(rows), self.width)[:, as_slice(columns)]


@dataclass(frozen=True)
class RowsInterleaved(Derived):
    """Within each run of `group` rows, the even rows and then the odd ones."""

    source: Recipe
    group: int

    def read(self, rows: range, columns: range) -> np.ndarray:
        span = range(rows.start // self.group * self.group, math.ceil(rows.stop / self.group) * self.group)
        pairs = self.source.read(span, columns).reshape(-1, self.group // 2, 2, len(columns))
        return pairs.swapaxes(1, 2).reshape(len(span), len(columns))[as_slice(rows, span.start)]


def transposed(recipe: Recipe) -> Recipe:
    """The transpose of a matrix, pushed inward so that two transposes cancel."""
    if isinstance(recipe, Transposed):
        return recipe.source
    if isinstance(recipe, Joined) and len(recipe.shape) == 2 and recipe.strided:
        return Joined(tuple(map(transposed, recipe.parts)), 1 - recipe.axis)
    return Transposed(recipe)


def row_range(recipe: Recipe, start: int, stop: int) -> Recipe:
    return Window(recipe, range(start, stop), range(recipe.width))


def joined(parts: Sequence[Recipe], axis: int) -> Recipe:
    return parts[0] if len(parts) == 1 else Joined(tuple(parts), axis)


def reshaped(recipe: Recipe, shape: Sequence[int]) -> Recipe:
    shape = tuple(shape)
    if math.prod(shape) != recipe.size:
        raise ValueError(f"{recipe.shape} cannot be reshaped to {shape}")
    if isinstance(recipe, Reshaped):
        recipe = recipe.source
    if shape == recipe.shape:
        return recipe
    if isinstance(recipe, Stored):
        return Stored(recipe.blob, recipe.offset, recipe.dtype, shape, recipe.name)
    return Reshaped(recipe, shape)
