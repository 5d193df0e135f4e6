"""Two ways to keep a built decoder's activations within float16's range.

The outputs of the attention and of the MLP, and the residual stream that sums them, pass 65,504 in several families.
"""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from olive_ext.graph.emit import HEADROOM, WIDE, Emitter, operator_of, recipe_of
from olive_ext.graph.experts import DOWN_INPUTS, MOE
from olive_ext.graph.fuse import SKIP_NORM
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.values import Affine, uncast

_SCALE = 1 / 16
"""It allows a million. A smaller one would push ordinary activations towards float16's subnormal numbers."""
_WIDE_LAYERS = 8
"""DirectML's float16 norm keeps the mean square in float16, so it is right only for an RMS from 0.001 to 256.

That is 0.016 to 4,096 before scaling. Streams start below it, Mistral's at 0.003, so the first layers stay float32.
"""


def _scale_constant(e: Emitter, node: ir.Node, index: int, scale: float) -> None:
    if (value := node.inputs[index]) is not None and value.const_value is not None:
        recipe = recipe_of(value) or InMemory(value.const_value.numpy(), value.name)
        node.replace_input_with(index, e.weight(f"{value.name}_scaled", Affine(uncast(recipe), scale)))


def _shrink(e: Emitter, last: ir.Node, scale: float) -> None:
    """Scales the input of the projection that `last` ends: it is the MatMul, or the sum of its planes."""
    if operator_of(last) == MOE:  # whose activations lie within it, so its weights shrink instead
        for index in DOWN_INPUTS[: len(last.inputs) - DOWN_INPUTS[0]]:
            _scale_constant(e, last, index, scale)
        return
    plane = last.inputs[0].producer() if last.op_type == "Add" and last.inputs[0] is not None else None
    projection = plane or last
    consumer, place = projection, 0
    feeder = projection.inputs[0].producer() if projection.inputs[0] is not None else None
    # The quantizer may have put padding, reordering or scaling in between.
    while feeder is not None and feeder.op_type in ("Gather", "Mul") and feeder.inputs[0] is not None:
        if feeder.inputs[1] is None or not feeder.inputs[1].is_initializer():
            break
        feeder = feeder.inputs[0].producer()
    if feeder is not None and feeder.op_type == "Mul" and len(feeder.outputs[0].uses()) == 1:
        consumer, place = feeder, 1  # the gated product can overflow too, so one of its factors shrinks
    operand = consumer.inputs[place]
    shrunk = e.before(consumer)("Mul", operand, scale)
    # The two planes of an 8-bit matrix read one input.
    for node, index in list(operand.uses()) if operand is not None and consumer is projection else [(consumer, place)]:
        if node is not shrunk.producer():
            node.replace_input_with(index, shrunk)


def widen_stream(model: ir.Model) -> None:
    """Shrink what enters each marked projection by a power of two, and restore its result in float32."""
    e = Emitter(model.graph)
    pairs = [pair for graph in model.graphs() for pair in pairwise(graph) if HEADROOM in pair[0].metadata_props]
    for node, following in pairs:
        factor = float(node.metadata_props.pop(HEADROOM))
        _shrink(e, node, 1 / factor)
        uses = list(node.outputs[0].uses())
        e.before(following).scope = (node.name or "").rpartition("/")[0]
        with e.marked(WIDE):
            restored = e("Mul", node.outputs[0], factor)
        for user, index in uses:
            user.replace_input_with(index, restored)


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def _is_lone_norm(node: ir.Node) -> bool:
    return operator_of(node) == SKIP_NORM and node.inputs[0] is node.inputs[1]


def _path_to_norm(projection: ir.Node) -> list[ir.Node] | None:
    """The biases and factors after a projection, up to the fused norm that adds it to the stream."""
    path, value = [], projection.outputs[0]
    while len(readers := value.consumers()) == 1:
        node, value = readers[0], readers[0].outputs[0]
        path.append(node)
        if operator_of(node) == SKIP_NORM and not _is_lone_norm(node):
            return path
        if not (node.op_type in ("Add", "Mul") and _is_constant(node.inputs[1])):
            break
    return None


def scale_stream(graph: ir.Graph, *, narrow_norms: bool) -> None:
    """Keep the stream in float16 at a fraction of its size, which its norms cannot tell.

    Later layers then need no cast, and the quantizer folds the factors into its scales. It needs every
    norm of the stream fused, and none between a projection and the stream, as Gemma has; otherwise nothing is changed.
    """
    found = {node: _path_to_norm(node) for node in graph if HEADROOM in node.metadata_props}
    paths = {projection: path for projection, path in found.items() if path}
    sums = [path[-1] for path in paths.values()]
    chained = all(after.inputs[0] is before.outputs[-1] for before, after in pairwise(sums))
    start = sums[0].inputs[0] if sums else None
    if start is None or len(paths) < len(found) or not chained:
        return
    if sums[-1].outputs[-1].uses():  # unfused experts, which have no marked projection, add to the stream later
        return
    if not all(node is sums[0] or _is_lone_norm(node) for node in start.consumers()):
        return
    e = Emitter(graph)

    def adapt_norm(norm: ir.Node) -> None:
        epsilon = np.float32(norm.attributes["epsilon"].as_float()) * _SCALE**2
        norm.attributes["epsilon"] = ir.AttrFloat32("epsilon", float(epsilon))

    uses, first = list(start.uses()), next(node for node in start.consumers() if _is_lone_norm(node))
    adapt_norm(first)
    if not narrow_norms:
        first.metadata_props.pop(WIDE, None)
    scaled = e.before(first)("Mul", start, _SCALE)
    for node, index in uses:
        node.replace_input_with(index, scaled)
    for place, (projection, path) in enumerate(paths.items()):
        del projection.metadata_props[HEADROOM]
        _shrink(e, projection, _SCALE)
        adapt_norm(path[-1])
        for node in path if place >= 2 * _WIDE_LAYERS * narrow_norms else path[:-1]:
            node.metadata_props.pop(WIDE, None)
        for node in path:
            if node.op_type == "Add":
                _scale_constant(e, node, 1, _SCALE)
