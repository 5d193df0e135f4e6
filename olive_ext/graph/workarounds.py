"""Rewrites valid forms that a provider lacks or gets wrong into equal ones that it gets right."""

from collections.abc import Collection

import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, replace
from olive_ext.graph.fuse import ROTARY
from olive_ext.providers.table import Provider


def _keep_subgraphs_in_floats(model: ir.Model) -> None:
    """With int8 activations, ONNX Runtime 1.24 silently gives wrong results for scales from an outer graph."""
    for node in (node for graph in model.graph.subgraphs() for node in graph):
        if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == 4:
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", 0)


def _is_offset_view(value: ir.Value | None) -> bool:
    maker = value.producer() if value is not None else None
    if value is None or maker is None:
        return False
    if maker.op_type in ("Reshape", "Identity"):
        return _is_offset_view(maker.inputs[0])
    return maker.op_type == "Slice" or (maker.op_type == "Split" and bool(value.index()))


def _copy_before_rotation(model: ir.Model) -> None:
    """Where a Split is a view, DirectML's RotaryEmbedding loses the view's offset and rotates other numbers."""
    e = Emitter(model.graph)
    for node in [node for node in model.graph.all_nodes() if operator_of(node) == ROTARY]:
        if _is_offset_view(x := node.inputs[0]):
            node.replace_input_with(0, e.before(node)("Max", x, x))


def _infers_a_size(shape: ir.Value | None) -> bool:
    if shape is not None and (tensor := ir.convenience.get_const_tensor(shape)) is not None:
        return bool((tensor.numpy() == -1).any())
    maker = shape.producer() if shape is not None else None
    return maker is not None and maker.op_type == "Concat" and any(map(_infers_a_size, maker.inputs))


def _drop_allowzero(model: ir.Model) -> None:
    """A shape with a -1 may hold no zero, so the attribute says nothing there. torch's exporter always sets it."""
    for node in model.graph.all_nodes():
        if node.op_type == "Reshape" and node.attributes.get_int("allowzero") and _infers_a_size(node.inputs[1]):
            del node.attributes["allowzero"]


def _respell_activations(model: ir.Model, available: Collection[str]) -> None:
    """The standard's newer activations, in the operators that came before them."""
    missing = {"Gelu", "Mish", "HardSwish"}.difference(available)
    nodes = [node for node in model.graph.all_nodes() if operator_of(node) in missing]
    if not nodes:
        return
    e = Emitter(model.graph)
    for node in nodes:
        x = node.inputs[0]
        e.before(node)
        if node.op_type == "Gelu":
            y = e(f"{MICROSOFT}::{'FastGelu' if node.attributes.get_string('approximate') == 'tanh' else 'Gelu'}", x)
        else:
            y = e("Mul", x, e("Tanh", e("Softplus", x)) if node.op_type == "Mish" else e("HardSigmoid", x, alpha=1 / 6))
        replace(node.outputs[0], y)
        e.graph.remove(node, safe=True)


def _respell_logic(model: ir.Model) -> None:
    """WebGPU reuses one compiled And or Or for operands that broadcast differently. Its arithmetic is right."""
    nodes = [node for node in model.graph.all_nodes() if operator_of(node) in ("And", "Or")]
    if not nodes:
        return
    e = Emitter(model.graph)
    for node in nodes:
        numbers = [e.before(node).cast(value, ir.DataType.INT32) for value in node.inputs if value is not None]
        replace(node.outputs[0], e.cast(e("Mul" if node.op_type == "And" else "Max", *numbers), ir.DataType.BOOL))
        e.graph.remove(node, safe=True)


def avoid_provider_bugs(model: ir.Model, provider: Provider) -> None:
    if provider.operators is not None:
        _respell_activations(model, provider.operators)
    if not provider.logic:
        _respell_logic(model)
    _keep_subgraphs_in_floats(model)
    if provider.free_split:
        _copy_before_rotation(model)
    if not provider.infers_with_allowzero:
        _drop_allowzero(model)
