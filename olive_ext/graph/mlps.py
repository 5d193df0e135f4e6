"""The part of a layer that works on each token alone, for each kind of it."""

import numpy as np
from onnx_ir import Value

from olive_ext.description import GatedMlp, MixtureOfExperts, Mlp
from olive_ext.graph.blocks import MASKED
from olive_ext.graph.emit import EXACT, WIDE
from olive_ext.graph.experts import Experts
from olive_ext.graph.modules import Modules, activate
from olive_ext.weights.layout import joined, reshaped, row_range
from olive_ext.weights.stack import alternating

_HEADROOM = 64
_TINY = 1e-6


def _gated(m: Modules, module: str, kind: GatedMlp, x: Value) -> Value:
    gate, up = m.linear(f"{module}.gate_proj", x), m.linear(f"{module}.up_proj", x)
    e = m.enter(module)
    return m.linear(f"{module}.down_proj", e("Mul", activate(e, kind.activation, gate), up), _HEADROOM)


def _stacked_experts(m: Modules, module: str, block: Experts, x: Value, scores: Value) -> Value:
    e, weights, operands = m.enter(module), m.weights, []
    gate, up, down = (f"{module}.{name}_proj" for name in ("gate", "up", "down"))
    weights[f"{module}.gate_up_proj"] = alternating(weights[f"{gate}.weight"], weights[f"{up}.weight"])
    weights[down] = weights[f"{down}.weight"]
    if block.has_biases:
        columns = (reshaped(bias, (bias.size, 1)) for bias in (weights[f"{gate}.bias"], weights[f"{up}.bias"]))
        both = alternating(*columns)
        weights[f"{module}.gate_up_proj_bias"] = reshaped(both, (block.count, both.size // block.count))
        weights[f"{down}_bias"] = weights[f"{down}.bias"]
    for name in (f"{module}.gate_up_proj", down):
        operands += [m.weight(name), m.weight(f"{name}_bias") if block.has_biases else None]
    return block(e, x, e("Reshape", scores, [-1, block.count]), *operands)[0]


def _dense_experts(m: Modules, module: str, block: Experts, x: Value, scores: Value) -> Value:
    """All experts side by side, as one wide MLP in which the features of those not chosen are set to zero."""
    weights, down, hidden = m.weights, f"{module}.down_proj", block.hidden
    for name in (f"{module}.{part}_proj" for part in ("gate", "up")):
        weights[f"{name}.weight"] = reshaped(stack := weights[f"{name}.weight"], (stack.height, hidden))
        if block.has_biases:
            weights[f"{name}.bias"] = reshaped(weights[f"{name}.bias"], (stack.height,))
    stack = weights[f"{down}.weight"]
    weights[f"{down}.weight"] = joined(
        [row_range(stack, top, top + hidden) for top in range(0, stack.height, hidden)], 1
    )
    bias = m.weight(f"{down}.bias") if block.has_biases else None
    weights.pop(f"{down}.bias", None)
    gate, up = m.linear(f"{module}.gate_proj", x), m.linear(f"{module}.up_proj", x)
    e = m.enter(module)
    shares, (gate, up) = block.shares(e, scores), block.factors(e, gate, up)
    by_feature = e("Expand", e("Unsqueeze", shares, [3]), np.array([1, 1, 1, stack.width]))
    y = m.linear(down, e("Mul", e("Mul", gate, e("Reshape", by_feature, [0, 0, -1])), up), _HEADROOM)
    if bias is None:
        return y
    with e.marked(EXACT):
        offset = e("MatMul", shares, bias)
    with e.marked(WIDE):
        return e("Add", y, offset)


def _sigmoid_routed(m: Modules, module: str, kind: MixtureOfExperts, scores: Value) -> tuple[Value, Value]:
    """Scores whose normalized softmax is in proportion to the chosen experts' shares, and the sum of those shares."""
    assert kind.sigmoid
    with (e := m.enter(f"{module}.router")).marked(WIDE):
        shares = e("Sigmoid", scores)
        ranked = e("Add", shares, m.weight(f"{module}.expert_bias")) if kind.sigmoid.has_bias else shares
        best = e.node("TopK", ranked, [kind.chosen], outputs=(True, True), axis=-1).outputs[0]
        left_out = e("Less", ranked, e("Slice", best, [kind.chosen - 1], [kind.chosen], [2]))
        total = e("ReduceSum", e("Where", left_out, 0.0, shares), [2])
        total = e("Div", total, e("Add", total, _TINY)) if kind.normalized else total
        logarithms = e("Log", e("Max", shares, _TINY**2))
        return e("Where", left_out, MASKED, logarithms), m.scaled(total, kind.sigmoid.scale)


def _experts(m: Modules, module: str, kind: MixtureOfExperts, x: Value) -> Value:
    has_biases = f"{module}.experts.down_proj.bias" in m.weights
    swiglu = kind.alpha, kind.beta, kind.limit
    block = Experts(
        kind.count, kind.chosen, m.decoder.hidden, kind.normalized or bool(kind.sigmoid), *swiglu, has_biases
    )
    build = _dense_experts if m.dense_experts else _stacked_experts
    scores = m.exact_linear(f"{module}.router", x)
    scores, total = _sigmoid_routed(m, module, kind, scores) if kind.sigmoid else (scores, None)
    y = build(m, f"{module}.experts", block, x, scores)
    if total is not None:
        with m.e.marked(WIDE):
            y = m.e("Mul", y, total)
    if kind.shared is None:
        return y
    shared = _gated(m, f"{module}.shared_expert", kind.shared, x)
    gate = m.exact_linear(f"{module}.shared_expert_gate", x) if kind.gates_shared else None
    with (e := m.enter(module)).marked(WIDE):
        return e("Add", y, shared if gate is None else e("Mul", shared, e("Sigmoid", gate)))


def feed_forward(m: Modules, index: int, kind: Mlp, x: Value) -> Value:
    module = f"model.layers.{index}.mlp"
    match kind:
        case GatedMlp():
            return _gated(m, module, kind, x)
        case MixtureOfExperts():
            return _experts(m, module, kind, x)
