"""Checks a model against its provider's limits, onnx's checker and ONNX Runtime's loader, without its weights."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.derive import subgraphs
from olive_ext.formats.spec import IN_PLACE
from olive_ext.graph.emit import MICROSOFT, operator_of
from olive_ext.graph.placement import capture_faults
from olive_ext.graph.types import infer_types
from olive_ext.providers.releases import needs_of, require_runtime
from olive_ext.providers.table import CPU, Provider
from olive_ext.weights.skeleton import Skeleton

_MAX_IR_VERSION = 13
_RUNTIME_ONLY = ("SimplifiedLayerNormalization", "LayerNormalization")
_MASKS = {f"{MICROSOFT}::Attention": 3, f"{MICROSOFT}::MultiHeadAttention": 4}


def _has_input(node: ir.Node, index: int) -> bool:
    return len(node.inputs) > index and node.inputs[index] is not None


def _attention_faults(node: ir.Node, provider: Provider) -> Iterator[str]:
    setting = node.attributes.get_int
    if not provider.rotates_in_attention and setting("do_rotary"):
        yield "ignores do_rotary"
    if not provider.attention_bias and _has_input(node, 10):
        yield "ignores attention_bias"
    if not provider.attention_positions and _has_input(node, 9):
        yield "ignores position_ids"
    if not provider.separate_past:
        past = node.inputs[3]
        if past is None or not past.is_graph_input() or len(node.outputs) < 2 or not node.outputs[1].is_graph_output():
            yield "needs past and present to be the model's own input and output, in one buffer"
    if not provider.packed_qkv and not _has_input(node, 1):
        yield "needs separate Q, K and V"
    if not provider.windows and (setting("local_window_size") or -1) > 0:
        yield "ignores local_window_size"
    if not provider.soft_caps and node.attributes.get_float("softcap"):
        yield "ignores softcap"
    if not provider.float32_attention and node.outputs[0].dtype == DataType.FLOAT:
        yield "has no float32 kernel"


def _quantized_faults(node: ir.Node, provider: Provider) -> Iterator[str]:
    width, bits, block = (node.attributes.get_int(name) or 4 for name in ("K", "bits", "block_size"))
    if block > 256:
        yield "gives wrong results for blocks over 256"
    if provider.is_gpu and _has_input(node, 5):
        yield "takes no bias"
    if not provider.group_indices:
        if _has_input(node, 4):
            yield "takes no g_idx"
        if len(node.inputs) > 3 and (given := node.inputs[3]) is not None and given.dtype != DataType.UINT8:
            yield "takes no zero points in floats"
    if provider.paired_blocks:
        zeros = node.inputs[3] if len(node.inputs) > 3 else None
        if bits not in (4, 8):
            yield "needs 4 or 8 bits"
        elif width % (2 * block):
            yield "needs K to be an even number of whole blocks"
        if zeros is None or zeros.dtype != DataType.UINT8:
            yield "needs packed uint8 zero points"


def _node_faults(node: ir.Node, provider: Provider, opset: int) -> Iterator[str]:
    operator = operator_of(node)
    if provider.operators is not None and operator != "Constant":
        data = node.inputs[int(operator == "Where")] if node.inputs else None
        if operator not in provider.operators:
            yield "does not exist"
        elif opset > provider.last_opsets.get(operator, opset):
            yield f"exists only up to opset {provider.last_opsets[operator]}"
        elif data is not None and data.dtype is not None and data.dtype.name not in provider.operators[operator]:
            yield f"does not take {data.dtype}"
        if operator == f"{MICROSOFT}::MultiHeadAttention" and node.attributes.get_int("unidirectional"):
            yield "ignores unidirectional"
        if node.op_type.endswith("SimplifiedLayerNormalization") and any(value.name for value in node.outputs[1:3]):
            yield "gives no statistics"
    if operator == f"{MICROSOFT}::GroupQueryAttention":
        yield from _attention_faults(node, provider)
    elif not provider.padding_masks and operator in _MASKS and _has_input(node, _MASKS[operator]):
        yield "takes no mask of padding"
    elif operator == f"{MICROSOFT}::MatMulNBits":
        yield from _quantized_faults(node, provider)


def provider_faults(model: ir.Model, provider: Provider) -> list[str]:
    infer_types(model)
    faults: dict[str, list[str]] = {}
    opset = model.opset_imports.get("", 0)
    of_nodes = [(node, fault) for node in model.graph.all_nodes() for fault in _node_faults(node, provider, opset)]
    if provider.captures and IN_PLACE in model.metadata_props:
        of_nodes += capture_faults(model)
    for node, fault in of_nodes:
        faults.setdefault(f"{node.op_type} {fault}", []).append(node.name or "unnamed")
    found = [f"{fault} ({some(names, 1)})" for fault, names in faults.items()]
    if opset > provider.max_opset:
        found.append(f"opset {opset} is above {provider.max_opset}")
    for name, value in model.graph.initializers.items():
        if provider.max_elements and value.const_value is not None and value.const_value.size > provider.max_elements:
            found.append(f"'{name}' has more than {provider.max_elements} elements")
    return found


def _check_structure(proto: onnx.ModelProto) -> None:
    # A stock pass leaves these in the standard domain, where ONNX Runtime knows them and onnx may not.
    strangers = [n for g in subgraphs(proto.graph) for n in g.node if not n.domain and n.op_type in _RUNTIME_ONLY]
    for node in strangers:
        node.domain = "runtime"
    proto.opset_import.add(domain="runtime", version=1)
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise OliveExtError(f"The model is not valid ONNX: {error}") from None
    del proto.opset_import[-1]
    for node in strangers:
        node.domain = ""


def _check_loads(proto: onnx.ModelProto, provider: Provider) -> None:
    runtime = import_onnxruntime()
    if runtime is None:
        return
    nodes = (node for graph in subgraphs(proto.graph) for node in graph.node)
    require_runtime(needs_of(nodes), provider, runtime.__version__)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        runtime.InferenceSession(proto.SerializeToString(), options, providers=[CPU.name])
    except Exception as error:  # ONNX Runtime's errors have no common base
        # The CPU provider stands in for a GPU's here, and lacks some of its kernels.
        if not (provider.is_gpu and "NOT_IMPLEMENTED" in str(error)):
            raise OliveExtError(f"ONNX Runtime cannot load the model: {error}") from None


def checked_skeleton(model: ir.Model, provider: Provider, *, final: bool) -> Skeleton:
    """The model's skeleton. A `final` one must suit the provider; one that a later pass will change need not yet."""
    model.ir_version = min(max(model.ir_version, 4), _MAX_IR_VERSION)
    if final and (faults := provider_faults(model, provider)):
        raise OliveExtError(
            f"The model would not run correctly on {provider.title}, where {'; '.join(faults)}. "
            "Build for another provider or at another opset. If a stock pass made those nodes, use its streaming twin."
        )
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is None and not value.is_graph_output():
                value.type = None  # a type alone is no use to a runtime
    skeleton = Skeleton.of(model)
    if final:
        proto = skeleton.with_weights_as_inputs()
        _check_structure(proto)
        _check_loads(proto, provider)
    return skeleton
