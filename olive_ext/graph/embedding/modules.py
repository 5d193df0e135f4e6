"""What the builders of an embedding model's parts share."""

import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.emit import MICROSOFT
from olive_ext.graph.modules import WeightedGraph, declare
from olive_ext.providers.table import WEBGPU, Provider

TOKEN_AXES = ("batch_size", "sequence_length")
_ACTIVATIONS = {
    "gelu": f"{MICROSOFT}::Gelu",
    "gelu_tanh": f"{MICROSOFT}::FastGelu",
    "relu": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}


def has_exact_attention(provider: Provider) -> bool:
    """From 32 tokens on, WebGPU's fused attention was seen to weigh keys wrongly by several percent."""
    return provider is not WEBGPU


def token_input(graph: ir.Graph, name: str) -> Value:
    """The input with a whole number for each token, which is added if the graph lacks it."""
    if not any(value.name == name for value in graph.inputs):
        graph.inputs.append(declare(Value(), name, ir.DataType.INT64, [*TOKEN_AXES]))
    return next(value for value in graph.inputs if value.name == name)


def set_result(graph: ir.Graph, value: Value, name: str, shape: tuple[str | int, ...]) -> None:
    graph.outputs[:] = [declare(value, name, ir.DataType.FLOAT, [*shape])]


class ModuleBuilder(WeightedGraph):
    def layer_norm(self, module: str, x: Value, epsilon: float) -> Value:
        parameters = self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        return self.enter(module)("LayerNormalization", x, *parameters, epsilon=epsilon)

    def activate(self, activation: str, x: Value) -> Value:
        return self.e("Mul", x, self.e("Sigmoid", x)) if activation == "silu" else self.e(_ACTIVATIONS[activation], x)
