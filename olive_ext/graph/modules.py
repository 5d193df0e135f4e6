"""What every kind of layer is built with: the graph, the weights, and the plainest modules."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.description import Activation, Decoder
from olive_ext.formats.derive import state_output
from olive_ext.graph.blocks import GeluTanh, Norm
from olive_ext.graph.emit import EXACT, HEADROOM, WIDE, Emitter
from olive_ext.weights.layout import transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Affine, Finite, cast

POSITIONS = "position_ids"
Shape = list[str | int]


def declare(value: Value, name: str | None, dtype: ir.DataType, shape: Shape) -> Value:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    return value


def activate(e: Emitter, activation: Activation, x: Value) -> Value:
    match activation:
        case "silu":
            return e("Mul", x, e("Sigmoid", x))
        case "gelu":
            return e("Mul", x, e("Add", e("Mul", e("Erf", e("Mul", x, math.sqrt(0.5))), 0.5), 0.5))
        case "gelu_tanh":
            return GeluTanh()(e, x)[0]
        case "relu":
            return e("Relu", x)


class WeightedGraph:
    def __init__(self, graph: ir.Graph, weights: Mapping[str, Recipe]) -> None:
        self.graph, self.weights, self.e = graph, dict(weights), Emitter(graph)

    def enter(self, module: str) -> Emitter:
        """Nodes are named after their module, as torch's exporter names them."""
        self.e.scope = "/" + module.replace(".", "/").replace("layers/", "layers.")
        return self.e

    def recipe(self, name: str) -> Recipe:
        return cast(Finite(self.weights[name]), np.float32)

    def weight(self, name: str) -> Value:
        return self.e.weight(name, self.recipe(name))

    def linear(self, module: str, x: Value, headroom: int | None = None) -> Value:
        e, bias = self.enter(module), f"{module}.bias"
        y = e("MatMul", x, e.weight(f"{module}.weight", transposed(self.recipe(f"{module}.weight"))))
        matmul = y.producer()
        if bias in self.weights:
            y = e("Add", y, e.weight(bias, self.recipe(bias)))
        if headroom and matmul is not None and (last := y.producer()) is not None:
            matmul.metadata_props[HEADROOM] = str(headroom)
            if last is not matmul:
                last.metadata_props[WIDE] = "1"
        return y


class Modules(WeightedGraph):
    def __init__(
        self,
        decoder: Decoder,
        weights: Mapping[str, Recipe],
        opset: int,
        *,
        has_past: bool,
        centres_keys: bool,
        dense_experts: bool,
    ) -> None:
        super().__init__(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="decoder"), weights)
        self.decoder = decoder
        self.has_past, self.centres_keys, self.dense_experts = has_past, centres_keys, dense_experts
        self.caches: dict[int, list[Value]] = {}
        """Each layer's keys and values after this step."""
        self.tokens = self.input("input_ids", ir.DataType.INT64, ["batch_size", "sequence_length"])
        self.mask = self.input("attention_mask", ir.DataType.INT64, ["batch_size", "total_sequence_length"])
        self.positions = self.input(POSITIONS, ir.DataType.INT64, ["batch_size", "sequence_length"])

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> Value:
        self.graph.inputs.append(declare(Value(), name, dtype, shape))
        return self.graph.inputs[-1]

    def past(self, layer: int, part: str, shape: Shape) -> Value | None:
        name = f"past_key_values.{layer}.{part}"
        return self.input(name, ir.DataType.FLOAT, ["batch_size", *shape]) if self.has_past else None

    def present(self, layer: int, part: str, value: Value, shape: Shape) -> None:
        name = state_output(f"past_key_values.{layer}.{part}")
        self.graph.outputs.append(declare(value, name, ir.DataType.FLOAT, ["batch_size", *shape]))

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.e("Mul", x, factor)

    def exact_linear(self, module: str, x: Value) -> Value:
        """For a small matrix that decides much, such as a router's."""
        with self.e.marked(EXACT):
            return self.linear(module, x)

    def norm(self, module: str, x: Value, *, offset: bool = True) -> Value:
        e, weight = self.enter(module), self.recipe(f"{module}.weight")
        if offset and self.decoder.norm_offset:
            weight = Affine(weight, shift=self.decoder.norm_offset)
        with e.marked(WIDE):
            return Norm(weight.width, self.decoder.epsilon)(e, x, e.weight(f"{module}.weight", weight))[0]

    def norm_by_head(self, module: str, x: Value, heads: int, *, offset: bool = True) -> Value:
        size = self.weights[f"{module}.weight"].width
        x = self.norm(module, self.e("Reshape", x, [0, -1, size]), offset=offset)
        return self.e("Reshape", x, [0, -1, heads * size])

    def unlearned_norm(self, module: str, x: Value, heads: int, size: int, epsilon: float, gain: float = 1) -> Value:
        e = self.enter(module)
        x = e("Reshape", x, [0, -1, size])
        with e.marked(WIDE):
            (x,) = Norm(size, epsilon)(e, x, e.constant(np.full(size, gain, np.float32)))
        return e("Reshape", x, [0, -1, heads * size])

    def split(self, x: Value, *widths: int) -> list[Value]:
        return list(self.e.node("Split", x, widths, outputs=(True,) * len(widths), axis=2).outputs)
