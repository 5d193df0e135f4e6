"""Converts any graph between float32 and float16, subgraphs included, leaving in float32 what would not survive."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value
from onnx_ir.passes import common as ir_passes

from olive_ext.graph.blocks import MASKED
from olive_ext.graph.emit import WIDE, Emitter, operator_of, prune, recipe_of, subgraphs_of
from olive_ext.graph.overflow import widen_stream
from olive_ext.graph.recurrent import DELTA_STATE
from olive_ext.graph.types import FLOATS, infer_types
from olive_ext.weights.arrays import FLOAT16_MAX
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.values import cast

_SMALLEST_HALF = 2.0**-24
_SHAPE_READERS = ("Shape", "Size")
# ONNX Runtime's kernels read these as float32 whatever the type of the data.
_FLOAT32_INPUTS = {"GroupNorm": (1, 2), "SkipGroupNorm": (1, 2)}


@dataclass(frozen=True)
class HalfPolicy:
    keeps_io: Callable[[str], bool] = lambda _: False
    """Whether the named input or output stays float32."""
    float32_ops: Collection[str] = ()
    float32_nodes: Collection[str] = ()
    float16_inputs: Mapping[str, Collection[int]] = field(default_factory=dict)
    guard: bool = True
    """Whether to keep the builder's residual stream in float32, and give its projections headroom."""


def _scalar(value: Value | None) -> float | None:
    tensor = value.const_value if value is not None else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 and tensor.dtype in FLOATS else None


def _is_float(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in FLOATS


class _Converter:
    def __init__(self, model: ir.Model, policy: HalfPolicy | None) -> None:
        """Without a policy, everything becomes float32."""
        self.policy, self.types, self.e = policy, infer_types(model), Emitter(model.graph)
        self.converted: dict[tuple[Value, DataType, ir.Graph | None], Value] = {}
        self.learned = {value for value in model.graph.initializers.values() if recipe_of(value)}
        """The values that depend on weights or on float inputs. The others count positions and build masks."""

    def constant(self, value: Value, dtype: DataType) -> Value:
        assert value.const_value is not None
        name = f"{value.name}:{dtype.short_name()}"
        if (number := _scalar(value)) is not None and not recipe_of(value):
            if self.policy and number < -FLOAT16_MAX:
                number = MASKED
            elif dtype == DataType.FLOAT16 and 0 < abs(number) < _SMALLEST_HALF:
                number = np.copysign(_SMALLEST_HALF, number)
            elif dtype == value.dtype:
                return value
            return self.e.initializer(name, np.full(value.const_value.shape.numpy(), number, dtype.numpy()))
        if dtype == value.dtype:
            return value
        if recipe := recipe_of(value):
            return self.e.initializer(name, cast(recipe, dtype.numpy()))
        return self.e.initializer(name, cast(InMemory(value.const_value.numpy(), value.name), dtype.numpy()).array())

    def as_type(self, value: Value, dtype: DataType) -> Value:
        constant = value.is_initializer() and not value.is_graph_input()
        if value.dtype == dtype and not constant:
            return value
        key = value, dtype, None if constant else self.e.graph
        if key not in self.converted:
            self.converted[key] = self.constant(value, dtype) if constant else self.e.cast(value, dtype)
            if value in self.learned:
                self.learned.add(self.converted[key])
        return self.converted[key]

    def type_for(self, node: ir.Node, learned: bool) -> DataType:
        policy = self.policy
        if policy is None or not learned or node.op_type in policy.float32_ops or node.name in policy.float32_nodes:
            return DataType.FLOAT
        # Without the guard only fused norms narrow: an unfused one squares its input.
        if WIDE in node.metadata_props and (policy.guard or not node.domain or node.op_type == "LinearAttention"):
            return DataType.FLOAT
        if any(value is not None and not isinstance(value.type, ir.TensorType) for value in node.inputs):
            return DataType.FLOAT
        if any((_scalar(value) or 0) > FLOAT16_MAX for value in node.inputs):
            return DataType.FLOAT
        first = next((index for index, value in enumerate(node.inputs) if _is_float(value)), None)
        takes_half = first is None or self.types.can_be_half(node, first)
        gives_half = not _is_float(node.outputs[0]) or self.types.can_be_half(node, 0, output=True)
        return DataType.FLOAT16 if takes_half and gives_half else DataType.FLOAT

    def node(self, node: ir.Node) -> None:
        operator, subgraphs = operator_of(node), subgraphs_of(node)
        if operator in _SHAPE_READERS:
            return
        learned = bool(subgraphs) or any(value in self.learned for value in node.inputs)
        if learned:
            self.learned.update(node.outputs)
        source = node.inputs[0] if node.inputs else None
        if operator == "Cast" and source is not None and _is_float(source) and _is_float(node.outputs[0]):
            node.op_type = operator = "Identity"
            node.attributes.clear()
        if operator == "Identity" and source is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)
            return
        dtype = self.type_for(node, learned)
        forced = self.policy.float16_inputs.get(node.op_type, ()) if self.policy else ()
        self.e.before(node)
        for index, value in enumerate(node.inputs):
            if value is not None and _is_float(value) and operator != "Cast":
                free = self.types.can_be_half(node, index) and index not in _FLOAT32_INPUTS.get(node.op_type, ())
                node.replace_input_with(
                    index, self.as_type(value, dtype if free or index in forced else DataType.FLOAT)
                )
        for subgraph in subgraphs:
            self.graph(subgraph, lambda _: dtype)
        if node.outputs and _is_float(node.outputs[0]):
            self.retarget(node, dtype)
        for index, value in enumerate(node.outputs):
            if _is_float(value):
                wide = not self.types.can_be_half(node, index, output=True)
                value.type = ir.TensorType(DataType.FLOAT if wide else dtype)

    def retarget(self, node: ir.Node, dtype: DataType) -> None:
        """Change the attribute that names the type of the node's result."""
        for name in ("to", "dtype", "output_dtype"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64(name, dtype.value)
        if operator_of(node) == "ConstantOfShape":
            fill = node.attributes["value"].as_tensor().numpy().item() if "value" in node.attributes else 0.0
            fill = MASKED if self.policy and fill < -FLOAT16_MAX else fill
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(np.array([fill], dtype.numpy())))

    def graph(self, graph: ir.Graph, io_type: Callable[[str], DataType]) -> None:
        for value in graph.inputs:
            if _is_float(value) and not value.is_initializer():
                value.type = ir.TensorType(io_type(value.name or ""))
                self.learned.add(value)
        for node in list(graph):
            self.node(node)
        for index, value in enumerate(list(graph.outputs)):
            name = value.name or ""
            if _is_float(value) and value.dtype != io_type(name):
                graph.outputs[index] = result = self.e.at_end(graph).cast(value, io_type(name))
                result.shape = value.shape
                if not value.is_graph_input():
                    value.name, result.name = result.name, name


def _convert(model: ir.Model, policy: HalfPolicy | None) -> None:
    def io_type(name: str) -> DataType:
        is_wide = name.endswith(f".{DELTA_STATE}") or not policy or policy.keeps_io(name)
        return DataType.FLOAT if is_wide else DataType.FLOAT16

    lift_constants(model)
    converter = _Converter(model, policy)
    converter.graph(model.graph, io_type)
    prune(model.graph)
    for (old, _, _), new in converter.converted.items():
        if new.is_initializer() and old.graph is None and old.name not in model.graph.initializers and recipe_of(new):
            new.name = old.name


def lift_constants(model: ir.Model) -> None:
    if any(operator_of(node) == "Constant" for node in model.graph.all_nodes()):
        ir_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def to_float16(model: ir.Model, policy: HalfPolicy) -> None:
    if policy.guard:
        widen_stream(model)
    _convert(model, policy)


def to_float32(model: ir.Model) -> None:
    _convert(model, None)


def is_float16(model: ir.Model) -> bool:
    """Whether the model computes in float16, judging by its weights."""
    return any(recipe_of(value) and value.dtype == DataType.FLOAT16 for value in model.graph.initializers.values())
