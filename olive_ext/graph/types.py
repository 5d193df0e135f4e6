"""The element type of every value, in graphs that onnx's own inference cannot get through for their fused nodes."""

import functools

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from olive_ext.graph.emit import MICROSOFT, operator_of, subgraphs_of

FLOATS = (DataType.FLOAT, DataType.FLOAT16)

# ONNX Runtime's operators that take float16. Their outputs have the type of their first float input, except these.
_FUSED = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding", "RelativePositionBias"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "EmbedLayerNormalization", "GroupNorm"),
    *("Gelu", "FastGelu", "QuickGelu", "BiasGelu", "BiasSplitGelu", "BiasAdd", "BiasSoftmax", "SkipGroupNorm"),
    *("MatMulNBits", "FusedMatMul", "GemmFastGelu", "GatherBlockQuantized", "NhwcConv", "GatedRelativePositionBias"),
    *("MoE", "QMoE", "LinearAttention", "CausalConvWithState"),
}
_FIXED_OUTPUTS = {
    ("EmbedLayerNormalization", 1): DataType.INT32,
    **{
        (f"{prefix}LayerNormalization", index): DataType.FLOAT
        for prefix in ("", "Skip", "Simplified", "SkipSimplified")
        for index in (1, 2)
    },
}


@functools.cache
def _schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def _formal(op_type: str, domain: str, opset: int, output: bool, index: int) -> tuple[str, frozenset[str]]:
    """The name of a parameter's type, and the types that it allows."""
    schema = _schema(op_type, domain, opset)
    assert schema is not None
    formals = schema.outputs if output else schema.inputs
    formal = formals[min(index, len(formals) - 1)]
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return formal.type_str, frozenset(allowed.get(formal.type_str, [formal.type_str]))


class Types:
    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports

    def _key(self, node: ir.Node) -> tuple[str, str, int] | None:
        key = node.op_type, node.domain, self._opsets.get(node.domain, 1)
        return key if _schema(*key) else None

    def _is_fused(self, node: ir.Node) -> bool:
        return node.op_type in _FUSED if node.domain == MICROSOFT else node.op_type.endswith("LayerNormalization")

    def can_be_half(self, node: ir.Node, index: int, *, output: bool = False) -> bool:
        """Whether that input or output of the node may be float16."""
        if output and (node.op_type, index) in _FIXED_OUTPUTS:
            return False
        if key := self._key(node):
            return "tensor(float16)" in _formal(*key, output, index)[1]
        return self._is_fused(node)

    def _output(self, node: ir.Node, index: int) -> DataType | None:
        operator, attributes = operator_of(node), node.attributes
        inputs = [(place, value.dtype) for place, value in enumerate(node.inputs) if value is not None]
        if (node.op_type, index) in _FIXED_OUTPUTS:
            return _FIXED_OUTPUTS[node.op_type, index]
        if operator == "Cast" or "dtype" in attributes:
            return DataType(attributes["to" if operator == "Cast" else "dtype"].as_int())
        if operator in ("Constant", "ConstantOfShape"):
            name = next(iter(attributes), "value_float")
            kinds = {"value_float": DataType.FLOAT, "value_int": DataType.INT64}
            return attributes[name].as_tensor().dtype if name == "value" else kinds.get(name.removesuffix("s"))
        if operator in ("If", "Loop", "Scan"):
            return subgraphs_of(node)[0].outputs[index + (operator == "Loop")].dtype
        if operator == "DequantizeLinear":
            return inputs[1][1]
        if key := self._key(node):
            name, allowed = _formal(*key, True, index)
            if len(allowed) == 1 and (only := next(iter(allowed))).startswith("tensor("):
                return DataType[only[7:-1].upper()]
            return next((dtype for place, dtype in inputs if dtype and _formal(*key, False, place)[0] == name), None)
        return next((dtype for _, dtype in inputs if dtype in FLOATS), None) if self._is_fused(node) else None

    def infer(self, graph: ir.Graph) -> None:
        """Fill in the missing types. Those of unknown operators stay missing."""
        for value in graph.initializers.values():
            if value.type is None and value.const_value is not None:
                value.dtype = value.const_value.dtype
        for node in graph:
            for subgraph in subgraphs_of(node):
                self.infer(subgraph)
            for index, value in enumerate(node.outputs):
                if value.type is None and value.name and (dtype := self._output(node, index)):
                    value.dtype = dtype


def infer_types(model: ir.Model) -> Types:
    types = Types(model)
    types.infer(model.graph)
    return types
