"""Whether some nodes are still the block that their tag claims."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.blocks import Block
from olive_ext.graph.emit import Emitter, recipe_of

_FLOAT16_STEP = 2.0**-10
_DEFAULTS = {"allowzero": 0, "keepdims": 1, "noop_with_empty_axes": 0, "axis": 0, "start": 0, "saturate": 1}


class Match(NamedTuple):
    operands: list[Value | None]
    results: list[Value]


@functools.cache
def _template(block: Block) -> tuple[list[Value], tuple[Value, ...]]:
    operands = [Value(name=name) for name in block.operands]
    return operands, block.emit(Emitter(ir.Graph(operands, [], nodes=[])), *operands)


def _same_constant(wanted: Value, found: Value) -> bool:
    if wanted.const_value is None or found.const_value is None or recipe_of(found):
        return False
    first, second = wanted.const_value.numpy(), found.const_value.numpy()
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    # A model that has been in float16 has its constants rounded.
    return first.tobytes() == second.tobytes() or (
        first.dtype.kind == "f" and np.allclose(first, second, _FLOAT16_STEP, 0)
    )


def _settings(node: ir.Node) -> dict[str, object]:
    return {name: list(a.value) if isinstance(a.value, tuple) else a.value for name, a in node.attributes.items()}


def match(block: Block, last: ir.Node) -> Match | None:
    operands, results = _template(block)
    bound: dict[Value, Value] = {}
    pending: list[tuple[Value | None, Value | None]] = [(results[0], last.outputs[0])]
    while pending:
        wanted, found = pending.pop()
        if wanted is None or found is None or bound.get(wanted, found) is not found:
            return None
        if wanted in bound:
            continue
        pattern, node = wanted.producer(), found.producer()
        if wanted.const_value is not None:
            if not _same_constant(wanted, found):
                return None
            continue
        bound[wanted] = found
        if pattern is None:
            continue
        if node is None or node.op_identifier() != pattern.op_identifier() or len(node.inputs) != len(pattern.inputs):
            return None
        # A stock pass may have written out attributes at their defaults; those that the block sets must agree.
        settings = _settings(node)
        if any(settings.pop(name, None) != value for name, value in _settings(pattern).items()):
            return None
        if any(_DEFAULTS.get(name) != value for name, value in settings.items()):
            return None
        pending.extend(zip(pattern.inputs, node.inputs, strict=True))
    return Match([bound.get(operand) for operand in operands], [bound[result] for result in results])
