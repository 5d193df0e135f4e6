"""The cosine and sine tables of rotary embeddings, and each token's row in them."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.description import Rope
from olive_ext.graph.blocks import length, steps
from olive_ext.graph.emit import EXACT, WIDE, Emitter
from olive_ext.weights.layout import Window, joined, reshaped
from olive_ext.weights.recipe import Recipe, as_slice
from olive_ext.weights.values import Affine


@dataclass(frozen=True)
class Table(Recipe):
    function: np.ufunc
    frequencies: tuple[float, ...]
    gain: float
    positions: int
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.positions, len(self.frequencies)

    def read(self, rows: range, columns: range) -> np.ndarray:
        # The angles are rounded to float32, as they were in training.
        frequencies = np.array(self.frequencies[as_slice(columns)], np.float32)
        angles = np.outer(np.arange(rows.start, rows.stop, dtype=np.float32), frequencies)
        self.function(angles, out=angles)
        angles *= np.float32(self.gain)
        return angles


def _dynamic(e: Emitter, rope: Rope, positions: Value) -> tuple[Value, Value, Value]:
    """Dynamic NTK has other frequencies at every length, so each step computes a table with a row for each token."""
    assert rope.limit and rope.dynamic_factor
    pairs, factor = len(rope.frequencies), rope.dynamic_factor
    with e.marked(WIDE):
        places = e.cast(positions, ir.DataType.FLOAT)
        reach = e("Max", e("Add", e("ReduceMax", places, keepdims=0), 1.0), float(rope.limit))
        stretch = e("Add", e("Mul", e("Sub", reach, float(rope.limit)), factor / rope.limit), 1.0)
        slowing = e("Pow", stretch, (-np.arange(pairs) / max(pairs - 1, 1)).astype(np.float32))
        angles = e("Mul", e("Reshape", places, [-1, 1]), e("Mul", slowing, np.array(rope.frequencies, np.float32)))
        # A GPU's sine is accurate only near zero. 2π is taken off in two parts, the first of which multiplies exactly.
        turns, coarse = e("Round", e("Mul", angles, 0.5 / math.pi)), 6.28125
        angles = e("Sub", e("Sub", angles, e("Mul", turns, coarse)), e("Mul", turns, 2 * math.pi - coarse))
        count = e("Mul", length(e, positions, 0), length(e, positions))
        rows = e("Reshape", steps(e, count), e("Shape", positions))
        return rows, e("Cos", angles), e("Sin", angles)


def rotary_operands(e: Emitter, rope: Rope, context: int, positions: Value) -> tuple[Value, Value, Value]:
    """The rows to look up, and the two tables."""
    if rope.dynamic_factor:
        return _dynamic(e, rope, positions)
    parts = [(rope.frequencies, context)]
    if rope.long_frequencies and rope.limit and rope.limit < context:
        # LongRoPE's second table follows its first. As in transformers, the step's last position chooses.
        parts = [(rope.frequencies, rope.limit), (rope.long_frequencies, context)]
        is_long = e.cast(e("Greater", e("ReduceMax", positions), rope.limit - 1), ir.DataType.INT64)
        positions = e("Add", positions, e("Mul", is_long, rope.limit))
    cos, sin = (
        e.weight(f"{function.__name__}_cache", joined([Table(function, f, rope.gain, n) for f, n in parts], 0))
        for function in (np.cos, np.sin)
    )
    return positions, cos, sin


def rotated_bias_offset(e: Emitter, rope: Rope, context: int, positions: Value, name: str, bias: Recipe) -> Value:
    """A key's bias, with a row for each head, as rotated at each position less as rotated at the first.

    What all keys share adds one number to all of a query's scores, which softmax ignores. Qwen2.5's biases reach
    hundreds in the slowest rotations, where float16 would round away the rest of the key; their offset stays small.
    """

    def look_up() -> list[Value]:
        cos, sin = (Table(function, rope.frequencies, rope.gain, context) for function in (np.cos, np.sin))
        tables = e.weight("cos_offset_cache", Affine(cos, shift=-rope.gain)), e.weight("sin_cache", sin)
        with e.marked(EXACT):
            return [e("Unsqueeze", e("Gather", table, positions), [2, 3]) for table in tables]

    cos, sin = e.shared(("offsets", rope), look_up)
    heads, half = bias.height, bias.width // 2
    first, second = (Window(bias, range(heads), range(start, start + half)) for start in (0, half))
    turned = joined([Affine(second, -1.0), first], 1)
    terms = (
        e("Mul", table, e.weight(f"{name}{suffix}", reshaped(part, (heads, 2, half))))
        for table, suffix, part in ((cos, "", bias), (sin, "_turned", turned))
    )
    return e("Reshape", e("Add", *terms), [0, 0, -1])
