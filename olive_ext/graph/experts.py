"""The block of a layer's experts, and the parts of it that a provider without their operator needs too."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from olive_ext.graph.blocks import Block, block_of
from olive_ext.graph.emit import HEADROOM, MICROSOFT, Emitter, prune, replace
from olive_ext.graph.match import match

MOE = f"{MICROSOFT}::MoE"
DOWN_INPUTS = 4, 5
"""Its second matrices, and their biases."""
_HEADROOM = 16


@dataclass(frozen=True)
class Experts(Block):
    """`scores` has a row for each token. The weights are laid out as MoE takes them, gate and up rows in turn.

    In standard operators every expert runs on every token, and those that were not chosen get a share of zero.
    """

    operands = ("x", "scores", "gate_up", "gate_up_bias", "down", "down_bias")
    count: int
    chosen: int
    hidden: int
    normalized: bool
    alpha: float
    beta: float
    limit: float | None
    has_biases: bool

    def shares(self, e: Emitter, scores: Value) -> Value:
        """Of each token's result, every expert's share. The experts are the last axis."""
        ranked = scores if self.normalized else e("Softmax", scores, axis=-1)
        best, places = e.node("TopK", ranked, [self.chosen], outputs=(True, True), axis=-1).outputs
        best = e("Softmax", best, axis=-1) if self.normalized else best
        own = e("Equal", e("Unsqueeze", places, [-1]), np.arange(self.count))
        return e("ReduceSum", e("Where", own, e("Unsqueeze", best, [-1]), 0.0), [-2], keepdims=0)

    def factors(self, e: Emitter, gate: Value, up: Value) -> tuple[Value, Value]:
        """SwiGLU is their product."""
        if self.limit:
            gate, up = e("Min", gate, self.limit), e("Max", e("Min", up, self.limit), -self.limit)
        gate = e("Mul", gate, e("Sigmoid", gate if self.alpha == 1 else e("Mul", gate, self.alpha)))
        return gate, e("Add", up, self.beta) if self.beta else up

    def emit(self, e: Emitter, *operands: Value) -> tuple[Value, ...]:
        x, scores, gate_up, gate_up_bias, down, down_bias = operands

        def project(weight: Value, bias: Value, columns: Value) -> Value:
            y = e("MatMul", weight, columns)
            return e("Add", y, e("Unsqueeze", bias, [2])) if self.has_biases else y

        x = e("Reshape", x, [0, 0, -1])  # so that a cast to float16 comes before both of its readers
        both = project(gate_up, gate_up_bias, e("Transpose", e("Reshape", x, [-1, self.hidden]), perm=[1, 0]))
        gate, up = (e("Slice", both, [start], [np.iinfo(np.int32).max], [1], [2]) for start in (0, 1))
        each = project(down, down_bias, e("Mul", *self.factors(e, gate, up)))
        shares = e("Unsqueeze", e("Transpose", self.shares(e, scores), perm=[1, 0]), [1])
        total = e("ReduceSum", e("Mul", each, shares), [0], keepdims=0)
        return (e("Reshape", e("Transpose", total, perm=[1, 0]), e("Shape", x)),)

    def fused(self, e: Emitter, *operands: Value | None) -> list[Value]:
        swiglu = {"activation_alpha": self.alpha, "activation_beta": self.beta, "swiglu_limit": self.limit}
        routing = {"k": self.chosen, "normalize_routing_weights": int(self.normalized)}
        with e.marked(HEADROOM, _HEADROOM):
            return [e(MOE, *operands, activation_type="swiglu", swiglu_fusion=1, **swiglu, **routing)]


def fuse_experts(model: ir.Model) -> None:
    """For a pass that handles experts only as MoE nodes. The model may be in float16."""
    tagged = [(node, block) for node in model.graph.all_nodes() if isinstance(block := block_of(node), Experts)]
    if not tagged:
        return
    e = Emitter(model.graph)
    for node, block in tagged:
        if found := match(block, node, any_floats=True):
            replace(found.results[0], block.fused(e.before(node), *found.operands)[0])
    prune(model.graph)
