"""Reads any ONNX file into a graph and recipes, leaving the weights on disk wherever they are stored."""

import functools
from collections.abc import Callable

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as ir_passes

from olive_ext.common.documents import explain_impostor
from olive_ext.errors import OliveExtError
from olive_ext.formats import wire
from olive_ext.weights.blob import Blob
from olive_ext.weights.recipe import InMemory, Recipe, Stored
from olive_ext.weights.skeleton import SMALL_TENSOR, Weight
from olive_ext.weights.values import Finite

_THIS_FILE = "#"
# Other float tensors may be masks, where infinity is meant.
_TAKE_LEARNED_WEIGHTS = ("MatMul", "Gemm", "Conv", "Gather", "Transpose", "Attention", "MatMulNBits")
_HELD_AS_RECIPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _refer(offset: int, length: int) -> bytes:
    reference = onnx.TensorProto()
    for key, value in (("location", _THIS_FILE), ("offset", offset), ("length", length)):
        reference.external_data.add(key=key, value=str(value))
    return reference.SerializeToString()


def _parse(blob: Blob) -> onnx.ModelProto:
    explain_impostor(blob.read(256), blob.name)
    try:
        with blob.open() as file:
            proto = onnx.ModelProto.FromString(wire.without_large_data(file, blob.size, SMALL_TENSOR, _refer))
        if not proto.graph.output:
            raise ValueError("it has no graph")
    except (ValueError, DecodeError) as error:
        raise OliveExtError(f"{blob.name} is not a whole ONNX model: {error}. Copy or export it again.") from None

    def mark_external(holder: onnx.GraphProto | onnx.FunctionProto) -> None:
        tensors = list(getattr(holder, "initializer", ()))
        for attribute in (attribute for node in holder.node for attribute in node.attribute):
            tensors.append(attribute.t)
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                mark_external(inner)
        for tensor in tensors:
            if any(entry.value == _THIS_FILE for entry in tensor.external_data):
                tensor.data_location = onnx.TensorProto.EXTERNAL

    mark_external(proto.graph)
    for function in proto.functions:
        mark_external(function)
    return proto


def read_model(blob: Blob, sibling: Callable[[str], Blob]) -> ir.Model:
    """The model in `blob`. `sibling` finds the data files that it names."""
    model = ir.from_proto(_parse(blob))
    if model.functions:
        ir_passes.InlinePass()(model)

    @functools.cache
    def locate(location: str) -> Blob:
        if location == _THIS_FILE:
            return blob
        found = sibling(location)
        if found.size < SMALL_TENSOR or found.path:
            explain_impostor(found.read(256), found.name)
        return found

    def adopt(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if tensor.length not in (None, tensor.nbytes):
            raise OliveExtError(
                f"{blob.name}: '{name}' has {tensor.length} bytes, but its shape needs {tensor.nbytes}. "
                "Export the model again."
            )
        source, offset = locate(str(tensor.location)), tensor.offset or 0
        if tensor.dtype.bitwidth < 8:
            packed = Stored(source, offset, ir.DataType.UINT8.numpy(), (tensor.nbytes,), name)
            return Weight(packed, name, like=tensor)
        recipe: Recipe = Stored(source, offset, tensor.dtype.numpy(), tuple(tensor.shape.numpy()), name)
        return Weight(recipe, name) if recipe.nbytes >= SMALL_TENSOR else ir.Tensor(recipe.array(), name=name)

    for graph in model.graphs():
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            value.const_value = adopt(value.const_value, name)
    for node in list(model.graph.all_nodes()):
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                tensor = adopt(attribute.as_tensor(), node.outputs[0].name or "")
                if isinstance(tensor, Weight) and node.op_type != "Constant":
                    tensor = ir.Tensor(tensor.numpy())
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)
    gather_weights(model)
    for name, value in model.graph.initializers.items():
        learned = any(node.op_type in _TAKE_LEARNED_WEIGHTS for node in value.consumers())
        if learned and isinstance(value.const_value, Weight) and value.const_value.dtype in _HELD_AS_RECIPES:
            value.const_value = Weight(Finite(value.const_value.recipe), name)
    return model


def gather_weights(model: ir.Model) -> None:
    """Make every weight an initializer of the main graph, under a name of its own."""
    main = model.graph
    for name, value in (item for graph in model.graphs() for item in graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and not isinstance(tensor, Weight) and tensor.dtype in _HELD_AS_RECIPES:
            value.const_value = (
                Weight(InMemory(tensor.numpy(), name), name) if tensor.nbytes >= SMALL_TENSOR else tensor
            )
    strays: list[tuple[ir.Value, Weight]] = []
    for graph in list(model.graphs()):
        if graph is not main:
            for name, value in list(graph.initializers.items()):
                if isinstance(value.const_value, Weight):
                    strays.append((graph.initializers.pop(name), value.const_value))
        for node in graph:
            held = node.attributes.get("value") if node.op_type == "Constant" else None
            if held is not None and isinstance(held.value, Weight):
                strays.append((node.outputs[0], held.value))
    # An initializer that is also an input is a default that a caller may override. For a weight it is an export relic.
    main.inputs[:] = [value for value in main.inputs if not isinstance(value.const_value, Weight)]
    taken = {value.name for node in main.all_nodes() for value in (*node.inputs, *node.outputs) if value is not None}
    for index, (old, weight) in enumerate(strays):
        name = f"{old.name}/{index}"
        while name in taken:
            name += "_"
        weight.name = name
        new = ir.Value(name=name, const_value=weight, shape=weight.shape, type=ir.TensorType(weight.dtype))
        main.register_initializer(new)
        constant = old.producer()
        if constant is not None and constant.graph is not None and old.is_graph_output():
            constant.graph.insert_before(constant, forward := ir.node("Identity", [new], name=constant.name))
            forward.outputs[0].name, forward.outputs[0].type = old.name, new.type
            new = forward.outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if constant is not None and constant.graph is not None:
            constant.graph.remove(constant, safe=True)
