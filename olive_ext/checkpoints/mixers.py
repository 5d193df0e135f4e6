"""Each layer's mixer, from a config."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.family import FULL, SLIDING, Family
from olive_ext.checkpoints.rope import read_rope
from olive_ext.description import Mixer, Rope, SelfAttention

MAX_CONTEXT = 1 << 24


def _layer_types(config: Config, family: Family, count: int) -> tuple[list[str], int | None]:
    """With the window of those that slide."""
    recurrence = family.recurrence
    known = FULL, "attention", SLIDING, *([recurrence.layer_type] if recurrence else [])
    types = config.get("layer_types", list[str])
    if unknown := set(types or ()).difference(known):
        raise config.wrong(f"has {min(unknown)!r:.60} in 'layer_types'; this family has {', '.join(known)}")
    if types is not None and len(types) != count:
        raise config.wrong(f"has {len(types)} entries in 'layer_types' for {count} layers")
    window = config.get("sliding_window", NonNegativeInt)
    # Qwen's switch removes the window. SmolLM3's only fills in `layer_types`.
    switched_off = "use_sliding_window" in family.defaults and not config.is_on("use_sliding_window")
    if switched_off and (types is None or "sliding_window" in family.defaults):
        window = None
    if types and SLIDING in types and not family.slides:
        raise config.wrong("has sliding layers in 'layer_types', which this family does not support")
    if types and window and not family.mixes_layers and set(types) != {SLIDING}:
        raise config.wrong("has full layers in 'layer_types', though this family's window is for every layer")

    def usual(layer: int) -> str:
        if recurrence and recurrence.is_in(config, layer):
            return recurrence.layer_type
        return SLIDING if window and family.slides and family.slides(config, layer) else FULL

    types = [FULL if kind == "attention" else kind for kind in types or map(usual, range(count))]
    return [*types[:-1], FULL] if family.ends_in_full else types, window


def read_mixers(config: Config, family: Family, count: int, ignored: Collection[str]) -> tuple[list[Mixer], int]:
    """With the context that their rotations are meant for."""
    hidden, heads = config.need("hidden_size", PositiveInt), config.need("num_attention_heads", PositiveInt)
    kv_heads = config.get("num_key_value_heads", PositiveInt, heads)
    head_size = config.get("head_dim", PositiveInt, hidden // heads)
    plain = SelfAttention(heads, kv_heads, head_size, head_size**-0.5, rope=None, window=None)
    plain = replace(plain, **family.attention(config))
    types, window = _layer_types(config, family, count)
    newer, older = (config.get(key, dict[str, Any]) for key in ("rope_parameters", "rope_scaling"))
    parameters, theta = older or newer or {}, config.need("rope_theta", PositiveFloat)
    two_bases = "rope_local_base_freq" in family.defaults
    local_theta = config.need("rope_local_base_freq", PositiveFloat) if two_bases else theta

    @functools.cache
    def rope_for(kind: str, size: int) -> tuple[Rope, int]:
        local = kind == SLIDING and not family.scales_local_rope
        own = parameters.get(kind, {} if local else parameters)
        return read_rope(config, own, local_theta if local else theta, size, family, ignored)

    attentions = {
        layer: replace(plain, **family.layer_attention(config, types, layer))
        for layer, kind in enumerate(types)
        if kind in (FULL, SLIDING)
    }
    if not attentions:
        raise config.wrong("has no attention layer in 'layer_types'")
    context = max(rope_for(types[layer], one.head_size)[1] for layer, one in attentions.items())
    if context > MAX_CONTEXT:
        raise config.wrong(f"has a context of {context} tokens; the limit is {MAX_CONTEXT}")
    window = window if window and window < context else None
    # transformers heeds such a window in the cache, and not in a prompt.
    if window and not (family.slides or "sliding_window" in ignored or config.get("layer_types", list)):
        raise config.wrong(
            f"sets sliding_window to {window}, but its family has none. If that has no effect on the model, list it "
            "in the pass's 'ignore_config_keys'"
        )

    def mixer(layer: int, kind: str) -> Mixer:
        if family.recurrence and layer not in attentions:
            return family.recurrence.read(config)
        own = attentions[layer]
        if heads % own.kv_heads:
            raise config.wrong(f"has {heads} attention heads, which {own.kv_heads} 'num_key_value_heads' do not divide")
        lender = attentions[layer if own.cache_of is None else own.cache_of]
        if (lender.kv_heads, lender.head_size) != (own.kv_heads, own.head_size):
            raise config.wrong(f"gives layer {layer} other heads than layer {own.cache_of}, whose cache it shares")
        rope = rope_for(kind, own.head_size)[0] if family.rotates(config, layer) else None
        return replace(own, rope=rope, window=window if kind == SLIDING else None)

    return [mixer(layer, kind) for layer, kind in enumerate(types)], context
