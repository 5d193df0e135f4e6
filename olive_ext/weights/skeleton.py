"""Graphs whose large tensors are recipes, as onnx_ir models and as protobuf messages."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from olive_ext.weights.recipe import Recipe

SMALL_TENSOR = 1024
"""Bytes below which a tensor that is found in a graph is held in memory: shapes, axes and scalars."""

_serial = itertools.count()


def new_token() -> str:
    # onnx's checker does not look on disk for a location that starts with '#'.
    return f"#{next(_serial)}"


class Weight(ir.ExternalTensor):
    """A recipe as an initializer. It serializes as external data whose location is a token."""

    def __init__(self, recipe: Recipe, name: str, like: ir.TensorProtocol | None = None) -> None:
        """`like` gives the type and shape of a tensor of under 8 bits, whose recipe is its packed bytes."""
        dtype = like.dtype if like is not None else ir.DataType.from_numpy(recipe.dtype)
        shape = ir.Shape(like.shape.numpy() if like is not None else recipe.shape)
        super().__init__(new_token(), None, None, dtype, shape=shape, name=name)
        self.recipe = recipe

    def numpy(self) -> np.ndarray:
        return self.recipe.array()

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()


def weights_of(model: ir.Model) -> Iterator[Weight]:
    """Weights are always initializers of the main graph, which every subgraph can see."""
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, Weight):
            yield value.const_value


def token_of(tensor: onnx.TensorProto) -> str | None:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), None)


def placeholder(name: str, recipe: Recipe, token: str) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, data_type=ir.DataType.from_numpy(recipe.dtype).value, dims=recipe.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=token)
    return tensor


@dataclass
class Skeleton:
    """A model's protobuf message, with tokens where the weights would be, for tools that take messages."""

    proto: onnx.ModelProto
    recipes: dict[str, Recipe]

    @classmethod
    def of(cls, model: ir.Model) -> Skeleton:
        return cls(ir.to_proto(model), {str(weight.location): weight.recipe for weight in weights_of(model)})

    def to_model(self) -> ir.Model:
        model = ir.from_proto(self.proto)
        for graph in list(model.graphs()):
            for name, value in list(graph.initializers.items()):
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = Weight(self.recipes[str(value.const_value.location)], name, value.const_value)
        return model

    def with_weights_as_inputs(self) -> onnx.ModelProto:
        """A model that a runtime can load, and optimize, without any weight."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        graph = proto.graph
        declared = {value.name for value in graph.input}
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if token_of(tensor):
                if tensor.name not in declared:
                    graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                del graph.initializer[index]
        return proto
