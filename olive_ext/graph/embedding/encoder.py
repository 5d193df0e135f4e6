"""Builds the float32 graph of an encoder of BERT's kind, with its attention and its norms fused."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from olive_ext import __version__
from olive_ext.encoder_description import RELATIVE_BIAS, Encoder
from olive_ext.graph.blocks import MASKED, length, shape_of, steps
from olive_ext.graph.decoder import IR_VERSION, OPSET
from olive_ext.graph.embedding.modules import TOKEN_AXES, ModuleBuilder, has_exact_attention, set_result, token_input
from olive_ext.graph.emit import EXACT, MICROSOFT
from olive_ext.providers.table import Provider
from olive_ext.weights.layout import row_range, transposed
from olive_ext.weights.recipe import Recipe

_FARTHEST = 128
"""MPNet tells no distances apart beyond this."""


def _buckets(count: int) -> np.ndarray:
    """For each key from _FARTHEST places before a query to as many after: exact when near, then logarithmic."""
    offsets, side, exact = np.arange(-_FARTHEST, _FARTHEST + 1), count // 2, count // 4
    distance = np.abs(offsets)
    far = exact + (np.log2(np.maximum(distance, 1) / exact) / math.log2(_FARTHEST / exact) * (side - exact)).astype(int)
    return (np.where(distance < exact, distance, np.minimum(far, side - 1)) + side * (offsets > 0)).astype(np.int32)


class _EncoderBuilder(ModuleBuilder):
    def __init__(self, encoder: Encoder, weights: Mapping[str, Recipe], provider: Provider) -> None:
        super().__init__(ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="encoder"), weights)
        self.encoder, self.provider = encoder, provider
        self.tokens, self.mask = (token_input(self.graph, name) for name in ("input_ids", "attention_mask"))

    def positions(self) -> Value:
        e, padding = self.e, self.encoder.padding_id
        if padding is None:
            return steps(e, length(e, self.tokens))
        counted = e.cast(e("Not", e("Equal", e.cast(self.tokens, DataType.FLOAT), float(padding))), DataType.FLOAT)
        return e.cast(e("Add", e("Mul", e("CumSum", counted, 1), counted), float(padding)), DataType.INT32)

    def embeddings(self) -> Value:
        e = self.enter("embeddings")
        x = e("Gather", self.weight("embeddings.word_embeddings.weight"), self.tokens)
        with e.marked(EXACT):
            x = e("Add", x, e("Gather", self.weight("embeddings.position_embeddings.weight"), self.positions()))
        if self.encoder.segments:  # a text by itself is all of the first segment
            name = "embeddings.token_type_embeddings.weight"
            x = e("Add", x, e.weight(name, row_range(self.recipe(name), 0, 1)))
        return self.layer_norm("embeddings.LayerNorm", x, self.encoder.epsilon)

    def relative_bias(self) -> Value:
        e = self.e
        places = e.cast(steps(e, length(e, self.tokens)), DataType.FLOAT)
        offsets = e("Clip", e("Sub", places, e("Unsqueeze", places, [1])), -float(_FARTHEST), float(_FARTHEST))
        table = e.weight(RELATIVE_BIAS, transposed(self.recipe(RELATIVE_BIAS)))
        by_offset = e("Gather", table, _buckets(self.encoder.buckets), axis=1)
        return e("Gather", by_offset, e.cast(e("Add", offsets, float(_FARTHEST)), DataType.INT32), axis=1)

    def attention_bias(self) -> Value:
        """One for all layers. Fused attention needs a row for each query, and on a GPU for each head too."""
        e = self.enter("encoder")
        bias = e("Unsqueeze", e("Mul", e("Sub", 1.0, e.cast(self.mask, DataType.FLOAT)), MASKED), [1, 2])
        if self.encoder.buckets:
            return e("Add", bias, self.relative_bias())
        if not has_exact_attention(self.provider):
            return bias
        heads = self.encoder.heads if self.provider.is_gpu else 1
        return e("Expand", bias, shape_of(e, 1, heads, length(e, self.tokens), 1))

    def output(self, module: str, x: Value, stream: Value) -> Value:
        update, norm = self.linear(f"{module}.dense", x), f"{module}.LayerNorm"
        parameters = self.weight(f"{norm}.weight"), self.weight(f"{norm}.bias")
        operator = f"{MICROSOFT}::SkipLayerNormalization"
        return self.enter(norm)(operator, update, stream, *parameters, epsilon=self.encoder.epsilon)

    def attend(self, module: str, parts: list[Value], bias: Value) -> Value:
        e, heads = self.enter(module), self.encoder.heads
        if has_exact_attention(self.provider):
            return e(f"{MICROSOFT}::MultiHeadAttention", *parts, None, None, bias, num_heads=heads)
        query, key, value = (e("Reshape", part, [0, 0, heads, -1]) for part in parts)
        query = e("Mul", e("Transpose", query, perm=[0, 2, 1, 3]), (self.encoder.hidden // heads) ** -0.5)
        shares = e("Softmax", e("Add", e("MatMul", query, e("Transpose", key, perm=[0, 2, 3, 1])), bias), axis=3)
        mixed = e("MatMul", shares, e("Transpose", value, perm=[0, 2, 1, 3]))
        return e("Reshape", e("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def layer(self, module: str, x: Value, bias: Value) -> Value:
        parts = [self.linear(f"{module}.attention.self.{name}", x) for name in ("query", "key", "value")]
        x = self.output(f"{module}.attention.output", self.attend(f"{module}.attention.self", parts, bias), x)
        inner = self.activate(self.encoder.activation, self.linear(f"{module}.intermediate.dense", x))
        return self.output(f"{module}.output", inner, x)

    def build(self) -> ir.Graph:
        x, bias = self.embeddings(), self.attention_bias()
        for index in range(self.encoder.depth):
            x = self.layer(f"encoder.layer.{index}", x, bias)
        set_result(self.graph, x, "last_hidden_state", (*TOKEN_AXES, self.encoder.hidden))
        return self.graph


def build_encoder(encoder: Encoder, weights: Mapping[str, Recipe], provider: Provider) -> ir.Model:
    graph = _EncoderBuilder(encoder, weights, provider).build()
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="olive-ext", producer_version=__version__)
