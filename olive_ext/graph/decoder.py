"""Builds a decoder's float32 graph, in standard operators, from its description."""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir
from onnx_ir import Value

from olive_ext import __version__
from olive_ext.description import EMBEDDING, HEAD, Decoder, LayerEmbeddings
from olive_ext.formats.spec import INPUTS_EMBEDS
from olive_ext.graph.blocks import LastToken, length, soft_cap, steps
from olive_ext.graph.emit import WIDE
from olive_ext.graph.mixers import mix
from olive_ext.graph.mlps import feed_forward
from olive_ext.graph.modules import Modules, Shape, activate, declare
from olive_ext.weights.layout import Window
from olive_ext.weights.recipe import Recipe, bands

OPSET, IR_VERSION = 21, 10
_LAYER_INPUT_HEADROOM = 16
_LARGEST_TABLE = 10**9
"""In elements, so that it fits a GPU's buffer. Each further table costs another sweep through the stored one."""


class _Builder(Modules):
    def add(self, module: str, stream: Value, update: Value) -> Value:
        with self.enter(module).marked(WIDE):
            return self.e("Add", stream, self.scaled(update, self.decoder.residual_scale))

    def layer_inputs(self, kind: LayerEmbeddings, stream: Value) -> Value:
        """Every layer's embedding, side by side, mixed with a projection of the main one."""
        name, count = "model.embed_tokens_per_layer", len(self.decoder.layers)
        e, whole = self.enter(name), self.weights[f"{name}.weight"]
        found: list[Value] = []
        for columns in bands(range(whole.width), max(_LARGEST_TABLE // (kind.vocab * kind.width), 1) * kind.width):
            self.weights[part := f"{name}.{len(found)}.weight"] = Window(whole, range(whole.height), columns)
            found.append(e("Gather", self.weight(part), self.tokens))
        own = self.scaled(found[0] if len(found) == 1 else e("Concat", *found, axis=2), kind.width**0.5)
        projected = self.linear("model.per_layer_model_projection", self.scaled(stream, self.decoder.hidden**-0.5))
        projected = self.norm_by_head("model.per_layer_projection_norm", projected, count)
        return self.scaled(e("Add", projected, own), 0.5**0.5)

    def add_layer_input(self, index: int, kind: LayerEmbeddings, stream: Value, inputs: Value) -> Value:
        module, e = f"model.layers.{index}", self.e
        gate = activate(e, kind.activation, self.linear(f"{module}.per_layer_input_gate", stream))
        own = e("Slice", inputs, [index * kind.width], [(index + 1) * kind.width], [2])
        update = self.linear(f"{module}.per_layer_projection", e("Mul", gate, own), _LAYER_INPUT_HEADROOM)
        return self.add(module, stream, self.norm(f"{module}.post_per_layer_input_norm", update))

    def layer(self, index: int, stream: Value, layer_inputs: Value | None) -> Value:
        decoder, module = self.decoder, f"model.layers.{index}"
        layer = decoder.layers[index]
        halves = partial(mix, self, index, layer.mixer), partial(feed_forward, self, index, layer.mlp)
        for half, (before, after) in zip(halves, decoder.norms, strict=True):
            update = half(self.norm(f"{module}.{before}", stream) if before else stream)
            stream = self.add(module, stream, self.norm(f"{module}.{after}", update) if after else update)
        if decoder.layer_embeddings and layer_inputs is not None:
            stream = self.add_layer_input(index, decoder.layer_embeddings, stream, layer_inputs)
        if decoder.layer_scalars:
            with self.enter(module).marked(WIDE):
                stream = self.e("Mul", stream, self.weight(f"{module}.layer_scalar"))
        return stream

    def with_prefix(self, stream: Value) -> Value:
        """The given embeddings take the place of the tokens at the sequence's first positions."""
        decoder, e = self.decoder, self.e
        given = self.input(INPUTS_EMBEDS, ir.DataType.FLOAT, ["batch_size", "prefix_length", decoder.hidden])
        count = length(e, given)
        own = e("Add", steps(e, length(e, self.tokens)), count)
        rows = e("Where", e("Less", self.positions, count), self.positions, own)
        given = self.scaled(given, decoder.embedding_scale if decoder.scales_given_embeddings else 1)
        places = e("Expand", e("Unsqueeze", rows, [2]), [1, 1, decoder.hidden])
        return e("GatherElements", e("Concat", given, stream, axis=1), places, axis=1)

    def build(self, all_logits: bool, prefix: bool) -> ir.Graph:
        decoder, e = self.decoder, self.enter("model.embed_tokens")
        table = self.weight(EMBEDDING)
        stream = e("Gather", table, self.tokens)
        with e.marked(WIDE):
            stream = self.scaled(stream, decoder.embedding_scale)
            stream = self.with_prefix(stream) if prefix else stream
        layer_inputs = self.layer_inputs(decoder.layer_embeddings, stream) if decoder.layer_embeddings else None
        for index in range(len(decoder.layers)):
            stream = self.layer(index, stream, layer_inputs)
        x = self.norm("model.norm", stream)
        self.enter("lm_head")
        if not all_logits:
            (x,) = LastToken()(e, x, self.tokens, self.mask)
        tied = self.weights[HEAD] == self.weights[EMBEDDING]
        logits = e("MatMul", x, e("Transpose", table, perm=[1, 0])) if tied else self.linear("lm_head", x)
        logits = soft_cap(e, self.scaled(logits, decoder.logit_scale), decoder.logit_cap)
        logits = e("Identity", logits)  # Olive's own quantizer renames an output that comes straight from a MatMul
        shape: Shape = ["batch_size", "sequence_length" if all_logits else 1, decoder.vocab]
        self.graph.outputs.insert(0, declare(logits, "logits", ir.DataType.FLOAT, shape))
        return self.graph


def build_decoder(
    decoder: Decoder,
    weights: Mapping[str, Recipe],
    *,
    opset: int = OPSET,
    has_past: bool = True,
    all_logits: bool,
    prefix: bool,
    centres_keys: bool = False,
    dense_experts: bool = False,
) -> ir.Model:
    builder = _Builder(
        decoder, weights, opset, has_past=has_past, centres_keys=centres_keys, dense_experts=dense_experts
    )
    graph = builder.build(all_logits, prefix)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="olive-ext", producer_version=__version__)
