"""The part of a layer in which tokens meet, for each kind of it."""

from functools import partial

import numpy as np
from onnx_ir import Value

from olive_ext.description import DeltaNet, Mixer, SelfAttention, ShortConv
from olive_ext.graph.blocks import Attention, Rotary, length, shape_of
from olive_ext.graph.emit import EXACT, WIDE
from olive_ext.graph.modules import Modules, Shape, activate
from olive_ext.graph.recurrent import DELTA_STATE, CausalConv, DeltaRule
from olive_ext.graph.rope import rotary_operands, rotated_bias_offset
from olive_ext.weights.layout import reshaped, row_range
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.stack import stacked
from olive_ext.weights.values import Affine

_HEADROOM = 16
_LENGTH_EPSILON = 1e-6


def _normalized(m: Modules, module: str, x: Value, heads: int, kind: SelfAttention) -> Value:
    if kind.norms == "head":
        return m.norm_by_head(f"{module}_norm", x, heads)
    return m.norm(f"{module}_norm", x) if kind.norms else x


def _rotated(m: Modules, module: str, x: Value, heads: int, kind: SelfAttention) -> Value:
    if kind.rope is None:
        return x
    operands = m.e.shared(kind.rope, partial(rotary_operands, m.e, kind.rope, m.decoder.context, m.positions))
    rotary = Rotary(heads, kind.head_size, 2 * len(kind.rope.frequencies))
    return rotary(m.enter(f"{module}_rotary"), x, *operands)[0]


def _growth(m: Modules, rate: float, period: int) -> Value:
    factors = 1 + rate * np.log1p(np.arange(m.decoder.context, dtype=np.float32)[:, None] // period)
    with m.e.marked(EXACT):
        return m.e("Gather", m.e.weight("query_scale_cache", InMemory(factors.astype(np.float32))), m.positions)


def _query(m: Modules, module: str, x: Value, kind: SelfAttention) -> Value:
    query = _normalized(m, module, m.linear(f"{module}_proj", x), kind.heads, kind)
    if kind.query_growth:  # before the rotation, which can then still be fused into the attention
        query = m.e("Mul", query, m.e.shared(kind.query_growth, partial(_growth, m, *kind.query_growth)))
    return _rotated(m, module, query, kind.heads, kind)


def _key_and_value(m: Modules, module: str, x: Value, kind: SelfAttention) -> tuple[Value, Value]:
    name, rope, bias = f"{module}.k_proj.bias", kind.rope, None
    plain = rope and not rope.limit and 2 * len(rope.frequencies) == kind.head_size
    if m.centres_keys and name in m.weights and plain and not (kind.norms or kind.cap or kind.sinks):
        bias = reshaped(m.recipe(name), (kind.kv_heads, kind.head_size))
        m.weights[name] = Affine(m.recipe(name), 0.0)  # so that Q, K and V can still be packed, with one bias
    projected = m.linear(f"{module}.k_proj", x)
    key = _rotated(m, f"{module}.k", _normalized(m, f"{module}.k", projected, kind.kv_heads, kind), kind.kv_heads, kind)
    if bias and rope:
        key = m.e("Add", key, rotated_bias_offset(m.e, rope, m.decoder.context, m.positions, f"{name}_by_head", bias))
    value = projected if kind.keys_as_values else m.linear(f"{module}.v_proj", x)
    if kind.normalizes_values:
        value = m.unlearned_norm(f"{module}.v_norm", value, kind.kv_heads, kind.head_size, m.decoder.epsilon)
    return key, value


def _separate_gate(m: Modules, module: str, kind: SelfAttention) -> None:
    """The checkpoint has each head's gate below its query."""
    size = kind.head_size
    for leaf in ("weight", "bias"):
        if both := m.weights.get(f"{module}.q_proj.{leaf}"):
            shape, rows = (
                (both.shape[0] // 2, *both.shape[1:]),
                reshaped(both, (both.shape[0], both.size // both.shape[0])),
            )
            bands = [row_range(rows, start, start + size) for start in range(0, rows.height, size)]
            for name, own in (("q_proj", bands[::2]), ("output_gate", bands[1::2])):
                m.weights[f"{module}.{name}.{leaf}"] = reshaped(stacked(own), shape)


def _attention(m: Modules, index: int, kind: SelfAttention, x: Value) -> Value:
    module, parts = f"model.layers.{index}.self_attn", ("key", "value")
    if kind.gated:
        _separate_gate(m, module, kind)
    query = _query(m, f"{module}.q", x, kind)
    new: tuple[Value | None, ...] = None, None
    past: list[Value | None]
    if kind.cache_of is None:
        new = _key_and_value(m, module, x, kind)
        past = [m.past(index, part, [kind.kv_heads, "past_sequence_length", kind.head_size]) for part in parts]
    else:
        past = list(m.caches[kind.cache_of])
    sizes, borrows = (kind.heads, kind.kv_heads, kind.head_size), kind.cache_of is not None
    block = Attention(*sizes, kind.scale, kind.cap, kind.window, m.has_past, kind.sinks, borrows)
    sinks = m.weight(f"{module}.sinks") if kind.sinks else None
    mixed, *m.caches[index] = block(m.enter(module), query, *new, m.tokens, m.mask, *past, sinks)
    for part, cache in zip(parts, m.caches[index], strict=False):
        m.present(index, part, cache, [kind.kv_heads, "present_sequence_length", kind.head_size])
    if kind.gated:
        mixed = m.e("Mul", m.e("Sigmoid", m.linear(f"{module}.output_gate", x)), mixed)
    return m.linear(f"{module}.o_proj", mixed, _HEADROOM)


def _state(m: Modules, index: int, part: str, shape: Shape) -> Value:
    if past := m.past(index, part, shape):
        return past
    sizes = (size for size in shape if isinstance(size, int))
    return m.e("Expand", 0.0, shape_of(m.e, length(m.e, m.tokens, 0), *sizes))


def _convolved(m: Modules, index: int, module: str, x: Value, *, silu: bool) -> Value:
    e, (channels, _, taps) = m.enter(module), m.weights[f"{module}.weight"].shape
    shape: Shape = [channels, taps - 1]
    bias = m.weight(f"{module}.bias") if f"{module}.bias" in m.weights else None
    operands = e("Transpose", x, perm=[0, 2, 1]), m.weight(f"{module}.weight"), bias
    y, state = CausalConv(channels, taps, bias is not None, silu)(e, *operands, _state(m, index, "conv_state", shape))
    m.present(index, "conv_state", state, shape)
    return e("Transpose", y, perm=[0, 2, 1])


def _short_conv(m: Modules, index: int, x: Value) -> Value:
    module, e = f"model.layers.{index}.conv", m.e
    before, after, x = m.split(m.linear(f"{module}.in_proj", x), *[m.decoder.hidden] * 3)
    y = _convolved(m, index, f"{module}.conv", e("Mul", before, x), silu=False)
    return m.linear(f"{module}.out_proj", e("Mul", after, y), _HEADROOM)


def _delta_net(m: Modules, index: int, kind: DeltaNet, x: Value) -> Value:
    module, e = f"model.layers.{index}.linear_attn", m.e
    keys, size = kind.key_heads * kind.key_size, kind.key_size
    mixed = _convolved(m, index, f"{module}.conv1d", m.linear(f"{module}.in_proj_qkv", x), silu=True)
    both, value = m.split(mixed, 2 * keys, kind.value_heads * kind.value_size)
    # Queries and keys get the length 1, which is an RMS norm with other constants.
    both = m.unlearned_norm(f"{module}.qk_norm", both, 2 * kind.key_heads, size, _LENGTH_EPSILON / size, size**-0.5)
    query, key = m.split(both, keys, keys)
    rate, step = (m.exact_linear(f"{module}.in_proj_{name}", x) for name in "ba")
    shape: Shape = [kind.value_heads, size, kind.value_size]
    with m.enter(module).marked(WIDE):
        step = e("Softplus", e("Add", step, m.weight(f"{module}.dt_bias")))
        decay = e("Mul", step, e("Neg", e("Exp", m.weight(f"{module}.A_log"))))
        operands = query, key, value, _state(m, index, DELTA_STATE, shape), decay, e("Sigmoid", rate)
        y, state = DeltaRule(kind.key_heads, kind.value_heads, size, kind.value_size)(e, *operands)
        m.present(index, DELTA_STATE, state, shape)
        y = m.norm_by_head(f"{module}.norm", y, kind.value_heads, offset=False)
    gate = activate(e, "silu", m.linear(f"{module}.in_proj_z", x))
    return m.linear(f"{module}.out_proj", e("Mul", gate, y), _HEADROOM)


def mix(m: Modules, index: int, kind: Mixer, x: Value) -> Value:
    match kind:
        case SelfAttention():
            return _attention(m, index, kind, x)
        case DeltaNet():
            return _delta_net(m, index, kind, x)
        case ShortConv():
            return _short_conv(m, index, x)
