"""A weight is a recipe: an immutable description that yields any part of the tensor on demand.

Every recipe is addressed as a matrix whose columns are the tensor's last axis and whose rows are all the others.
Recipes that describe the same thing compare equal, which is how shared weights come to be stored once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError
from olive_ext.weights.blob import Blob

PIECE = 1 << 19
"""Elements to handle at once where there is a choice: enough to hide Python, few enough to stay in the cache."""

_WORTH_A_SEEK = 32 * KIB


def bands(rows: range, height: int) -> Iterator[range]:
    for start in range(rows.start, rows.stop, height):
        yield range(start, min(start + height, rows.stop))


def piece_height(width: int) -> int:
    return max(1, PIECE // max(width, 1))


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin)


class Recipe(ABC):
    dtype: np.dtype
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, rows: range, columns: range) -> np.ndarray:
        """That part of the matrix, which the caller must not change."""

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return ()

    @property
    def label(self) -> str:
        """What to call this weight in a message."""
        return self.inputs[0].label if self.inputs else "a computed tensor"

    @property
    def strided(self) -> bool:
        """Whether a row lies scattered over the file, so that reading pays off only in tall bands."""
        return any(source.strided for source in self.inputs)

    def working_bytes(self, rows: int, columns: int) -> int:
        """The memory that reading a part of this size takes at its peak, the result included."""
        own = rows * columns * self.dtype.itemsize
        return own + max((source.working_bytes(rows, columns) for source in self.inputs), default=0)

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read_rows(self, rows: range) -> np.ndarray:
        return self.read(rows, range(self.width))

    def array(self) -> np.ndarray:
        """The whole tensor, which takes little more memory than its own."""
        if self.size <= PIECE or self.strided:
            return self.read_rows(range(self.height)).reshape(self.shape)
        out = np.empty((self.height, self.width), self.dtype)
        for band in bands(range(self.height), piece_height(self.width)):
            out[as_slice(band)] = self.read_rows(band)
        return out.reshape(self.shape)


@dataclass(frozen=True)
class Stored(Recipe):
    """A byte range of a file, in row-major order."""

    blob: Blob
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    name: str = field(compare=False)

    def __post_init__(self) -> None:
        if self.offset < 0 or any(size < 0 for size in self.shape):
            raise OliveExtError(f"{self.blob.name} is damaged: '{self.name}' has a negative size or offset.")
        if self.offset + self.nbytes > self.blob.size:
            raise OliveExtError(
                f"{self.blob.name} is cut short: it has {self.blob.size:,} bytes, and '{self.name}' ends at byte "
                f"{self.offset + self.nbytes:,}. Copy or download it again."
            )

    @property
    def label(self) -> str:
        return f"'{self.name}' in {self.blob.name}"

    def working_bytes(self, rows: int, columns: int) -> int:
        return (rows * columns + (PIECE if columns < self.width else 0)) * self.dtype.itemsize

    def read(self, rows: range, columns: range) -> np.ndarray:
        out = np.empty((len(rows), len(columns)), self.dtype)
        with self.blob.open() as file:

            def fill(target: np.ndarray, row: int, column: int) -> np.ndarray:
                file.seek(self.offset + (row * self.width + column) * self.dtype.itemsize)
                if file.readinto(target.reshape(-1).view(np.uint8)) != target.nbytes:  # type: ignore[attr-defined]
                    raise OliveExtError(f"{self.blob.name} shrank while it was being read. Run again.")
                return target

            if len(columns) == self.width:
                fill(out, rows.start, 0)
            elif (self.width - len(columns)) * self.dtype.itemsize >= _WORTH_A_SEEK:
                for row, line in zip(rows, out, strict=True):
                    fill(line, row, columns.start)
            else:
                for band in bands(rows, piece_height(self.width)):
                    whole = fill(np.empty((len(band), self.width), self.dtype), band.start, 0)
                    out[as_slice(band, rows.start)] = whole[:, as_slice(columns)]
        return out


class InMemory(Recipe):
    """A small array that is already at hand."""

    def __init__(self, array: np.ndarray, name: str | None = None) -> None:
        self.dtype, self.shape, self._name = array.dtype, array.shape, name
        self._matrix = array.reshape(self.height, self.width)

    @property
    def label(self) -> str:
        return f"'{self._name}'" if self._name else super().label

    def read(self, rows: range, columns: range) -> np.ndarray:
        return self._matrix[as_slice(rows), as_slice(columns)]


class Derived(Recipe):
    """A recipe made from `source`, whose dtype and shape it keeps unless it says otherwise."""

    source: Recipe

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return (self.source,)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.source.shape
