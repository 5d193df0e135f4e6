"""Chooses one sequence's tokens from its logits, with random numbers of its own."""

import math
from collections.abc import Sequence

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.runtime.options import Options


def shares(scores: np.ndarray, temperature: float, top_k: int, top_p: float) -> np.ndarray:
    """Weights in proportion to each token's chance, filtered in transformers' order."""
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / np.float32(max(temperature, 1e-6)))
    if not 0 < top_k < scores.size and top_p == 1:
        return weights
    ranked = np.sort(weights)[::-1][: top_k or None]
    total = np.cumsum(ranked, dtype=np.float64)
    weights[weights < ranked[np.searchsorted(total, top_p * total[-1])]] = 0
    return weights


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        narrowed = options.top_k or options.top_p < 1
        self._temperature = float(bool(narrowed)) if options.temperature is None else options.temperature
        self._greedy = not self._temperature or options.top_k == 1 or not options.top_p
        self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self._seen = set(prompt)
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
        return scores

    def choose(self, scores: np.ndarray) -> int:
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):  # argmax finds a NaN first
            if scores[best] < 0:
                raise OliveExtError("The bad words rule out every token.")
            raise OliveExtError("The model's logits are not finite. If it is float16, build it with llama_v2_cpu.")
        if self._greedy:
            return best
        total = np.cumsum(shares(scores, self._temperature, self._options.top_k, self._options.top_p), dtype=np.float64)
        return int(np.searchsorted(total, self._random.random() * total[-1], side="right"))

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
