"""Recipes that check, convert or compute on elements."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from olive_ext.errors import OliveExtError
from olive_ext.weights import arrays
from olive_ext.weights.layout import Joined, Transposed
from olive_ext.weights.recipe import Derived, Recipe

_MASK_MAGNITUDE = 1e30
"""Exporters write "minus infinity" in masks as the lowest float. Nothing learned is this large."""


def not_finite(recipe: Recipe) -> OliveExtError:
    return OliveExtError(
        f"Tensor {recipe.label} holds NaN or infinite values. The file is damaged or the training diverged; "
        "get a sound copy."
    )


def too_large_for_float16(recipe: Recipe, peak: float) -> OliveExtError:
    return OliveExtError(
        f"Tensor {recipe.label} holds {peak:.6g}, which overflows float16 (at most 65504). Build with float32 "
        "activations, as llama_v2_cpu does, or name its node in 'force_fp32_nodes'."
    )


@dataclass(frozen=True)
class Finite(Derived):
    """The source, refused when it is read if it holds NaN or infinity."""

    source: Recipe

    def working_bytes(self, rows: int, columns: int) -> int:
        return self.source.working_bytes(rows, columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        values = self.source.read(rows, columns)
        if not math.isfinite(arrays.magnitude(values)):
            raise not_finite(self)
        return values


@dataclass(frozen=True)
class Cast(Derived):
    """The source as float16 or float32. Mask values saturate; any other overflow is refused."""

    source: Recipe
    to: np.dtype

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.to

    def working_bytes(self, rows: int, columns: int) -> int:
        widened = 0 if arrays.FLOAT32 in (self.to, self.source.dtype) else 4 * rows * columns
        return super().working_bytes(rows, columns) + widened

    def read(self, rows: range, columns: range) -> np.ndarray:
        values = self.source.read(rows, columns)
        if self.to == arrays.FLOAT32:
            return arrays.to_float32(values)
        if arrays.magnitude(values) <= arrays.FLOAT16_MAX:
            return arrays.to_float16(values)
        values = arrays.to_float32(values)
        may_be_mask = not self.source.inputs  # what is learned has been wrapped in Finite
        peak = arrays.magnitude(values[~(np.abs(values) >= _MASK_MAGNITUDE)] if may_be_mask else values)
        if math.isnan(peak):
            raise not_finite(self)
        if peak > arrays.FLOAT16_MAX:
            raise too_large_for_float16(self, peak)
        return arrays.to_float16(values.clip(-arrays.FLOAT16_MAX, arrays.FLOAT16_MAX))


@dataclass(frozen=True)
class Affine(Derived):
    """source * scale + shift, in float32."""

    source: Recipe
    scale: float = 1.0
    shift: float = 0.0

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    def read(self, rows: range, columns: range) -> np.ndarray:
        return arrays.to_float32(self.source.read(rows, columns)) * np.float32(self.scale) + np.float32(self.shift)


@dataclass(frozen=True)
class Multiplied(Derived):
    """Two tensors of one shape, multiplied element by element in float32."""

    source: Recipe
    factors: Recipe

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.source, self.factors

    def read(self, rows: range, columns: range) -> np.ndarray:
        first, second = (arrays.to_float32(part.read(rows, columns)) for part in self.inputs)
        return first * second


def uncast(recipe: Recipe) -> Recipe:
    """The recipe before any cast, for a reader that takes every float type and wants no rounding on the way."""
    if isinstance(recipe, Cast):
        return uncast(recipe.source)
    if isinstance(recipe, Transposed):
        return Transposed(uncast(recipe.source))
    if isinstance(recipe, Joined):
        parts = tuple(map(uncast, recipe.parts))
        if len({part.dtype for part in parts}) == 1:
            return Joined(parts, recipe.axis)
    return recipe


def cast(recipe: Recipe, dtype: DTypeLike) -> Recipe:
    """The recipe as `dtype`, converted once and before any transposition, where the pieces are small."""
    dtype = np.dtype(dtype)
    if isinstance(recipe, Cast):
        return cast(recipe.source, dtype)
    if recipe.dtype == dtype:
        return recipe
    if isinstance(recipe, Transposed):
        return Transposed(cast(recipe.source, dtype))
    if isinstance(recipe, Joined):
        return Joined(tuple(cast(part, dtype) for part in recipe.parts), recipe.axis)
    return Cast(recipe, dtype)
