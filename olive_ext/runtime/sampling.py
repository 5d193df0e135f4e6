"""Chooses one sequence's tokens from its logits, with random numbers of its own."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.runtime.options import Options


class Scored(NamedTuple):
    """A token's log-probability before any penalty or constraint, with the likeliest tokens in its place."""

    token: int
    log_prob: float
    rank: int
    top_tokens: np.ndarray
    top_log_probs: np.ndarray


def score(logits: np.ndarray, token: int, alternatives: int) -> Scored:
    shifted = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    top = np.argpartition(shifted, -alternatives)[-alternatives:] if alternatives else np.empty(0, np.int64)
    top = top[np.lexsort((top, -shifted[top]))]
    return Scored(token, float(shifted[token]), int((shifted > shifted[token]).sum()) + 1, top, shifted[top])


def _keep_typical(weights: np.ndarray, share: float) -> None:
    """The tokens whose surprise is nearest to the expected one."""
    alive = np.flatnonzero(weights)
    chances = weights[alive] / weights.sum(dtype=np.float64)
    surprise = -np.log(chances)
    distance = np.abs(surprise - chances @ surprise)
    order = np.argsort(distance)
    last = order[min(int(np.searchsorted(np.cumsum(chances[order]), share)), len(order) - 1)]
    weights[alive[distance > distance[last]]] = 0


def shares(
    scores: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float = 0, typical_p: float = 1
) -> np.ndarray:
    """Weights in proportion to each token's chance, filtered in transformers' order."""
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / np.float32(max(temperature, 1e-6)))
    if (by_rank := 0 < top_k < scores.size) or top_p < 1:
        if by_rank:
            ranked = np.sort(np.partition(weights, -top_k)[-top_k:])[::-1]
            whole = ranked.sum(dtype=np.float64)
        else:  # those that together could not fill what top_p leaves out need no sorting
            whole = weights.sum(dtype=np.float64)
            ranked = np.sort(weights[weights >= np.float32((1 - top_p) * whole / weights.size / 2)])[::-1]
        last = min(int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * whole)), len(ranked) - 1)
        weights *= weights >= ranked[last]
    if min_p:
        weights *= weights >= min_p
    if typical_p < 1:
        _keep_typical(weights, typical_p)
    return weights


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._temperature = float(options.filters) if options.temperature is None else options.temperature
        self._greedy = not self._temperature or options.top_k == 1 or not options.top_p
        self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        window = options.repetition_window
        self._seen: set[int] | deque[int] = set(prompt) if window is None else deque(prompt, min(window, 2**31 - 1))
        self._counts: dict[int, int] = {}

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The logits with the penalties applied, in place if they are float32."""
        options, scores = self._options, logits.astype(np.float32, copy=False)
        if options.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores[seen] *= np.where(scores[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        if self._counts and (options.presence_penalty or options.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= options.presence_penalty + options.frequency_penalty * counts
        if options.logit_bias:
            scores[list(options.logit_bias)] += np.fromiter(options.logit_bias.values(), np.float32)
        if options.allowed_ids:
            allowed = scores[options.allowed_ids]
            scores[:] = -np.inf
            scores[options.allowed_ids] = allowed
        return scores

    def choose(self, scores: np.ndarray) -> int:
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):  # argmax finds a NaN first
            if scores[best] < 0:
                raise OliveExtError("The bad words, the allowed tokens and the answer's form rule out every token.")
            raise OliveExtError("The model's logits are not finite. If it is float16, build it with llama_v2_cpu.")
        if self._greedy:
            return best
        options = self._options
        weights = shares(scores, self._temperature, options.top_k, options.top_p, options.min_p, options.typical_p)
        left = np.flatnonzero(weights > 0) if options.filters else None
        total = np.cumsum(weights if left is None else weights[left], dtype=np.float64)
        drawn = int(np.searchsorted(total, self._random.random() * total[-1], side="right"))
        return drawn if left is None else int(left[drawn])

    def note(self, token: int) -> None:
        (self._seen.add if isinstance(self._seen, set) else self._seen.append)(token)
        self._counts[token] = self._counts.get(token, 0) + 1
