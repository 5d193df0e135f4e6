"""Whether some nodes are still the block that their tag claims."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.blocks import Block
from olive_ext.graph.emit import Emitter, recipe_of, subgraphs_of

_FLOAT16_STEP = 2.0**-10
_DEFAULTS = {"allowzero": 0, "keepdims": 1, "noop_with_empty_axes": 0, "axis": 0, "start": 0, "saturate": 1}


class Match(NamedTuple):
    operands: list[Value | None]
    results: list[Value]


@functools.cache
def _template(block: Block) -> tuple[list[Value], tuple[Value, ...]]:
    operands = [Value(name=name) for name in block.operands]
    return operands, block.emit(Emitter(ir.Graph(operands, [], nodes=[])), *operands)


def _settings(node: ir.Node) -> dict[str, object]:
    plain = {name: a for name, a in node.attributes.items() if a.type != ir.AttributeType.GRAPH}
    return {name: list(a.value) if isinstance(a.value, tuple) else a.value for name, a in plain.items()}


class _Matcher:
    def __init__(self, any_floats: bool) -> None:
        self.any_floats = any_floats
        self.bound: dict[Value, Value] = {}

    def same_constant(self, wanted: Value, found: Value) -> bool:
        if wanted.const_value is None or found.const_value is None or recipe_of(found):
            return False
        first, second = wanted.const_value.numpy(), found.const_value.numpy()
        floats = first.dtype.kind == second.dtype.kind == "f"
        if first.shape != second.shape or not (first.dtype == second.dtype or (floats and self.any_floats)):
            return False
        # A model that has been in float16 has its constants rounded.
        return first.tobytes() == second.tobytes() or (floats and np.allclose(first, second, _FLOAT16_STEP, 0))

    def same_node(self, pattern: ir.Node, node: ir.Node) -> bool:
        if node.op_identifier() != pattern.op_identifier() or len(node.inputs) != len(pattern.inputs):
            return False
        # A stock pass may have written out attributes at their defaults; those that the block sets must agree.
        settings = _settings(node)
        if any(settings.pop(name, None) != value for name, value in _settings(pattern).items()):
            return False
        if any(_DEFAULTS.get(name) != value for name, value in settings.items()):
            return False
        self.bound.update(zip(pattern.outputs, node.outputs, strict=False))
        pairs = list(zip(pattern.inputs, node.inputs, strict=True))
        for wanted, found in zip(subgraphs_of(pattern), subgraphs_of(node), strict=True):
            self.bound.update(zip(wanted.inputs, found.inputs, strict=True))
            pairs += zip(wanted.outputs, found.outputs, strict=True)
        return all(self.same(*pair) for pair in pairs)

    def same(self, wanted: Value | None, found: Value | None) -> bool:
        if wanted is None or found is None or wanted in self.bound:
            return wanted is not None and found is not None and self.bound[wanted] is found
        if wanted.const_value is not None:
            return self.same_constant(wanted, found)
        pattern, node = wanted.producer(), found.producer()
        if pattern is None:
            self.bound[wanted] = found
            return True
        return node is not None and wanted.index() == found.index() and self.same_node(pattern, node)

    def finds(self, result: Value) -> bool:
        """A result that the first does not depend on is looked for among the readers of what it is made from."""
        if result in self.bound:
            return True
        pattern = result.producer()
        assert pattern is not None and pattern.inputs[0] is not None
        return any(self.same_node(pattern, node) for node in self.bound[pattern.inputs[0]].consumers())


def match(block: Block, last: ir.Node, *, any_floats: bool = False) -> Match | None:
    operands, results = _template(block)
    matcher = _Matcher(any_floats)
    if not matcher.same(results[0], last.outputs[0]) or not all(map(matcher.finds, results[1:])):
        return None
    return Match([matcher.bound.get(operand) for operand in operands], [matcher.bound[result] for result in results])
