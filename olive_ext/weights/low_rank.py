"""A weight with a LoRA or DoRA update merged in."""

from dataclasses import dataclass

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.recipe import Derived, Recipe, as_slice


@dataclass(frozen=True)
class LowRankSum(Derived):
    """source + scale * left @ right, in float32. With `lengths`, each row is then rescaled to its length there."""

    source: Recipe
    left: Recipe
    right: Recipe
    scale: float
    lengths: Recipe | None = None

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return (self.source, self.left, self.right, *([self.lengths] if self.lengths else []))

    @property
    def strided(self) -> bool:
        return self.source.strided

    def working_bytes(self, rows: int, columns: int) -> int:
        columns = self.width if self.lengths else columns
        return (rows + 2 * self.right.height) * columns * 4 + self.source.working_bytes(rows, columns)

    def read(self, rows: range, columns: range) -> np.ndarray:
        from olive_ext.weights.floats import add_product

        span = range(self.width) if self.lengths else columns
        out = np.require(arrays.to_float32(self.source.read(rows, span)), requirements=("C", "W", "O"))
        left = arrays.to_float32(self.left.read_rows(rows)) * np.float32(self.scale)
        right = arrays.to_float32(self.right.read(range(self.right.height), span))
        add_product(out, np.ascontiguousarray(left), np.ascontiguousarray(right))
        if self.lengths is None:
            return out
        wanted = arrays.to_float32(self.lengths.read(range(1), rows)).reshape(-1, 1)
        out *= wanted / np.linalg.norm(out, axis=1, keepdims=True)
        return out[:, as_slice(columns)]
