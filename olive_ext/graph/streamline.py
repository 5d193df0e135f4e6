"""Last rewrites of a built decoder that save kernel launches. The quantizer does the like for its own weights."""

import numpy as np
import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, prune, recipe_of, replace, sole_maker
from olive_ext.graph.fuse import SKIP_NORM
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.last_token import is_pick, pick_early
from olive_ext.providers.table import Provider
from olive_ext.weights.layout import joined
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Affine, cast, uncast

_ATTENTION = f"{MICROSOFT}::GroupQueryAttention"


def _made_by(value: ir.Value | None, operator: str) -> ir.Node | None:
    return node if operator_of(node := sole_maker(value)) == operator else None


def _weight(node: ir.Node | None) -> Recipe | None:
    return recipe_of(node.inputs[1]) if node is not None else None


def _fold_factors(e: Emitter, graph: ir.Graph) -> None:
    """A Mul by a number below one, before or after a MatMul, goes into its matrix."""
    for node in [node for node in graph if node.op_type == "Mul" and not node.outputs[0].is_graph_output()]:
        x, number = node.inputs[0], None if node.inputs[1] is None else node.inputs[1].const_value
        if x is None or number is None or len(number.shape) or not 0 < (factor := float(number.numpy())) < 1:
            continue
        reader, *others = node.outputs[0].consumers()
        matmul = _made_by(x, "MatMul") or (reader if reader.op_type == "MatMul" and not others else None)
        if matmul is not None and (matrix := _weight(matmul)) and matmul.inputs[1] is not None:
            scaled = cast(Affine(uncast(matrix), factor), matrix.dtype)
            matmul.replace_input_with(1, e.weight(f"{matmul.inputs[1].name}_scaled", scaled))
            node.outputs[0].replace_all_uses_with(x)
            graph.remove(node, safe=True)


def _pack_qkv(e: Emitter, attention: ir.Node) -> None:
    parts = list(attention.inputs[:3])
    adds = [_made_by(value, "Add") for value in parts]
    if biases := [bias for add in adds if (bias := _weight(add))] if all(adds) else []:
        parts = [add.inputs[0] for add in adds if add]
    matmuls = [node for value in parts if (node := _made_by(value, "MatMul"))]
    matrices = [matrix for node in matmuls if (matrix := _weight(node))]
    if len(matrices) < 3 or len(biases) not in (0, 3) or len({node.inputs[0] for node in matmuls}) > 1:
        return
    e.before(attention).scope += "/qkv_proj"
    name = e.scope.strip("/").replace("/", ".")
    packed = e("MatMul", matmuls[0].inputs[0], e.weight(f"{name}.weight", joined(matrices, 1)))
    packed = e("Add", packed, e.weight(f"{name}.bias", joined(biases, 1))) if biases else packed
    for index, value in enumerate((packed, None, None)):
        attention.replace_input_with(index, value)


def _offer_head_norms(e: Emitter, attention: ir.Node) -> None:
    """ONNX Runtime moves only its own plain norm into the attention. The CPU's attention could not take them."""
    for value in attention.inputs[:2]:
        reshape = _made_by(value, "Reshape")
        result = reshape.inputs[0] if reshape else None
        cast_out = _made_by(result, "Cast")
        norm = _made_by(cast_out.inputs[0] if cast_out else result, SKIP_NORM)
        if norm is None or result is None or (x := norm.inputs[0]) is None or x is not norm.inputs[1]:
            continue
        gains, maker = norm.inputs[2], x.producer()
        if cast_out and maker and gains is not None and (recipe := recipe_of(gains)):  # the norm adds up in float32
            x, gains = maker.inputs[0], e.weight(f"{gains.name}_half", cast(uncast(recipe), np.float16))
        epsilon = norm.attributes["epsilon"].as_float() / 4
        replace(result, e.before(reshape or norm)("SimplifiedLayerNormalization", x, gains, axis=-1, epsilon=epsilon))


def _fuse_silu(e: Emitter, sigmoid: ir.Node) -> None:
    readers = sigmoid.outputs[0].consumers()
    if len(readers) == 1 and readers[0].op_type == "Mul" and sigmoid.inputs[0] in readers[0].inputs:
        replace(readers[0].outputs[0], e.before(sigmoid)(f"{MICROSOFT}::QuickGelu", sigmoid.inputs[0], alpha=1.0))


def streamline(model: ir.Model, provider: Provider) -> None:
    if not (provider.packs_floats or provider.norms_in_attention) or not recorded_decoder(model):
        return
    e, graph = Emitter(model.graph), model.graph
    for attention in [node for node in graph if operator_of(node) == _ATTENTION]:
        if provider.packs_floats:
            _pack_qkv(e, attention)
        if provider.norms_in_attention and attention.attributes.get_int("do_rotary"):
            _offer_head_norms(e, attention)
    if provider.packs_floats:
        _fold_factors(e, graph)
        for sigmoid in [node for node in graph if node.op_type == "Sigmoid"]:
            _fuse_silu(e, sigmoid)
    if provider.packs_floats and sum(map(is_pick, graph)) == 1:  # or else the quantizer has done so
        pick_early(model, splittable=provider.splittable)
    prune(graph)
