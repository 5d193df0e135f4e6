"""Picks each sequence's last token right after the last attention, since no later node looks at the others."""

import onnx_ir as ir

from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, prune

PICK, PICK_SCOPE = "GatherElements", "/lm_head"
"""What a pick is known by. A model is scored at every position by leaving its picks out."""


def is_pick(node: ir.Node) -> bool:
    return node.op_type == PICK and (node.name or "").startswith(f"{PICK_SCOPE}/")


def pick_early(model: ir.Model) -> None:
    """A prompt then runs through the last layer's MLP as one token. Only the builder's plain ending is changed."""
    graph = model.graph
    pick = next(filter(is_pick, graph), None)
    attentions = [node for node in graph if operator_of(node) == f"{MICROSOFT}::GroupQueryAttention"]
    expand = pick.inputs[1].producer() if pick and pick.inputs[1] else None
    if pick is None or expand is None or expand.op_type != "Expand" or not attentions:
        return
    # The attention's output goes through its projection, and meets the residual stream in a fused norm.
    (mixed, *_), update = attentions[-1].outputs, attentions[-1].outputs[0]
    while len(readers := update.consumers()) == 1 and readers[0].op_type in ("MatMulNBits", "Mul", "Gather"):
        update = readers[0].outputs[0]
    norm = readers[0] if len(readers) == 1 else None
    if norm is None or norm.op_type != "SkipSimplifiedLayerNormalization" or norm.inputs[0] is norm.inputs[1]:
        return
    places = expand.inputs[0]
    assert places is not None and pick.inputs[0] is not None
    e = Emitter(graph)

    def picked(value: ir.Value, like: ir.Value, reader: ir.Node) -> None:
        e.before(reader).scope = PICK_SCOPE
        shape = e("Concat", [1, 1], e("Gather", e("Shape", like), [2]), axis=0)
        reader.replace_input_with(list(reader.inputs).index(value), e(PICK, value, e("Expand", places, shape), axis=1))

    residual = next(value for value in norm.inputs[:2] if value is not update)
    assert residual is not None
    picked(mixed, mixed, mixed.consumers()[0])
    picked(residual, update, norm)  # by way of `update`, so that a split keeps it in the last layer
    pick.outputs[0].replace_all_uses_with(pick.inputs[0])
    prune(graph)
    graph.sort()
