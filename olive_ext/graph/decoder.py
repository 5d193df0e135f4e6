"""Builds a decoder's float32 graph, in standard operators, from its description."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext import __version__
from olive_ext.description import EMBEDDING, HEAD, Decoder, GatedMlp, SelfAttention
from olive_ext.formats.spec import INPUTS_EMBEDS
from olive_ext.graph.blocks import Attention, GeluTanh, LastToken, Norm, Rotary, length, soft_cap, steps
from olive_ext.graph.emit import HEADROOM, WIDE, Emitter
from olive_ext.graph.rope import rotary_operands, rotated_bias_offset
from olive_ext.weights.layout import reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import Affine, Finite, cast

OPSET, IR_VERSION = 21, 10
POSITIONS = "position_ids"
_ATTENTION_HEADROOM, _MLP_HEADROOM = 16, 64


def _declare(value: Value, name: str, dtype: ir.DataType, shape: list[str | int]) -> Value:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    return value


class _Builder:
    def __init__(
        self, decoder: Decoder, weights: Mapping[str, Recipe], opset: int, has_past: bool, centres_keys: bool
    ) -> None:
        self.decoder, self.weights, self.has_past, self.centres_keys = decoder, dict(weights), has_past, centres_keys
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="decoder")
        self.e = Emitter(self.graph)
        self.tokens = self.input("input_ids", ir.DataType.INT64, ["batch_size", "sequence_length"])
        self.mask = self.input("attention_mask", ir.DataType.INT64, ["batch_size", "total_sequence_length"])
        self.positions = self.input(POSITIONS, ir.DataType.INT64, ["batch_size", "sequence_length"])

    def input(self, name: str, dtype: ir.DataType, shape: list[str | int]) -> Value:
        self.graph.inputs.append(_declare(Value(), name, dtype, shape))
        return self.graph.inputs[-1]

    def enter(self, module: str) -> Emitter:
        """Nodes are named after their module, as torch's exporter names them."""
        self.e.scope = "/" + module.replace(".", "/").replace("layers/", "layers.")
        return self.e

    def recipe(self, name: str) -> Recipe:
        return cast(Finite(self.weights[name]), np.float32)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.e("Mul", x, factor)

    def linear(self, module: str, x: Value, headroom: int | None = None) -> Value:
        e, bias = self.enter(module), f"{module}.bias"
        y = e("MatMul", x, e.weight(f"{module}.weight", transposed(self.recipe(f"{module}.weight"))))
        matmul = y.producer()
        if bias in self.weights:
            y = e("Add", y, e.weight(bias, self.recipe(bias)))
        if headroom and matmul is not None and (last := y.producer()) is not None:
            matmul.metadata_props[HEADROOM] = str(headroom)
            if last is not matmul:
                last.metadata_props[WIDE] = "1"
        return y

    def norm(self, module: str, x: Value) -> Value:
        e, weight = self.enter(module), self.recipe(f"{module}.weight")
        if self.decoder.norm_offset:
            weight = Affine(weight, shift=self.decoder.norm_offset)
        with e.marked(WIDE):
            return Norm(weight.width, self.decoder.epsilon)(e, x, e.weight(f"{module}.weight", weight))[0]

    def project_heads(self, module: str, x: Value, heads: int, kind: SelfAttention) -> Value:
        decoder, e = self.decoder, self.e
        x = self.linear(f"{module}_proj", x)
        if kind.head_norms:
            x = self.norm(f"{module}_norm", e("Reshape", x, [0, -1, kind.head_size]))
            x = e("Reshape", x, [0, -1, heads * kind.head_size])
        if kind.rope is None:
            return x
        operands = e.shared(kind.rope, partial(rotary_operands, e, kind.rope, decoder.context, self.positions))
        rotary = Rotary(heads, kind.head_size, 2 * len(kind.rope.frequencies))
        return rotary(self.enter(f"{module}_rotary"), x, *operands)[0]

    def keys(self, module: str, x: Value, kind: SelfAttention) -> Value:
        name, rope = f"{module}_proj.bias", kind.rope
        plain = rope and not rope.limit and 2 * len(rope.frequencies) == kind.head_size
        if not (self.centres_keys and name in self.weights and rope and plain) or kind.head_norms or kind.cap:
            return self.project_heads(module, x, kind.kv_heads, kind)
        bias = reshaped(self.recipe(name), (kind.kv_heads, kind.head_size))
        self.weights[name] = Affine(self.recipe(name), 0.0)  # so that Q, K and V can still be packed, with one bias
        keys = self.project_heads(module, x, kind.kv_heads, kind)
        offset = rotated_bias_offset(self.e, rope, self.decoder.context, self.positions, f"{name}_by_head", bias)
        return self.e("Add", keys, offset)

    def attention(self, index: int, kind: SelfAttention, x: Value) -> Value:
        module = f"model.layers.{index}.self_attn"
        query = self.project_heads(f"{module}.q", x, kind.heads, kind)
        key = self.keys(f"{module}.k", x, kind)
        value = self.linear(f"{module}.v_proj", x)

        def cache_shape(places: str) -> list[str | int]:
            return ["batch_size", kind.kv_heads, places, kind.head_size]

        past = [
            self.input(f"past_key_values.{index}.{part}", ir.DataType.FLOAT, cache_shape("past_sequence_length"))
            if self.has_past
            else None
            for part in ("key", "value")
        ]
        sizes = kind.heads, kind.kv_heads, kind.head_size
        block = Attention(*sizes, kind.scale, kind.cap, kind.window, self.has_past)
        mixed, *present = block(self.enter(module), query, key, value, self.tokens, self.mask, *past)
        for part, cache in zip(("key", "value"), present, strict=True):
            shape = cache_shape("present_sequence_length")
            self.graph.outputs.append(_declare(cache, f"present.{index}.{part}", ir.DataType.FLOAT, shape))
        return self.linear(f"{module}.o_proj", mixed, _ATTENTION_HEADROOM)

    def mlp(self, module: str, kind: GatedMlp, x: Value) -> Value:
        gate, up = self.linear(f"{module}.gate_proj", x), self.linear(f"{module}.up_proj", x)
        e = self.enter(module)
        match kind.activation:
            case "silu":
                gate = e("Mul", gate, e("Sigmoid", gate))
            case "gelu":
                gate = e("Mul", gate, e("Add", e("Mul", e("Erf", e("Mul", gate, math.sqrt(0.5))), 0.5), 0.5))
            case "gelu_tanh":
                (gate,) = GeluTanh()(e, gate)
            case "relu":
                gate = e("Relu", gate)
        return self.linear(f"{module}.down_proj", e("Mul", gate, up), _MLP_HEADROOM)

    def add(self, module: str, stream: Value, update: Value) -> Value:
        with self.enter(module).marked(WIDE):
            return self.e("Add", stream, self.scaled(update, self.decoder.residual_scale))

    def layer(self, index: int, stream: Value) -> Value:
        layer = self.decoder.layers[index]
        module, sandwich = f"model.layers.{index}", self.decoder.output_norms
        update = self.attention(index, layer.mixer, self.norm(f"{module}.input_layernorm", stream))
        if sandwich:
            update = self.norm(f"{module}.post_attention_layernorm", update)
        stream = self.add(module, stream, update)
        x = self.norm(f"{module}.{'pre_feedforward' if sandwich else 'post_attention'}_layernorm", stream)
        update = self.mlp(f"{module}.mlp", layer.mlp, x)
        if sandwich:
            update = self.norm(f"{module}.post_feedforward_layernorm", update)
        return self.add(module, stream, update)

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
        table = e.weight(EMBEDDING, self.recipe(EMBEDDING))
        stream = e("Gather", table, self.tokens)
        with e.marked(WIDE):
            stream = self.scaled(stream, decoder.embedding_scale)
            stream = self.with_prefix(stream) if prefix else stream
        for index in range(len(decoder.layers)):
            stream = self.layer(index, stream)
        x = self.norm("model.norm", stream)
        self.enter("lm_head")
        if not all_logits:
            (x,) = LastToken()(e, x, self.tokens, self.mask)
        tied = self.weights[HEAD] == self.weights[EMBEDDING]
        logits = e("MatMul", x, e("Transpose", table, perm=[1, 0])) if tied else self.linear("lm_head", x)
        logits = soft_cap(e, self.scaled(logits, decoder.logit_scale), decoder.logit_cap)
        logits = e("Identity", logits)  # Olive's own quantizer renames an output that comes straight from a MatMul
        shape: list[str | int] = ["batch_size", "sequence_length" if all_logits else 1, decoder.vocab]
        self.graph.outputs.insert(0, _declare(logits, "logits", ir.DataType.FLOAT, shape))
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
) -> ir.Model:
    graph = _Builder(decoder, weights, opset, has_past, centres_keys).build(all_logits, prefix)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="olive-ext", producer_version=__version__)
