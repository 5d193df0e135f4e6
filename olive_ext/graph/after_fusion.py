"""Rewrites of what ONNX Runtime's optimizer leaves, so that the result loads everywhere that it is meant to."""

import math

import numpy as np
import onnx_ir as ir

from olive_ext.errors import OliveExtError
from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, replace
from olive_ext.graph.fuse import cache_lengths, lone_norm


def standardize_norms(model: ir.Model) -> None:
    """The optimizer puts norms in the standard domain that the standard lacks. Their twins pass onnx's checker."""
    e = Emitter(model.graph)
    unknown = {"SimplifiedLayerNormalization", *(["LayerNormalization"] if model.opset_imports[""] < 17 else [])}
    for node in [node for node in model.graph.all_nodes() if operator_of(node) in unknown]:
        x, weight, *bias = node.inputs
        assert x is not None and weight is not None
        if weight.shape is None or len(weight.shape) != 1 or any(value.uses() for value in node.outputs[1:]):
            continue
        e.before(node)
        rows = x if x.shape is not None and len(x.shape) == 3 else e("Reshape", x, [1, -1, weight.shape.numpy()[0]])
        y = lone_norm(
            e, f"{MICROSOFT}::Skip{node.op_type}", rows, node.attributes.get_float("epsilon", 1e-5), weight, *bias
        )
        replace(node.outputs[0], y if rows is x else e("Reshape", y, e("Shape", x)))


def give_attention_a_bias(model: ir.Model) -> None:
    """The bias is optional, but ONNX Runtime 1.24's CPU kernel crashes without one."""
    e = Emitter(model.graph)
    for node in [node for node in model.graph.all_nodes() if operator_of(node) == f"{MICROSOFT}::Attention"]:
        weight = node.inputs[1].const_value if node.inputs[1] is not None else None
        if weight is not None and (len(node.inputs) < 3 or node.inputs[2] is None):
            node.resize_inputs(max(len(node.inputs), 3))
            zeros = np.zeros(weight.shape.numpy()[-1], weight.dtype.numpy())
            node.replace_input_with(2, e.initializer(f"{node.name}_bias", zeros))


def use_grouped_query(model: ir.Model, kv_heads: int) -> None:
    mask = next((value for value in model.graph.inputs if value.name == "attention_mask"), None)
    nodes = [node for node in model.graph if operator_of(node) == f"{MICROSOFT}::MultiHeadAttention"]
    if (
        mask is None
        or not nodes
        or any(len(n.inputs) < 8 or n.inputs[3] is not None or len(n.outputs) < 3 for n in nodes)
    ):
        raise OliveExtError(
            "'use_gqa' needs an attention_mask input, and attention that is fused to MultiHeadAttention with a cache "
            "and without a bias. This model's is not; leave 'use_gqa' out."
        )
    e = Emitter(model.graph)
    for node in nodes:
        heads = node.attributes["num_heads"].as_int()
        fused = e.before(node).node(
            f"{MICROSOFT}::GroupQueryAttention",
            *(*node.inputs[:3], *node.inputs[6:8], *cache_lengths(e, mask)),
            outputs=(True,) * 3,
            num_heads=heads,
            kv_num_heads=kv_heads or heads,
            scale=node.attributes.get_float("scale"),
        )
        for old, new in zip(node.outputs, fused.outputs, strict=False):
            replace(old, new)


def _buckets(count: int, reach: int, bidirectional: bool) -> np.ndarray:
    """T5's bucket for each offset of a key from its query, from -reach to reach."""
    offsets = np.arange(-reach, reach + 1)
    count //= 2 if bidirectional else 1
    distance, exact = (np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)), count // 2
    spread = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(reach / exact) * (count - exact)
    buckets = np.where(distance < exact, distance, np.minimum(exact + spread.astype(np.int64), count - 1))
    return (buckets + count * (offsets > 0) * bidirectional).astype(np.int64)


def expand_relative_bias(model: ir.Model) -> None:
    """T5's attention is fused only after its position bias is, and only CUDA has a kernel for that one."""
    e = Emitter(model.graph)
    for node in [node for node in model.graph.all_nodes() if node.op_type == "RelativePositionBias"]:
        table, queries, keys = node.inputs
        assert table is not None and table.const_value is not None
        count, heads = table.const_value.shape.numpy()  # though its data has a row for each head
        reach = node.attributes["max_distance"].as_int()
        buckets = _buckets(count, reach, bool(node.attributes.get_int("is_bidirectional")))
        rows, columns = (e.before(node)("Range", 0, size, 1) for size in (queries, keys))
        offsets = e("Sub", columns, e("Reshape", rows, [-1, 1]))
        offsets = e("Where", e("Less", offsets, -reach), -reach, e("Where", e("Less", offsets, reach), offsets, reach))
        chosen = e("Gather", buckets, e("Add", offsets, reach))
        replace(node.outputs[0], e("Gather", e("Reshape", table, [1, heads, count]), chosen, axis=2))
