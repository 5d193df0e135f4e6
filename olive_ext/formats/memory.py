"""The memory that running a decoder takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from olive_ext.common.units import MIB

PREFILL_CHUNK = 128
"""A prompt is read in pieces that end at multiples of this, so cached pieces equal freshly computed ones."""
USUAL_CONTEXT = 4096
"""Where none is given. GenAI allocates a whole context's cache up front, so it stays below long ones."""
_RUNTIME = 150 * MIB


def prompt_step(kind: str | None, context: int) -> int:
    """The most tokens in one step. DirectML takes a prompt whole."""
    return context if kind == "dml" else PREFILL_CHUNK


def setting(config: Mapping[str, Any], *spellings: str, default: int) -> int:
    return next((config[key] for key in spellings if isinstance(config.get(key), int) and config[key] > 0), default)


def width_of(config: Mapping[str, Any]) -> int:
    return setting(config, "hidden_size", "n_embd", "d_model", default=1024)


def heads_of(config: Mapping[str, Any]) -> int:
    return setting(config, "num_attention_heads", "n_head", default=max(width_of(config) // 64, 1))


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    cache: int
    """For each token of each sequence."""
    activations: int
    """For each token of a step."""
    scores: int
    """For each token of a step and each token that it attends to."""

    @classmethod
    def of(cls, config: Mapping[str, Any], weights: int, cache: int, item: int, *, flash: bool = False) -> "Needs":
        """`item` is the size of an activation. With `flash`, attention never holds its whole matrix of scores."""
        hidden = width_of(config)
        inner = setting(config, "intermediate_size", default=4 * hidden)
        activations = item * (3 * inner + 4 * hidden) + 4 * 4 * hidden
        return cls(weights, cache, activations, 0 if flash else item * heads_of(config))

    @classmethod
    def together(cls, stages: Sequence["Needs"]) -> "Needs":
        return replace(stages[0], weights=sum(s.weights for s in stages), cache=sum(s.cache for s in stages))

    def on(self, kind: str | None) -> "Needs":
        """The CPU provider lays quantized weights out anew, with a sum for each block."""
        return self if kind in ("cuda", "dml") else replace(self, weights=self.weights * 5 // 4)

    def working(self, step: int, context: int) -> int:
        """For a step of that many tokens."""
        return _RUNTIME + step * (self.activations + self.scores * context)

    def total(self, context: int, step: int) -> int:
        return self.weights + self.cache * context + self.working(min(step, context), context)
