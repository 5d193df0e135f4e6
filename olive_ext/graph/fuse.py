"""Replaces the builder's blocks with the fused operators that a provider has and honours."""

import dataclasses
from collections import Counter

import onnx_ir as ir
from onnx_ir import Value

from olive_ext.formats.derive import is_recurrent, state_output
from olive_ext.formats.spec import IN_PLACE
from olive_ext.graph import blocks
from olive_ext.graph.blocks import MASKED, length, shape_of, steps
from olive_ext.graph.emit import MICROSOFT, Emitter, operator_of, prune, replace
from olive_ext.graph.experts import Experts
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.heads import HeadLayout, made_alike
from olive_ext.graph.match import match
from olive_ext.graph.modules import POSITIONS
from olive_ext.graph.placement import remove_uploads
from olive_ext.graph.recurrent import CausalConv, DeltaRule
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


def fuses_attention(block: blocks.Attention, provider: Provider, half: bool) -> bool:
    """Whether the provider's GroupQueryAttention honours all that the block asks for."""
    features = (provider.windows, block.window), (provider.soft_caps, block.cap), (provider.sinks, block.has_sinks)
    honoured = all(has or not needs for has, needs in (*features, (provider.shared_caches, block.borrows)))
    fits = not block.head_size % 8 and block.head_size <= (provider.max_head_size or block.head_size)
    return honoured and fits and (half or provider.float32_attention)


def _layout(block: blocks.Attention) -> HeadLayout:
    return HeadLayout(block.heads, block.kv_heads, block.head_size)


class _Fuser:
    def __init__(self, model: ir.Model, provider: Provider, half: bool, in_place: bool) -> None:
        self.e, self.provider, self.half, self.in_place = Emitter(model.graph), provider, half, in_place
        self.hidden: int = (recorded_decoder(model) or {})["decoder"]["hidden_size"]
        self.layouts: dict[HeadLayout, HeadLayout] = {}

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
        query, key, value, _, mask, past_key, past_value, sinks = operands
        e, tables = self.e, []
        last, total = cache_lengths(e, mask)
        if block.borrows:
            key = value = e("Slice", query, [0, 0], [0, block.kv_heads * block.head_size], [1, 2])
        turn_query, turn_key = query.producer(), key.producer()
        if self.provider.rotates_in_attention and turn_query is not None and turn_key is not None:
            rotary = operator_of(turn_query) == operator_of(turn_key) == ROTARY
            rotated = rotary and (turn_query.attributes.get_int("rotary_embedding_dim") or block.head_size)
            if rotated and not rotated % 16 and not block.head_size % 16:
                plain_query, positions, *found = turn_query.inputs
                if positions is not None and positions.name == POSITIONS and plain_query and turn_key.inputs[0]:
                    query, key, tables = plain_query, turn_key.inputs[0], found
        node = e.node(
            f"{MICROSOFT}::GroupQueryAttention",
            *(query, key, value, past_key, past_value, last, total, *(tables or (None, None)), None, None, sinks),
            outputs=(True,) * (1 if block.borrows else 3),
            num_heads=block.heads,
            kv_num_heads=block.kv_heads,
            scale=block.scale,
            do_rotary=1 if tables else None,
            local_window_size=block.window,
            softcap=block.cap,
        )
        return list(node.outputs)

    def buffered(self, block: blocks.Attention, *operands: Value) -> list[Value]:
        """Standard operators with GroupQueryAttention's cache: new tokens are written at each sequence's end."""
        query, key, value, tokens, mask, *past, sinks = operands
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
        if block.borrows:
            return [block.attend(e, query, past[0], past[1], allowed, total, sinks)]
        # DirectML has no scatter at this opset. Where also reads and writes each element once, so one buffer will do.
        keys, values = (
            e("Where", written, block.by_head(e, e("GatherND", new, sources, batch_dims=1)), e("Pad", cache, growth))
            for cache, new in zip(past, (key, value), strict=True)
        )
        return [block.attend(e, query, keys, values, allowed, total, sinks), keys, values]

    def multi_head(self, block: blocks.Attention, *operands: Value) -> list[Value]:
        query, key, value, tokens, mask, past_key, past_value, _ = operands
        e, operator = self.e, f"{MICROSOFT}::MultiHeadAttention"
        bias = e.shared(
            ("bias", block.window),
            lambda: e("Expand", e("Where", block.allowed(e, tokens, mask), 0.0, MASKED), [1, block.heads, 1, 1]),
        )
        settings = {"num_heads": block.heads, "scale": block.scale}
        if block.heads == block.kv_heads and block.has_past and not block.borrows:
            inputs = (query, key, value, None, None, bias, past_key, past_value)
            return list(e.node(operator, *inputs, outputs=(True,) * 3, **settings).outputs)
        caches = [block.extend(e, past_key, key), block.extend(e, past_value, value)]
        if block.has_past or block.borrows or block.heads != block.kv_heads:
            repeats = [1, 1, 1, block.heads // block.kv_heads, 1]
            by_token = (e("Unsqueeze", e("Transpose", cache, perm=[0, 2, 1, 3]), [3]) for cache in caches)
            key, value = (e("Reshape", e("Expand", cache, repeats), [0, 0, -1]) for cache in by_token)
        return [e(operator, query, key, value, None, None, bias, **settings), *(() if block.borrows else caches)]

    def attention(self, block: blocks.Attention, *operands: Value) -> list[Value] | None:
        if not self.in_place:
            return None if block.cap or block.has_sinks else self.multi_head(block, *operands)
        e, (query, key, value, *others) = self.e, operands
        layout = self.layouts.get(_layout(block), _layout(block))
        if not block.borrows:
            key, value = layout.stored(e, key), layout.stored(e, value)
        method = self.grouped_query if self.is_fused(block) else self.buffered
        wide = dataclasses.replace(block, kv_heads=layout.stored_heads, head_size=layout.stored_size)
        mixed, *caches = method(wide, layout.query(e, query), key, value, *others)
        return [layout.result(e, mixed), *caches]

    def lay_out(self, attention: list[blocks.Attention]) -> None:
        layouts = set(map(_layout, attention))
        if len(layouts) > 1 and self.provider.through_genai:
            self.layouts = made_alike(layouts)
        elif len(layouts) == 1 and all(map(self.is_fused, attention)):
            self.layouts = {layout: layout.suited_to(self.provider) for layout in layouts}

    def is_fused(self, block: blocks.Attention) -> bool:
        return fuses_attention(block, self.provider, self.half)

    def last_token(self, block: blocks.LastToken, x: Value, tokens: Value, mask: Value) -> list[Value] | None:
        if not self.in_place:
            return None
        e = self.e
        return [block.pick(e, x, e("Sub", e("Min", _filled(e, mask), length(e, tokens)), 1), [1, 1, self.hidden])]

    def gelu(self, _: blocks.GeluTanh, x: Value) -> list[Value]:
        return [self.e(f"{MICROSOFT}::FastGelu", x)]

    def experts(self, block: Experts, *operands: Value) -> list[Value] | None:
        return block.fused(self.e, *operands) if self.provider.experts else None

    def recurrent(self, block: CausalConv | DeltaRule, *operands: Value) -> list[Value] | None:
        return block.fused(self.e, *operands) if self.provider.recurrent else None


def fuse(model: ir.Model, provider: Provider, *, half: bool, in_place: bool, skip: set[type]) -> Counter[str]:
    """Fuse every intact block whose kind is not in `skip`, and count the blocks that had been changed.

    With `in_place`, the cache becomes a buffer that past and present can share. That changes what a caller passes,
    so it happens for every layer or for none.
    """
    remove_uploads(model)
    tagged = [(node, block) for node in model.graph.all_nodes() if (block := blocks.block_of(node))]
    attention = [(node, block) for node, block in tagged if isinstance(block, blocks.Attention)]
    caches = [value for value in model.graph.inputs if state_output(value.name) and not is_recurrent(value.name)]
    in_place = (
        in_place
        and blocks.Attention not in skip
        and sum(not block.borrows for _, block in attention) == len(caches) // 2 > 0
        and all(node.graph is model.graph and match(block, node) for node, block in attention)
    )
    fuser = _Fuser(model, provider, half, in_place)
    if in_place:
        fuser.lay_out([block for _, block in attention])
    methods = {
        blocks.Norm: fuser.norm,
        blocks.Rotary: fuser.rotary,
        blocks.Attention: fuser.attention,
        blocks.LastToken: fuser.last_token,
        blocks.GeluTanh: fuser.gelu,
        Experts: fuser.experts,
        CausalConv: fuser.recurrent,
        DeltaRule: fuser.recurrent,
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
    if fuser.layouts:
        next(iter(fuser.layouts.values())).reshape_caches(model.graph)
    if in_place:
        model.metadata_props[IN_PLACE] = "1"
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.name != POSITIONS or value.uses()]
    return changed
