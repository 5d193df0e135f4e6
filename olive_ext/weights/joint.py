"""Several tensors that come out of one computation, such as a quantizer's codes, scales and zero points."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from olive_ext.weights.recipe import Recipe, as_slice


class Joint(ABC):
    """Turns a band of `source`'s rows into the same band, along the first axis, of each output."""

    source: Recipe

    @property
    @abstractmethod
    def outputs(self) -> tuple[Output, ...]: ...

    @abstractmethod
    def compute(self, rows: range) -> tuple[np.ndarray, ...]: ...

    def working_bytes(self, rows: int) -> int:
        results = sum(output.nbytes for output in self.outputs) * rows // self.source.height
        return self.source.working_bytes(rows, self.source.width) + results


@dataclass(frozen=True)
class Output(Recipe):
    """One result of a joint computation. The writer computes all of a band's results together."""

    joint: Joint
    index: int
    dtype: np.dtype
    shape: tuple[int, ...] = field(compare=False)
    """Its leading axes are the source's rows."""

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return (self.joint.source,)

    def read(self, rows: range, columns: range) -> np.ndarray:
        per_row = self.height // self.joint.source.height
        band = range(rows.start // per_row, -(-rows.stop // per_row))
        matrix = self.joint.compute(band)[self.index].reshape(-1, self.width)
        return matrix[as_slice(rows, band.start * per_row), as_slice(columns)]


def regrouped(output: Output, groups: int) -> Output:
    """The same bytes as a stack of that many matrices."""
    rows = output.joint.source.height
    return Output(output.joint, output.index, output.dtype, (groups, rows // groups, output.size // rows))
