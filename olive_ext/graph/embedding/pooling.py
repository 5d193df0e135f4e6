"""Adds sentence-transformers' pooling, and the layers after it, to a graph that gives each token's state."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir import DataType, Value

from olive_ext.encoder_description import Dense, LayerNorm, Pooling, PoolingMode, VectorLayer
from olive_ext.graph.embedding.modules import TOKEN_AXES, ModuleBuilder, set_result, token_input
from olive_ext.weights.recipe import Recipe

_BELOW_ANY_STATE = -1e30
_NORM_EPSILON, _LEAST_LENGTH = 1e-5, 1e-12


class _PoolingBuilder(ModuleBuilder):
    def pool(self, mode: PoolingMode, states: Value, mask: Value) -> Value:
        """Every mode but `max` is a weighted sum of the states."""
        e = self.e
        if mode == "max":
            lowered = e("Unsqueeze", e("Mul", e("Sub", 1.0, mask), _BELOW_ANY_STATE), [2])
            return e("ReduceMax", e("Add", states, lowered), [1], keepdims=0)
        weights = mask
        if mode in ("cls", "lasttoken"):
            passed = e("CumSum", mask, 1, exclusive=1, reverse=int(mode == "lasttoken"))
            weights = e("Mul", mask, e("Relu", e("Sub", 1.0, passed)))
        elif mode == "weightedmean":
            weights = e("Mul", mask, e("CumSum", e.cast(token_input(self.graph, "attention_mask"), DataType.FLOAT), 1))
        total = e("Max", e("ReduceSum", weights, [1]), 1.0)
        weights = e("Div", weights, e("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return e("Squeeze", e("MatMul", e("Unsqueeze", weights, [1]), states), [1])

    def apply(self, layer: VectorLayer, x: Value) -> Value:
        e = self.enter(layer.name)
        if isinstance(layer, LayerNorm):
            return self.layer_norm(f"{layer.name}.norm", x, _NORM_EPSILON)
        if not isinstance(layer, Dense):
            return e("Div", x, e("Max", e("ReduceL2", x, [1]), _LEAST_LENGTH))
        y = self.linear(f"{layer.name}.linear", x)
        y = self.activate(layer.activation, y) if layer.activation else y
        if not layer.residual:
            return y
        return e("Add", y, x if layer.inputs == layer.width else self.linear(f"{layer.name}.residual", x))


def add_pooling(
    graph: ir.Graph, pooling: Pooling, layers: Sequence[VectorLayer], weights: Mapping[str, Recipe], dimensions: int
) -> None:
    """All in float32. If a prompt is not pooled, the input `pooling_mask` says which tokens are."""
    builder = _PoolingBuilder(graph, weights)
    e = builder.enter("pooling")
    mask = e.cast(token_input(graph, "attention_mask" if pooling.includes_prompt else "pooling_mask"), DataType.FLOAT)
    first, *others = (builder.pool(mode, graph.outputs[0], mask) for mode in pooling.modes)
    x = e("Concat", first, *others, axis=1) if others else first
    for layer in layers:
        x = builder.apply(layer, x)
    set_result(graph, e("Slice", x, [0], [dimensions], [1]), "sentence_embedding", (TOKEN_AXES[0], dimensions))
