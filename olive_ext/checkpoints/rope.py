"""Rotary frequencies from every spelling and type that transformers 4 and 5 know for these families."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.family import Family
from olive_ext.description import Rope

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# transformers ignores the settings of another type, and those that only other runtimes read.
_IGNORED = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attn_factor", "extrapolation_factor", "finetuned"),
)


def _llama3(base: np.ndarray, settings: Config, trained: int) -> np.ndarray:
    factor, low, high = (settings.need(key, PositiveFloat) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = trained * base / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return base * kept + base / factor * (1 - kept)


def _yarn(base: np.ndarray, settings: Config, theta: float, trained: int, factor: float) -> tuple[np.ndarray, float]:
    def pair_that_turns(turns: float) -> float:
        return base.size * math.log(trained / (2 * math.pi * turns)) / math.log(theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(settings.get("beta_fast", float) or 32)
    last = pair_that_turns(settings.get("beta_slow", float) or 1)
    if settings.is_on("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * base.size - 1)
    stretched = np.clip((np.arange(base.size) - first) / ((last - first) or 0.001), 0, 1)
    above, below = settings.get("mscale", float), settings.get("mscale_all_dim", float)
    usual = gain(above) / gain(below) if above and below else gain(1)
    return base / factor * stretched + base * (1 - stretched), settings.get("attention_factor", float, usual)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def read_rope(
    config: Config,
    parameters: Mapping[str, Any],
    theta: float,
    head_size: int,
    family: Family,
    ignored: Collection[str],
) -> tuple[Rope, int]:
    """The rotation that `parameters` describe, and the longest sequence that it is meant for."""
    settings = Config(parameters, {}, f"{config.name}, in its RoPE settings,")
    context = config.need("max_position_embeddings", PositiveInt)
    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    kind = family.aliases.get(kind, kind)
    if kind not in ROPE_TYPES:
        raise config.wrong(f"has the RoPE type '{kind}'; the supported ones are {', '.join(ROPE_TYPES)}")
    theta = settings.get("rope_theta", PositiveFloat, theta)
    share = settings.get("partial_rotary_factor", PositiveFloat, config.get("partial_rotary_factor", PositiveFloat, 1))
    turning = head_size // 2
    if kind == "proportional":  # pairs span the whole head, and the slowest ones stand still
        turning, share = int(share * head_size // 2), 1
    if share != 1 and not family.rotates_partly:
        if kind != "default":
            raise config.wrong(f"has a 'partial_rotary_factor', which its family cannot combine with '{kind}' RoPE")
        share = 1
    rotated = int(head_size * share)
    if rotated % 2 or not 0 < rotated <= head_size:
        raise config.wrong(f"rotates {rotated} of a head's {head_size} features; that must be even and within the head")
    trained = settings.get("original_max_position_embeddings", PositiveInt, context)
    trained = config.get("original_max_position_embeddings", PositiveInt, trained)
    base = theta ** (-np.arange(0, rotated, 2) / rotated)

    rope = Rope(_floats(base))
    if kind == "linear":
        factor = settings.need("factor", PositiveFloat)
        rope = Rope(_floats(base / factor))
        # Vicuna's 16k models keep the base model's length in max_position_embeddings, and their own here.
        context = max(context, config.get("max_sequence_length", PositiveInt, context))
    elif kind == "proportional":
        rope = Rope(_floats(base * (np.arange(base.size) < turning) / settings.get("factor", PositiveFloat, 1.0)))
    elif kind == "dynamic":
        factor = settings.need("factor", PositiveFloat)
        rope, context = Rope(_floats(base), limit=context, dynamic_factor=factor), int(context * max(factor, 1))
    elif kind == "llama3":
        rope = Rope(_floats(_llama3(base, settings, trained)))
    elif kind == "yarn":
        factor = settings.get("factor", PositiveFloat, context / trained)
        frequencies, gain = _yarn(base, settings, theta, trained, factor)
        rope, context = Rope(_floats(frequencies), gain), max(context, int(trained * factor))
    elif kind == "longrope":
        short, long = (np.array(settings.need(f"{key}_factor", list[PositiveFloat])) for key in ("short", "long"))
        if not short.shape == long.shape == base.shape:
            raise config.wrong(f"needs {base.size} numbers in each of 'short_factor' and 'long_factor'")
        factor = settings.get("factor", PositiveFloat, context / trained)
        gain = settings.get("attention_factor", float, math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained)))
        rope = Rope(_floats(base / short), gain, trained, _floats(base / long))
    settings.refuse_unread({*ignored, *_IGNORED, *family.inert}, unknown_too=True)
    return rope, context
