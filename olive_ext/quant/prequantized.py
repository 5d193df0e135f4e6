"""Weights that arrive quantized: read as floats, or repacked for MatMulNBits without loss."""

import math
from dataclasses import dataclass, replace

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.quant.blockwise import QuantizedWeight, pack
from olive_ext.weights import arrays
from olive_ext.weights.layout import Window, row_range
from olive_ext.weights.recipe import Derived, Recipe, as_slice, bands, piece_height
from olive_ext.weights.values import too_large_for_float16


@dataclass(frozen=True)
class Unpacked(Derived):
    """The codes in rows of 32-bit words, lowest bits first, one to a byte."""

    source: Recipe
    bits: int
    order: tuple[int, ...] | None = None
    """Which of a word's codes each successive element is."""
    increment: int = 0

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.source.height, self.source.width * 32 // self.bits

    def working_bytes(self, rows: int, columns: int) -> int:
        return rows * columns + self.source.working_bytes(rows, columns * self.bits // 32)

    def read(self, rows: range, columns: range) -> np.ndarray:
        from olive_ext.quant.codes import unpack_words

        per_word = 32 // self.bits
        span = range(columns.start // per_word, math.ceil(columns.stop / per_word))
        words = np.ascontiguousarray(self.source.read(rows, span)).view(np.uint32)
        codes = np.empty((len(rows), len(span) * per_word), np.uint8)
        shifts = np.array(self.order or range(per_word), np.uint32) * np.uint32(self.bits)
        unpack_words(words.reshape(-1), shifts, self.increment, (1 << self.bits) - 1, codes.reshape(-1))
        return codes[:, as_slice(columns, span.start * per_word)]


@dataclass(frozen=True)
class MiddleCodes(Recipe):
    """The zeros of a symmetric scheme, which stores none."""

    shape: tuple[int, ...]
    bits: int
    dtype = np.dtype(np.uint8)

    def read(self, rows: range, columns: range) -> np.ndarray:
        return np.full((len(rows), len(columns)), 1 << (self.bits - 1), np.uint8)


@dataclass(frozen=True)
class GroupCoded(Derived):
    """(code - zero) * scale, where each group of a row's columns has its own zero and scale."""

    source: Recipe
    zeros: Recipe
    scales: Recipe
    bits: int
    group: int
    groups: Recipe | None
    """The group of each column, where the checkpoint lists it."""
    shuffled: bool
    """Whether the columns of a group may lie anywhere in the row."""

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return (self.source, self.zeros, self.scales, *([self.groups] if self.groups else []))

    def column_groups(self) -> np.ndarray:
        regular = np.arange(self.width) // self.group
        if self.groups is None:
            return regular
        listed = self.groups.array().astype(np.int64)
        if not np.array_equal(np.sort(listed) if self.shuffled else listed, regular):
            raise OliveExtError(
                f"{self.groups.label} contradicts 'group_size' or 'desc_act' in the quantization_config. "
                "Use the config that came with the weights."
            )
        return listed

    def read(self, rows: range, columns: range) -> np.ndarray:
        from olive_ext.quant.codes import decode

        out = np.empty((len(rows), len(columns)), np.float32)
        codes, zeros = self.source.read(rows, columns), self.zeros.read_rows(rows)
        scales = arrays.to_float32(self.scales.read_rows(rows))
        decode(*map(np.ascontiguousarray, (codes, zeros, scales, self.column_groups()[as_slice(columns)])), out)
        return out


def group_coded(recipe: Recipe) -> GroupCoded | None:
    """The recipe as codes, if it is some whole rows of a quantized matrix."""
    if isinstance(recipe, Window) and isinstance(whole := recipe.source, GroupCoded) and recipe.width == whole.width:
        span = recipe.rows.start, recipe.rows.stop
        codes, zeros, scales = (row_range(part, *span) for part in (whole.source, whole.zeros, whole.scales))
        return replace(whole, source=codes, zeros=zeros, scales=scales)
    return recipe if isinstance(recipe, GroupCoded) else None


@dataclass(frozen=True)
class ColumnOrder(Recipe):
    """The columns of a shuffled matrix in the order of their groups, padded with column 0 to `length`."""

    matrix: GroupCoded
    length: int
    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.length,)

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return (self.matrix.groups,) if self.matrix.groups else ()

    def read(self, rows: range, columns: range) -> np.ndarray:
        order = np.argsort(self.matrix.column_groups(), kind="stable").astype(np.int64)
        return np.pad(order, (0, self.length - order.size))[None, as_slice(columns)]


@dataclass(frozen=True)
class Repacked(QuantizedWeight):
    """The same codes, zeros and scales in MatMulNBits' layout, the columns in `ColumnOrder`."""

    source: GroupCoded

    def working_bytes(self, rows: int) -> int:
        width = self.source.width
        return self.source.source.working_bytes(rows, width) + rows * width * self.spec.bits // 8

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        matrix, spec = self.source, self.spec
        order = np.argsort(matrix.column_groups(), kind="stable")
        groups = np.minimum(np.arange(spec.blocks) * spec.block // matrix.group, matrix.scales.width - 1)
        zeros = matrix.zeros.read_rows(rows)[:, groups]
        scales = np.ascontiguousarray(arrays.to_float32(matrix.scales.read_rows(rows))[:, groups])
        if spec.scale_dtype == arrays.FLOAT16 and (peak := arrays.magnitude(scales)) > arrays.FLOAT16_MAX:
            raise too_large_for_float16(matrix.scales, peak)
        codes = matrix.source.read_rows(rows)
        packed = np.empty((len(rows), spec.blocks * spec.block * spec.bits // 8), np.uint8)
        for band in map(as_slice, bands(range(len(rows)), piece_height(matrix.width))):
            part = spec.padded(codes[band].take(order, axis=1) if matrix.shuffled else codes[band])
            if part.shape[1] > matrix.width:
                part[:, matrix.width :] = zeros[band].repeat(spec.block, axis=1)[:, matrix.width :]
            packed[band] = pack(part, spec.bits)
        return packed, self.stored_scales(scales), pack(zeros, spec.bits)


@dataclass(frozen=True)
class TileScaled(Derived):
    """8-bit floats, each tile of which has its own scale."""

    source: Recipe
    scales: Recipe
    tile: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.source, self.scales

    def read(self, rows: range, columns: range) -> np.ndarray:
        from olive_ext.quant.codes import decode_table

        high, wide = self.tile
        first = rows.start // high
        scales = arrays.to_float32(self.scales.read_rows(range(first, math.ceil(rows.stop / high))))
        scales = scales[np.arange(rows.start, rows.stop) // high - first]
        table = arrays.to_float32(np.arange(256, dtype=np.uint8).view(self.source.dtype))
        out = np.empty((len(rows), len(columns)), np.float32)
        codes = np.ascontiguousarray(self.source.read(rows, columns)).view(np.uint8)
        decode_table(codes, table, np.ascontiguousarray(scales), columns.start, wide, out)
        return out
