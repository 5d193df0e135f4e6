"""Lets a provider that may capture a decoding step do so, by working out on the device what came from shapes.

A replayed step copies nothing between the host and the device, and ONNX Runtime reads shapes on the host.
"""

import numpy as np
import onnx_ir as ir

from olive_ext.formats.derive import role_of
from olive_ext.formats.spec import CAPTURABLE, IN_PLACE
from olive_ext.graph.emit import Emitter, prune
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.last_token import is_pick
from olive_ext.providers.table import Provider

_INT32, _ATTENTION = ir.DataType.INT32, "GroupQueryAttention"
_LENGTHS = 5
"""The first of GroupQueryAttention's two inputs with lengths."""


def _count_on_device(graph: ir.Graph, hidden: int) -> None:
    e, inputs = Emitter(graph).before(graph[0]), {role_of(value.name): value for value in graph.inputs}
    e.scope = "/model/shared"
    filled = e("ReduceSum", e.cast(inputs["mask"], _INT32), [1], keepdims=0)
    lengths = e("Sub", filled, np.array(1, np.int32)), e("ReduceMax", filled, keepdims=0)
    given = e("ReduceSum", e.cast(e("Equal", inputs["tokens"], inputs["tokens"]), _INT32), [1], keepdims=0)
    places = e("Sub", e("Reshape", e("Min", filled, given), [-1, 1, 1]), np.ones(hidden, np.int32))
    for node in graph:
        if is_pick(node):
            node.replace_input_with(1, places)
        for index, value in enumerate(lengths if node.op_type == _ATTENTION else (), _LENGTHS):
            node.replace_input_with(index, value)
        if node.op_type == "ReduceMax" and node.inputs[0] is inputs.get("positions"):  # which exists only for int32
            largest = e("ReduceMax", e.cast(inputs["positions"], _INT32))
            node.outputs[0].replace_all_uses_with(e.cast(largest, ir.DataType.INT64))
    prune(graph)


def _can_record(graph: ir.Graph, provider: Provider) -> bool:
    constants = set(graph.initializers.values())
    for node in graph:
        if all(value is None or value in constants for value in node.inputs):  # folded when the model is loaded
            constants.update(node.outputs)
        elif node.op_type not in provider.recorded:
            return False
    return True


def for_capture(model: ir.Model, provider: Provider, *, alone: bool) -> ir.Model:
    """The model in the form that can be captured, or as it is if it has none."""
    section = recorded_decoder(model)
    model.metadata_props.pop(CAPTURABLE, None)
    if not (provider.recorded and alone and section and IN_PLACE in model.metadata_props):
        return model
    trial = model.clone()
    _count_on_device(trial.graph, section["decoder"]["hidden_size"])
    if not _can_record(trial.graph, provider):
        return model
    trial.metadata_props[CAPTURABLE] = "1"
    return trial
