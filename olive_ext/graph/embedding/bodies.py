"""Makes a decoder, or an exported model, into a graph from padded texts to the last state of each token."""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir import DataType, Value

from olive_ext.description import Decoder
from olive_ext.graph import blocks
from olive_ext.graph.blocks import length, steps
from olive_ext.graph.decoder import build_decoder
from olive_ext.graph.embedding.modules import TOKEN_AXES, has_exact_attention, set_result, token_input
from olive_ext.graph.emit import MICROSOFT, Emitter, prune, replace
from olive_ext.graph.fuse import fuse, fuses_attention
from olive_ext.graph.genai import record_decoder
from olive_ext.graph.match import match
from olive_ext.graph.modules import POSITIONS
from olive_ext.providers.table import Provider
from olive_ext.weights.recipe import Recipe


def _compute_input(graph: ir.Graph, name: str, make: Callable[[Emitter, Value], Value]) -> None:
    """Replaces that input, if there is one, by what `make` emits from the tokens."""
    for value in [value for value in graph.inputs if value.name == name]:
        e, tokens = Emitter(graph).before(graph[0]), token_input(graph, "input_ids")
        value.replace_all_uses_with(e("Expand", make(e, tokens), e("Shape", tokens)))
        graph.inputs.remove(value)


def _attend_without_cache(graph: ir.Graph, provider: Provider, *, half: bool) -> None:
    """GroupQueryAttention needs no mask, since padding follows a text, and so no memory for a long text's scores."""
    e, tokens = Emitter(graph), token_input(graph, "input_ids")

    def lengths() -> list[Value]:
        total = length(e, tokens)
        last = e("Expand", e("Sub", total, 1), e("Shape", tokens, end=1))
        return [e.cast(size, DataType.INT32) for size in (last, total)]

    for node in list(graph):
        if not isinstance(block := blocks.block_of(node), blocks.Attention) or not (found := match(block, node)):
            continue
        if provider.separate_past and fuses_attention(block, provider, half) and not (block.has_sinks or block.borrows):
            fused = e.before(node).node(
                f"{MICROSOFT}::GroupQueryAttention",
                *(*found.operands[:3], None, None, *e.shared("lengths", lengths)),
                outputs=(True,) * 3,
                num_heads=block.heads,
                kv_num_heads=block.kv_heads,
                scale=block.scale,
                local_window_size=block.window,
                softcap=block.cap,
            )
            replace(found.results[0], fused.outputs[0])
    prune(graph)


def decoder_body(decoder: Decoder, weights: Mapping[str, Recipe], provider: Provider, *, half: bool) -> ir.Model:
    """In float32, fused as it must be to run in float16 if `half`."""
    model = build_decoder(
        decoder, weights, has_past=False, all_logits=True, prefix=False, dense_experts=not provider.experts
    )
    graph = model.graph
    last_norm = next(node for node in reversed(graph) if isinstance(blocks.block_of(node), blocks.Norm))
    result = Emitter(graph)("Identity", last_norm.outputs[0])
    set_result(graph, result, "last_hidden_state", (*TOKEN_AXES, decoder.hidden))
    prune(graph)
    token_input(graph, "attention_mask").shape = ir.Shape(TOKEN_AXES)
    unfused: set[type] = set() if has_exact_attention(provider) else {blocks.Attention}
    if not unfused:
        _attend_without_cache(graph, provider, half=half)
    record_decoder(model, decoder, {})  # for the fuser alone: it is no model for GenAI
    fuse(model, provider, half=half, in_place=False, skip=unfused)
    model.metadata_props.clear()
    _compute_input(graph, POSITIONS, lambda e, tokens: steps(e, length(e, tokens)))
    return model


def exported_body(model: ir.Model) -> ir.Model:
    graph = model.graph
    graph.outputs[:] = [value for value in graph.outputs if value.name == "last_hidden_state"]
    _compute_input(graph, "token_type_ids", lambda e, _: e("Identity", 0))
    prune(graph)
    return model
