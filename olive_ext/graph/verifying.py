"""Lets the runtime ask a graph that picks its last token for the logits of the last few, which verify a draft.

The picks go back by a constant of zero, which every other runtime folds away. Ours declares it as an input on loading.
"""

import numpy as np
import onnx_ir as ir

from olive_ext.formats.derive import is_recurrent, role_of
from olive_ext.formats.spec import IN_PLACE, LOGIT_OFFSETS
from olive_ext.graph.emit import Emitter
from olive_ext.graph.last_token import is_pick
from olive_ext.providers.table import Provider


def _forget_shapes_after(graph: ir.Graph, start: ir.Value) -> None:
    """They say that there is one position, and ONNX Runtime would share buffers on their word."""
    later = {start}
    for node in graph:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
    for value in later - {start, *graph.outputs}:
        value.shape = None


def allow_verifying(model: ir.Model, provider: Provider) -> None:
    graph = model.graph
    picks = list(filter(is_pick, graph))
    rewinds = IN_PLACE in model.metadata_props and not any(is_recurrent(value.name) for value in graph.inputs)
    if not (picks and rewinds and provider.chunked_prefill):
        return
    places = picks[0].inputs[1]
    if places is None or any(pick.inputs[1] is not places for pick in picks):
        return
    if LOGIT_OFFSETS in graph.initializers or [role_of(value.name) for value in graph.outputs].count("logits") != 1:
        return
    e = Emitter(graph).before(picks[0])
    offsets = e.initializer(LOGIT_OFFSETS, np.zeros((1, 1, 1), np.int32))
    moved = e("Sub", e.cast(places, ir.DataType.INT32), offsets)
    for pick in picks:
        pick.replace_input_with(1, moved)
    _forget_shapes_after(graph, offsets)
