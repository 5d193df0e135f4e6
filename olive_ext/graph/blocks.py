"""The parts of a decoder that runtimes have fused kernels for, in standard operators of opsets 14 to 21.

Each block leaves its settings on its last node. The fuser emits the block again from them and compares, so it fuses
only what is still exactly this computation, whatever passes ran in between.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.emit import EXACT, Emitter, Operand

_TAG = "olive_ext.block"
MASKED = -30_000.0
"""The score of a position that is not attended to. Two of them still add up within float16's range."""


@dataclass(frozen=True)
class Block:
    operands: ClassVar[tuple[str, ...]]

    def emit(self, e: Emitter, *operands: Any) -> tuple[Value, ...]:
        raise NotImplementedError

    def __call__(self, e: Emitter, *operands: Value | None) -> tuple[Value, ...]:
        results = self.emit(e, *operands)
        last = results[0].producer()
        assert last is not None
        last.metadata_props[_TAG] = json.dumps([type(self).__name__, asdict(self)], separators=(",", ":"))
        return results


def block_of(node: ir.Node) -> Block | None:
    """The block that `node` claims to end."""
    if _TAG not in node.metadata_props:
        return None
    name, settings = json.loads(node.metadata_props[_TAG])
    return next((kind(**settings) for kind in Block.__subclasses__() if kind.__name__ == name), None)


def length(e: Emitter, value: Value, axis: int = 1) -> Value:
    """The size of an axis, as a scalar."""
    return e.shared(("length", value, axis), lambda: e("Gather", e("Shape", value), axis))


def steps(e: Emitter, count: Value) -> Value:
    return e.shared(("steps", count), lambda: e("Range", 0, count, 1))


def shape_of(e: Emitter, *sizes: Value | int) -> Value:
    def make() -> Value:
        return e(
            "Concat", *(e("Unsqueeze", size, [0]) if isinstance(size, Value) else [size] for size in sizes), axis=0
        )

    return e.shared(("shape", sizes), make)


def soft_cap(e: Emitter, value: Value, cap: float | None) -> Value:
    return e("Mul", e("Tanh", e("Mul", value, 1 / cap)), cap) if cap else value


@dataclass(frozen=True)
class Norm(Block):
    operands = ("x", "weight")
    width: int
    epsilon: float

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        x, weight = operands
        mean_square = e("Div", e("ReduceSum", e("Mul", x, x), [-1]), float(self.width))
        return (e("Mul", e("Div", x, e("Sqrt", e("Add", mean_square, self.epsilon))), weight),)


@dataclass(frozen=True)
class GeluTanh(Block):
    operands = ("x",)

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        (x,), slope = operands, 2 * math.sqrt(2 / math.pi)
        inner = e("Mul", x, e("Add", e("Mul", e("Mul", x, x), slope * 0.044715), slope))
        return (e("Mul", x, e("Sigmoid", inner)),)


@dataclass(frozen=True)
class Rotary(Block):
    operands = ("x", "positions", "cos", "sin")
    heads: int
    head_size: int
    rotated: int

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        x, positions, *tables = operands

        def look_up() -> list[Value]:
            with e.marked(EXACT):
                return [e("Unsqueeze", e("Gather", table, positions), [2]) for table in tables]

        cos, sin = e.shared(("angles", positions, *tables), look_up)
        x, half = e("Reshape", x, [0, 0, self.heads, self.head_size]), self.rotated // 2
        first, second = e("Slice", x, [0], [half], [3]), e("Slice", x, [half], [self.rotated], [3])
        parts = [
            e("Sub", e("Mul", first, cos), e("Mul", second, sin)),
            e("Add", e("Mul", second, cos), e("Mul", first, sin)),
        ]
        if self.rotated < self.head_size:
            parts.append(e("Slice", x, [self.rotated], [self.head_size], [3]))
        return (e("Reshape", e("Concat", *parts, axis=3), [0, 0, -1]),)


@dataclass(frozen=True)
class Attention(Block):
    """Causal attention over a cache that grows by each step's tokens. Gives its output and the new cache."""

    operands = ("query", "key", "value", "tokens", "mask", "past_key", "past_value", "sinks")
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    cap: float | None
    window: int | None
    has_past: bool
    has_sinks: bool = False
    borrows: bool = False
    """Whether its past is another layer's new cache. It then adds no keys or values, and gives only its output."""

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        query, key, value, tokens, mask, past_key, past_value, sinks = operands
        keys, values = self.extend(e, past_key, key), self.extend(e, past_value, value)
        mixed = self.attend(e, query, keys, values, self.allowed(e, tokens, mask), length(e, mask), sinks)
        return (mixed,) if self.borrows else (mixed, keys, values)

    def by_head(self, e: Emitter, x: Value) -> Value:
        return e("Transpose", e("Reshape", x, [0, 0, -1, self.head_size]), perm=[0, 2, 1, 3])

    def extend(self, e: Emitter, past: Value, new: Value) -> Value:
        if self.borrows:
            return past
        return e("Concat", past, self.by_head(e, new), axis=2) if self.has_past else self.by_head(e, new)

    def within_reach(self, e: Emitter, places: Value, total: Value) -> Value:
        """Which of `total` cache places the tokens at `places`, a column, may see."""
        seen = e("LessOrEqual", steps(e, total), places)
        return e("And", seen, e("Greater", steps(e, total), e("Sub", places, self.window))) if self.window else seen

    def allowed(self, e: Emitter, tokens: Value, mask: Value) -> Value:
        def make() -> Value:
            new, total = length(e, tokens), length(e, mask)
            places = e("Unsqueeze", e("Add", steps(e, new), e("Sub", total, new)), [1])
            return e("And", self.within_reach(e, places, total), e("Unsqueeze", e("Greater", mask, 0), [1, 2]))

        return e.shared(("allowed", self.window), make)

    def shares(self, e: Emitter, scores: Value, sinks: Value) -> Value:
        if not self.has_sinks:
            return e("Softmax", scores, axis=3)
        column = e("Add", e("Mul", e("Slice", scores, [0], [1], [3]), 0.0), e("Unsqueeze", sinks, [1, 2]))
        return e("Slice", e("Softmax", e("Concat", scores, column, axis=3), axis=3), [0], [-1], [3])

    def attend(
        self, e: Emitter, query: Value, keys: Value, values: Value, allowed: Value, total: Value, sinks: Value
    ) -> Value:
        """The heads of one group are laid end to end, so that their keys and values need not be repeated."""
        grouped = self.heads != self.kv_heads

        def regroup(x: Value, heads: int, last: Value | int) -> Value:
            shape = shape_of(e, 0, heads, -1, last) if isinstance(last, Value) else [0, heads, -1, last]
            return e("Reshape", x, shape) if grouped else x

        query = regroup(self.by_head(e, e("Mul", query, self.scale)), self.kv_heads, self.head_size)
        scores = regroup(e("MatMul", query, e("Transpose", keys, perm=[0, 1, 3, 2])), self.heads, total)
        shares = self.shares(e, e("Where", allowed, soft_cap(e, scores, self.cap), MASKED), sinks)
        mixed = regroup(e("MatMul", regroup(shares, self.kv_heads, total), values), self.heads, self.head_size)
        return e("Reshape", e("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


@dataclass(frozen=True)
class LastToken(Block):
    """Each sequence's last state that is not padding."""

    operands = ("x", "tokens", "mask")

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        x, tokens, mask = operands
        total = length(e, mask)
        last = e("ArgMax", e.cast(e("Mul", mask, steps(e, total)), ir.DataType.INT32), axis=1)
        places = e("Sub", last, e("Sub", total, length(e, tokens)))
        return (self.pick(e, x, places, shape_of(e, 1, 1, length(e, x, 2))),)

    def pick(self, e: Emitter, x: Value, places: Value, shape: Operand) -> Value:
        return e("GatherElements", x, e("Expand", e("Unsqueeze", e("Max", places, 0), [2]), shape), axis=1)
