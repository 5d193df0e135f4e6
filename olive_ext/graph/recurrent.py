"""The blocks of recurrent layers. Each takes a state and gives the next, and no step may hold padding."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.blocks import Block
from olive_ext.graph.emit import MICROSOFT, Emitter

DELTA_STATE = "recurrent_state"
"""It stays float32 in a float16 model, where a slow decay would be rounded away."""


@dataclass(frozen=True)
class CausalConv(Block):
    """Convolves each channel along the last axis. The state is the inputs that the next step still needs."""

    operands = ("x", "weight", "bias", "state")
    channels: int
    taps: int
    has_bias: bool
    silu: bool

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        x, weight, bias, state = operands
        whole = e("Concat", state, x, axis=2)
        y = e("Conv", whole, weight, bias if self.has_bias else None, group=self.channels)
        following = e("Slice", whole, [1 - self.taps], [np.iinfo(np.int32).max], [2])
        return e("Mul", y, e("Sigmoid", y)) if self.silu else y, following

    def fused(self, e: Emitter, *operands: Value | None) -> list[Value]:
        activation = "silu" if self.silu else "none"
        node = e.node(f"{MICROSOFT}::CausalConvWithState", *operands, outputs=(True, True), activation=activation)
        return list(node.outputs)


@dataclass(frozen=True)
class DeltaRule(Block):
    """The state maps keys to values. Each token lets it decay, and moves it towards its own pair at its rate."""

    operands = ("query", "key", "value", "state", "log_decay", "rate")
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        query, key, value, state, log_decay, rate = operands
        heads, owners = self.value_heads, np.arange(self.value_heads) // (self.value_heads // self.key_heads)
        query = e("Mul", query, self.key_size**-0.5)
        rows = [e("Gather", e("Reshape", x, [0, 0, self.key_heads, 1, -1]), owners, axis=2) for x in (query, key)]
        rows += [e("Reshape", x, [0, 0, heads, 1, -1]) for x in (value, e("Exp", log_decay), rate)]
        axes = {"scan_input_axes": [1] * len(rows), "scan_output_axes": [1]}
        scan = e.node("Scan", state, *rows, outputs=(True, True), body=_step(e), num_scan_inputs=len(rows), **axes)
        return e("Reshape", scan.outputs[1], [0, 0, -1]), scan.outputs[0]

    def fused(self, e: Emitter, *operands: Value | None) -> list[Value]:
        heads = {"q_num_heads": self.key_heads, "kv_num_heads": self.value_heads}
        settings = heads | {"update_rule": "gated_delta", "scale": self.key_size**-0.5}
        return list(e.node(f"{MICROSOFT}::LinearAttention", *operands, outputs=(True, True), **settings).outputs)


def _step(e: Emitter) -> ir.Graph:
    names = (e.fresh(f"{e.scope}/step/{name}") for name in ("state", "query", "key", "value", "decay", "rate"))
    inputs = [Value(name=name, type=ir.TensorType(ir.DataType.FLOAT)) for name in names]
    body = ir.Graph(inputs, [], nodes=[], name="step")
    state, query, key, value, decay, rate = inputs
    with e.inside(body):
        state = e("Mul", state, decay)
        change = e("Mul", e("Sub", value, e("MatMul", key, state)), rate)
        state = e("Add", state, e("Mul", e("Transpose", key, perm=[0, 1, 3, 2]), change))
        body.outputs.extend((state, e("MatMul", query, state)))
    for output in body.outputs:
        output.dtype = ir.DataType.FLOAT
    return body
