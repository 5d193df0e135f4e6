"""Constant folding for weights: a node that only rearranges or casts them becomes a recipe."""

import numpy as np
import onnx_ir as ir

from olive_ext.graph.emit import Emitter, operator_of, prune, recipe_of
from olive_ext.graph.types import FLOATS
from olive_ext.weights.layout import joined, reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import cast


def _folded(node: ir.Node, recipe: Recipe) -> Recipe | None:
    attributes, source = node.attributes, node.inputs[0]
    assert source is not None
    if source.dtype is None or source.dtype.bitwidth < 8:
        return None
    match operator_of(node):
        case "Identity":
            return recipe
        case "Transpose" if len(recipe.shape) == 2 and tuple(attributes.get_ints("perm", (1, 0))) == (1, 0):
            # A table that is also looked up stays one tensor.
            return None if any(user.op_type == "Gather" for user in source.consumers()) else transposed(recipe)
        case "Cast" if source.dtype.is_floating_point() and attributes.get_int("to") in FLOATS:
            return cast(recipe, ir.DataType(attributes["to"].as_int()).numpy())
        case "Reshape" if node.inputs[1] is not None and node.inputs[1].const_value is not None:
            shape = node.inputs[1].const_value.numpy().tolist()
            return None if 0 in shape else reshaped(recipe, np.broadcast_to(False, recipe.size).reshape(shape).shape)
        case "Concat" if len(recipe.shape) == 2:
            parts = [part for part in map(recipe_of, node.inputs) if part is not None]
            return joined(parts, attributes["axis"].as_int() % 2) if len(parts) == len(node.inputs) else None
    return None


def fold_weights(model: ir.Model) -> None:
    e = Emitter(model.graph)
    for node in list(model.graph.all_nodes()):
        source = node.inputs[0] if node.inputs else None
        if source is None or (recipe := recipe_of(source)) is None or node.outputs[0].is_graph_output():
            continue
        if result := _folded(node, recipe):
            same = result == recipe
            node.outputs[0].replace_all_uses_with(source if same else e.weight(f"{source.name}.{node.op_type}", result))
    prune(model.graph)
