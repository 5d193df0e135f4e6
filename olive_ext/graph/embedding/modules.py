"""What the builders of an embedding model's parts share."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.emit import MICROSOFT, Emitter
from olive_ext.weights.layout import transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Finite, cast

TOKEN_AXES = ("batch_size", "sequence_length")
_ACTIVATIONS = {
    "gelu": f"{MICROSOFT}::Gelu",
    "gelu_tanh": f"{MICROSOFT}::FastGelu",
    "relu": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}


def token_input(graph: ir.Graph, name: str) -> Value:
    """The input with a whole number for each token, which is added if the graph lacks it."""
    if not any(value.name == name for value in graph.inputs):
        graph.inputs.append(Value(name=name, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape(TOKEN_AXES)))
    return next(value for value in graph.inputs if value.name == name)


def set_result(graph: ir.Graph, value: Value, name: str, shape: tuple[str | int, ...]) -> None:
    value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(shape)
    graph.outputs[:] = [value]


class ModuleBuilder:
    """Emits torch's modules in float32, with nodes that are named after them."""

    def __init__(self, graph: ir.Graph, weights: Mapping[str, Recipe]) -> None:
        self.graph, self.weights, self.e = graph, weights, Emitter(graph)

    def enter(self, module: str) -> Emitter:
        self.e.scope = "/" + module.replace(".", "/").replace("layer/", "layer.")
        return self.e

    def recipe(self, name: str) -> Recipe:
        return cast(Finite(self.weights[name]), np.float32)

    def weight(self, name: str) -> Value:
        return self.e.weight(name, self.recipe(name))

    def linear(self, module: str, x: Value) -> Value:
        e = self.enter(module)
        y = e("MatMul", x, e.weight(f"{module}.weight", transposed(self.recipe(f"{module}.weight"))))
        return e("Add", y, self.weight(f"{module}.bias")) if f"{module}.bias" in self.weights else y

    def layer_norm(self, module: str, x: Value, epsilon: float) -> Value:
        parameters = self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        return self.enter(module)("LayerNormalization", x, *parameters, epsilon=epsilon)

    def activate(self, activation: str, x: Value) -> Value:
        return self.e("Mul", x, self.e("Sigmoid", x)) if activation == "silu" else self.e(_ACTIVATIONS[activation], x)
