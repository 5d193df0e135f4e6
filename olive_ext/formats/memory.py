"""The one estimate of the memory that running a model takes."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from olive_ext.common.units import KIB, MIB
from olive_ext.providers.table import Provider

USUAL_CONTEXT = 4096
"""Where none is given. GenAI allocates a whole context's cache up front, so it stays below long ones."""
EMBEDDING_BATCH = 1024
"""The most tokens that are embedded at once, unless one text has more."""
_RUNTIME = 150 * MIB
# Measured on DirectML: benchmarks/gpu.py holds the estimate against its allocations.
_COMPILED_SLACK, _SMALLEST_BUFFER = 20 * MIB, 64 * KIB
_SCORE_COPIES, _UNFUSED_SCORE_COPIES, _CACHE_COPIES, _LOGIT_COPIES = 3.6, 2.2, 4, 4.2


class MemoryEstimate(NamedTuple):
    weights: int
    kv_cache: int
    working: int
    """For the largest step of a prompt as long as the context."""

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working


@dataclass(frozen=True)
class MemoryProfile:
    """Sizes in bytes. Footprints of 0.2 have only the first four."""

    weights: int
    cache: int
    """For each token of each sequence."""
    activations: int
    """For each token of a step."""
    scores: int
    """For each token of a step and each token that it attends to."""
    item: int = 2
    """The size of one activation."""
    cache_tensors: int = 0
    expanded: int = 0
    """A layer's quantized weights in floats, as a GPU holds them for a step of several tokens."""
    in_place: bool = True
    fused_head_size: int = 0
    """0 unless every attention is a GroupQueryAttention."""
    unfused: bool = False
    """Whether every attention is made of standard operators."""
    logits: int = 0
    """For each token of a step, if the model gives them for every position."""
    recurrent: int = 0
    """The states of one sequence that do not grow with it."""
    largest_matrix: int = 0
    """The largest quantized one that a prompt passes through, in floats."""
    largest_weight: int = 0

    @classmethod
    def together(cls, stages: Sequence["MemoryProfile"]) -> "MemoryProfile":
        sums: dict[str, Any] = {
            name: sum(getattr(stage, name) for stage in stages)
            for name in ("weights", "cache", "cache_tensors", "recurrent")
        }
        sums |= {name: max(getattr(stage, name) for stage in stages) for name in ("largest_matrix", "largest_weight")}
        return replace(max(stages, key=lambda stage: stage.activations), **sums)

    @property
    def fixed_states(self) -> int:
        """For each sequence: its recurrent states, the next ones and a checkpoint."""
        return 3 * self.recurrent

    def _temporary(self, step: int, context: int) -> int:
        """DirectML's buffer for a step. It holds a layer's scores several times, in float32 if attention is fused."""
        scores = self.scores * (_UNFUSED_SCORE_COPIES if self.unfused else _SCORE_COPIES * 4 / self.item)
        return self.expanded + int(step * (self.activations + self.logits + scores * context))

    def longest_step(self, provider: Provider, context: int) -> int:
        """The most tokens that the runtime gives the model at once."""
        if self.in_place and provider.chunked_prefill:
            return min(provider.prefill_chunk, context)
        if self.in_place and provider.max_buffer:
            steps = range(1, context + 1)
            return max(bisect_right(steps, provider.max_buffer, key=lambda step: self._temporary(step, context)), 1)
        return context

    def estimate(self, provider: Provider, context: int, batch: int = 1) -> MemoryEstimate:
        step, cache = self.longest_step(provider, context), batch * context * self.cache
        tokens = step if self.in_place else batch * step  # a server prefills one request at a time
        if provider.compiles_steps:
            each = max(cache // self.cache_tensors, _SMALLEST_BUFFER) if self.cache_tensors else 0
            copies = 0 if self.fused_head_size in provider.fused_head_sizes else 2 * _CACHE_COPIES * each
            cache = self.cache_tensors << (each - 1).bit_length() if each and self.in_place else cache
            copies += int(_LOGIT_COPIES * tokens * self.logits)  # GenAI keeps them, and again in float32
            working = _COMPILED_SLACK + self._temporary(tokens, context) + copies
        else:
            scores = 0 if provider.flash_attention and self.fused_head_size else self.scores
            working = _RUNTIME + tokens * (self.activations + scores * context)
            working += self.largest_matrix if provider.expands_weights else 0
        working += int(self.weights * (provider.prepacking[bool(self.expanded)] - 1)) + (0 if self.in_place else cache)
        return MemoryEstimate(self.weights, cache + batch * self.fixed_states, working)
