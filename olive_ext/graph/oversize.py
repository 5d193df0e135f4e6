"""Splits each matrix that is larger than a GPU's largest buffer into runs of output features, or of table rows."""

import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.emit import Emitter, prune, recipe_of, replace
from olive_ext.weights.layout import Window, reshaped
from olive_ext.weights.recipe import InMemory

_ALIGNMENT = 16
_ROWS = {"MatMulNBits": (1, 2, 3), "GatherBlockQuantized": (0, 2, 3), "Gather": (0,)}
"""The inputs that have a row for each output feature or token, the largest first."""


class _Splitter:
    def __init__(self, model: ir.Model, limit: int) -> None:
        self.e, self.limit = Emitter(model.graph), limit

    def runs(self, value: Value | None, axis: int) -> list[range]:
        """Empty unless it is a weight that is too large."""
        recipe = recipe_of(_stored(value))
        if recipe is None or recipe.nbytes <= self.limit:
            return []
        length = recipe.shape[axis]
        most = max(self.limit // (recipe.nbytes // length) // _ALIGNMENT * _ALIGNMENT, 1)
        size = min(math.ceil(length / math.ceil(length / most) / _ALIGNMENT) * _ALIGNMENT, most)
        return [range(*ends) for ends in pairwise([*range(0, length, size), length])]

    def rows(self, value: Value, run: range) -> Value:
        if (maker := value.producer()) is not None and maker.inputs[0] is not None:
            settings = {name: attribute.value for name, attribute in maker.attributes.items()}
            return self.e(maker.op_type, self.rows(maker.inputs[0], run), *maker.inputs[1:], **settings)
        assert value.const_value is not None
        recipe = recipe_of(value) or InMemory(value.const_value.numpy(), value.name)
        each = recipe.height // recipe.shape[0]
        window = Window(recipe, range(run.start * each, run.stop * each), range(recipe.width))
        return self.e.weight(f"{value.name}_from_{run.start}", reshaped(window, (len(run), *recipe.shape[1:])))

    def copy(self, node: ir.Node, changed: dict[int, Value], **settings: int) -> Value:
        inputs = (changed.get(index, value) for index, value in enumerate(node.inputs))
        own = {name: attribute.value for name, attribute in node.attributes.items()}
        return self.e(f"{node.domain}::{node.op_type}", *inputs, **own | settings)

    def by_rows(self, node: ir.Node, run: range) -> dict[int, Value]:
        given = dict(enumerate(node.inputs))
        return {index: self.rows(value, run) for index in _ROWS[node.op_type] if (value := given.get(index))}

    def product(self, node: ir.Node) -> list[Value]:
        matrix = node.inputs[1]
        maker = matrix.producer() if matrix is not None else None
        if node.op_type == "MatMulNBits":
            return [self.copy(node, self.by_rows(node, run), N=len(run)) for run in self.runs(matrix, 0)]
        if matrix is not None and maker is not None and maker.op_type == "Transpose":  # a tied head
            return [self.copy(node, {1: self.rows(matrix, run)}) for run in self.runs(matrix, 0)]
        recipe = recipe_of(matrix)
        if matrix is None or recipe is None or len(recipe.shape) != 2:
            return []
        windows = {run.start: Window(recipe, range(recipe.height), run) for run in self.runs(matrix, 1)}
        return [self.copy(node, {1: self.e.weight(f"{matrix.name}_from_{n}", part)}) for n, part in windows.items()]

    def lookup(self, node: ir.Node) -> Value | None:
        """Each part is asked for its nearest row, and the answer is that of the last part that starts before it."""
        e, indices, result, table = self.e, node.inputs[1], None, recipe_of(_stored(node.inputs[0]))
        packed = node.op_type == "Gather" and table is not None and table.dtype == np.uint8  # which Where does not take
        for run in self.runs(node.inputs[0], 0):
            assert indices is not None and table is not None
            first, last, zero = (np.array(n, np.int32) for n in (run.start, len(run) - 1, 0))
            own = e("Sub", e.cast(indices, ir.DataType.INT32), first)
            found = self.copy(node, self.by_rows(node, run) | {1: e("Min", e("Max", own, zero), last)})
            earlier = e("Unsqueeze", e("Less", own, zero), list(range(1 - len(table.shape), 0)))
            found = e.cast(found, ir.DataType.FLOAT16) if packed else found
            result = found if result is None else e("Where", earlier, result, found)
        return e.cast(result, ir.DataType.UINT8) if result is not None and packed else result


def _stored(value: Value | None) -> Value | None:
    """The weight behind a constant that is only rearranged as the model is loaded."""
    maker = value.producer() if value is not None else None
    return maker.inputs[0] if maker is not None and maker.op_type in ("Reshape", "Transpose") else value


def _oversize(model: ir.Model, limit: int) -> set[str]:
    weights = ((name, recipe_of(value)) for name, value in model.graph.initializers.items())
    return {name for name, recipe in weights if recipe and recipe.nbytes > limit}


def split_oversize(model: ir.Model, limit: int) -> list[str]:
    """Returns the names of the weights that were split. A layer's experts stay whole, and are bound in segments."""
    if not (names := _oversize(model, limit)):
        return []
    splitter = _Splitter(model, limit)
    for node in list(model.graph):
        e, result = splitter.e.before(node), None
        if node.op_type in ("MatMul", "MatMulNBits") and (parts := splitter.product(node)):
            result = e("Concat", *parts, axis=-1)
        elif node.op_type.startswith("Gather") and node.op_type in _ROWS and not node.attributes.get_int("axis"):
            result = splitter.lookup(node)
        if result is not None:
            replace(node.outputs[0], result)
    prune(model.graph)
    return sorted(names - _oversize(model, limit))
