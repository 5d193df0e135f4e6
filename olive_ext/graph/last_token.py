"""Picks each sequence's last token right after the last attention, since no later node looks at the others."""

import onnx_ir as ir

from olive_ext.formats.spec import IN_PLACE
from olive_ext.graph.emit import Emitter, operator_of, prune
from olive_ext.graph.fuse import SKIP_NORM

PICK, PICK_SCOPE = "GatherElements", "/lm_head"
"""What a pick is known by. A model is scored at every position by leaving its picks out."""


def is_pick(node: ir.Node) -> bool:
    return node.op_type == PICK and (node.name or "").startswith(f"{PICK_SCOPE}/")


def _adding_norm(value: ir.Value | None) -> ir.Node | None:
    """The fused norm that makes `value`, if it adds an update to the stream."""
    node = value.producer() if value is not None else None
    return (
        node if node is not None and operator_of(node) == SKIP_NORM and node.inputs[0] is not node.inputs[1] else None
    )


def pick_early(model: ir.Model, *, splittable: bool) -> None:
    """A prompt then runs through the last layer's MLP as one token. Only the builder's plain ending is changed."""
    graph = model.graph
    pick = next(filter(is_pick, graph), None)
    final = _adding_norm(pick.inputs[0]) if pick else None
    norm = _adding_norm(final.inputs[0]) if final else None
    if pick is None or norm is None or pick.inputs[0] is None or (places := pick.inputs[1]) is None:
        return
    if IN_PLACE not in model.metadata_props:  # there the places are worked out from the final norm's result
        return
    if len(pick.inputs[0].uses()) > 1:  # every position's state is an output too
        return
    e = Emitter(graph).before(norm)
    e.scope = PICK_SCOPE
    if splittable:  # by way of the attention's output, so that a split keeps the stream's pick in the last layer
        places = e("Expand", places, e("Concat", [1, 1], e("Gather", e("Shape", norm.inputs[1]), [2]), axis=0))
    for index in (0, 1):
        norm.replace_input_with(index, e(PICK, norm.inputs[index], places, axis=1))
    pick.outputs[0].replace_all_uses_with(pick.inputs[0])
    prune(graph)
    graph.sort()
