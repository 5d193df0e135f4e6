"""Replaces the builder's blocks with the fused operators that a provider has and honours."""

from collections import Counter

import onnx_ir as ir
from onnx_ir import Value

from olive_ext.formats.derive import state_output
from olive_ext.formats.spec import IN_PLACE
from olive_ext.graph import blocks
from olive_ext.graph.blocks import MASKED, length, shape_of, steps
from olive_ext.graph.decoder import POSITIONS
from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, prune, replace
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.heads import HeadLayout
from olive_ext.graph.match import match
from olive_ext.graph.placement import remove_uploads
from olive_ext.providers.table import Provider

ROTARY = f"{MICROSOFT}::RotaryEmbedding"
SKIP_NORM = f"{MICROSOFT}::SkipSimplifiedLayerNormalization"


def lone_norm(e: Emitter, skip_norm: str, x: Value, epsilon: float, *parameters: Value | None) -> Value:
    """A fused norm with nothing to add, as the norm of x + x. onnx's checker refuses ONNX Runtime's plain RMS norm."""
    return e(skip_norm, x, x, *parameters, epsilon=4 * epsilon)


def _filled(e: Emitter, mask: Value) -> Value:
    """How many places of each sequence's cache are in use after this step, as a column."""
    if e.root.opset_imports[""] < 13:
        return e.shared("filled", lambda: e("ReduceSum", mask, axes=[1]))
    return e.shared("filled", lambda: e("ReduceSum", mask, [1]))


def cache_lengths(e: Emitter, mask: Value) -> list[Value]:
    """GroupQueryAttention's `seqlens_k` and `total_sequence_length`."""

    def make() -> list[Value]:
        last = e("Reshape", e("Sub", _filled(e, mask), 1), [-1])
        return [e.cast(size, ir.DataType.INT32) for size in (last, length(e, mask))]

    return e.shared("lengths", make)


class _Fuser:
    def __init__(self, model: ir.Model, provider: Provider, half: bool, in_place: bool) -> None:
        self.e, self.provider, self.half, self.in_place = Emitter(model.graph), provider, half, in_place
        self.hidden: int = (recorded_decoder(model) or {})["decoder"]["hidden_size"]
        self.widened: HeadLayout | None = None

    def norm(self, block: blocks.Norm, x: Value, weight: Value) -> list[Value]:
        total = x.producer()
        # Only the residual sums have two operands of one shape; a bias is an initializer.
        if total is None or total.op_type != "Add" or any(v is None or v.is_initializer() for v in total.inputs):
            return [lone_norm(self.e, SKIP_NORM, x, block.epsilon, weight)]
        scope = self.e.scope
        self.e.before(total).scope = scope
        wanted = (True, False, False, True)
        node = self.e.node(SKIP_NORM, *total.inputs, weight, outputs=wanted, epsilon=block.epsilon)
        replace(x, node.outputs[3])
        return [node.outputs[0]]

    def rotary(self, block: blocks.Rotary, *operands: Value) -> list[Value]:
        partial = block.rotated if block.rotated < block.head_size else 0
        heads = block.heads if partial else 0
        return [self.e(ROTARY, *operands, interleaved=0, num_heads=heads, rotary_embedding_dim=partial)]

    def grouped_query(self, block: blocks.Attention, *operands: Value) -> list[Value]:
        query, key, value, _, mask, past_key, past_value = operands
        e, tables = self.e, []
        last, total = cache_lengths(e, mask)
        turn_query, turn_key = query.producer(), key.producer()
        if self.provider.rotates_in_attention and turn_query is not None and turn_key is not None:
            rotary = operator_of(turn_query) == operator_of(turn_key) == ROTARY
            rotated = rotary and (turn_query.attributes.get_int("rotary_embedding_dim") or block.head_size)
            if rotated and not rotated % 16 and not block.head_size % 16:
                plain_query, positions, *found = turn_query.inputs
                if positions is not None and positions.name == POSITIONS and plain_query and turn_key.inputs[0]:
                    query, key, tables = plain_query, turn_key.inputs[0], found
        layout = self.widened or HeadLayout(block.heads, block.kv_heads, block.head_size)
        node = e.node(
            f"{MICROSOFT}::GroupQueryAttention",
            *(layout.query(e, query), layout.padded(e, key), layout.padded(e, value)),
            *(past_key, past_value, last, total, *tables),
            outputs=(True,) * 3,
            num_heads=block.heads,
            kv_num_heads=block.kv_heads // layout.joined,
            scale=block.scale,
            do_rotary=1 if tables else None,
            local_window_size=block.window,
            softcap=block.cap,
        )
        return [layout.result(e, node.outputs[0]), *node.outputs[1:]]

    def buffered(self, block: blocks.Attention, *operands: Value) -> list[Value]:
        """Standard operators with GroupQueryAttention's cache: new tokens are written at each sequence's end."""
        query, key, value, tokens, mask, *past = operands
        e = self.e

        def frame() -> tuple[Value, ...]:
            new, held = length(e, tokens), length(e, past[0], 2)
            total = e("Max", held, length(e, mask))
            start = e("Max", e("Sub", _filled(e, mask), new), 0)
            places = e("Unsqueeze", e("Add", start, steps(e, new)), [1, 3])
            offsets = e("Sub", steps(e, total), start)
            sources = e("Min", e("Max", offsets, 0), e("Sub", new, 1))
            written = e("Unsqueeze", e("Equal", sources, offsets), [1, 3])
            growth = shape_of(e, 0, 0, 0, 0, 0, 0, e("Sub", total, held), 0)
            return places, total, e("Unsqueeze", sources, [2]), written, growth

        places, total, sources, written, growth = e.shared("buffer", frame)
        allowed = e.shared(("reach", block.window), lambda: block.within_reach(e, places, total))
        # DirectML has no scatter at this opset. Where also reads and writes each element once, so one buffer will do.
        keys, values = (
            e("Where", written, block.by_head(e, e("GatherND", new, sources, batch_dims=1)), e("Pad", cache, growth))
            for cache, new in zip(past, (key, value), strict=True)
        )
        return [block.attend(e, query, keys, values, allowed, total), keys, values]

    def multi_head(self, block: blocks.Attention, *operands: Value) -> list[Value]:
        query, key, value, tokens, mask, past_key, past_value = operands
        e, operator = self.e, f"{MICROSOFT}::MultiHeadAttention"
        bias = e.shared(
            ("bias", block.window),
            lambda: e("Expand", e("Where", block.allowed(e, tokens, mask), 0.0, MASKED), [1, block.heads, 1, 1]),
        )
        settings = {"num_heads": block.heads, "scale": block.scale}
        if block.heads == block.kv_heads and block.has_past:
            inputs = (query, key, value, None, None, bias, past_key, past_value)
            return list(e.node(operator, *inputs, outputs=(True,) * 3, **settings).outputs)
        caches = [block.extend(e, past_key, key), block.extend(e, past_value, value)]
        if block.has_past or block.heads != block.kv_heads:
            repeats = [1, 1, 1, block.heads // block.kv_heads, 1]
            by_token = (e("Unsqueeze", e("Transpose", cache, perm=[0, 2, 1, 3]), [3]) for cache in caches)
            key, value = (e("Reshape", e("Expand", cache, repeats), [0, 0, -1]) for cache in by_token)
        return [e(operator, query, key, value, None, None, bias, **settings), *caches]

    def attention(self, block: blocks.Attention, *operands: Value) -> list[Value] | None:
        if not self.in_place:
            return None if block.cap else self.multi_head(block, *operands)
        return self.grouped_query(block, *operands) if self.is_fused(block) else self.buffered(block, *operands)

    def is_fused(self, block: blocks.Attention) -> bool:
        provider = self.provider
        honoured = (provider.windows or not block.window) and (provider.soft_caps or not block.cap)
        return honoured and not block.head_size % 8 and (self.half or provider.float32_attention)

    def last_token(self, block: blocks.LastToken, x: Value, tokens: Value, mask: Value) -> list[Value] | None:
        if not self.in_place:
            return None
        e = self.e
        return [block.pick(e, x, e("Sub", e("Min", _filled(e, mask), length(e, tokens)), 1), [1, 1, self.hidden])]

    def gelu(self, _: blocks.GeluTanh, x: Value) -> list[Value]:
        return [self.e(f"{MICROSOFT}::FastGelu", x)]


def fuse(model: ir.Model, provider: Provider, *, half: bool, in_place: bool, skip: set[type]) -> Counter[str]:
    """Fuse every intact block whose kind is not in `skip`, and count the blocks that had been changed.

    With `in_place`, the cache becomes a buffer that past and present can share. That changes what a caller passes,
    so it happens for every layer or for none.
    """
    remove_uploads(model)
    tagged = [(node, block) for node in model.graph.all_nodes() if (block := blocks.block_of(node))]
    attention = [(node, block) for node, block in tagged if isinstance(block, blocks.Attention)]
    in_place = (
        in_place
        and blocks.Attention not in skip
        and len(attention) == sum(bool(state_output(value.name)) for value in model.graph.inputs) // 2 > 0
        and all(node.graph is model.graph and match(block, node) for node, block in attention)
    )
    fuser = _Fuser(model, provider, half, in_place)
    if in_place and all(fuser.is_fused(block) for _, block in attention):  # GenAI gives every layer's cache one shape
        first = attention[0][1]
        fuser.widened = HeadLayout(first.heads, first.kv_heads, first.head_size).suited_to(provider)
    methods = {
        blocks.Norm: fuser.norm,
        blocks.Rotary: fuser.rotary,
        blocks.Attention: fuser.attention,
        blocks.LastToken: fuser.last_token,
        blocks.GeluTanh: fuser.gelu,
    }
    changed: Counter[str] = Counter()
    for node, block in tagged:
        if type(block) in skip:
            continue
        found = match(block, node)
        if found is None:
            changed[type(block).__name__] += 1
            continue
        fuser.e.before(node)
        results = methods[type(block)](block, *found.operands)  # type: ignore[operator]
        for old, new in zip(found.results, results, strict=True) if results else ():
            replace(old, new)
    prune(model.graph)
    if fuser.widened:
        fuser.widened.reshape_caches(model.graph)
    if in_place:
        model.metadata_props[IN_PLACE] = "1"
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.name != POSITIONS or value.uses()]
    return changed
