"""Decides which tokens to draft, so that one step can verify several.

Several tokens take other kernels than one does, and their logits differ in the last digits. So that an answer is the
same in any batch and on every run, a draft depends only on that answer's own tokens: never on the load or the clock.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from olive_ext.hardware.devices import Device
from olive_ext.runtime.draft_model import DraftModel
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.kv_cache import KvCache
from olive_ext.runtime.lookup import Chances, Lookup

_WIDEST = 11
_MARGIN, _BATCH_MARGIN = 1.05, 1.6
"""The least speed-up that a draft must promise. Verifying takes a request out of its batch, where a token is cheap."""
_LOOKUP_SUFFICES = 1.5
"""The promised speed-up from which a draft model is not asked."""
_WORTH = 2
"""How far a draft model's chance of being right so far must exceed the cost of one more guess."""
_CONFIDENCES = 0.2, 0.4, 0.6, 0.78, 0.95
"""How often a draft model is right, for each fifth of the probability that it gives its own choice."""
_MOST_CREDIT, _ALLOWANCE = 6, 0.015
"""In steps. A draft model rests once it has cost more than it saved, and earns a little with each token."""


class Costs(NamedTuple):
    """Of verifying, in plain steps."""

    step: float
    token: float

    @classmethod
    def on(cls, devices: Sequence[Device]) -> "Costs":
        """A GPU leaves its captured step and its kernels for one token. That figure is a cautious guess."""
        on_gpu = [device.provider.is_gpu for device in devices]
        return cls(2.5 if any(on_gpu) else 1.0, 0.05 if all(on_gpu) else 0.21)

    def of(self, width: int) -> float:
        return self.step + self.token * width if width else 1.0


@dataclass
class _Answer:
    lookup: Lookup
    chances: Chances = field(default_factory=lambda: Chances(_CONFIDENCES))
    credit: float = _MOST_CREDIT
    length: int = 0
    """Of the sequence, when the draft was made."""
    draft: list[int] = field(default_factory=list)
    guesses: list[tuple[int, int]] = field(default_factory=list)
    """The draft model's, each with the kind of its confidence."""


class Speculator:
    def __init__(self, cache: KvCache, costs: Costs, model: DraftModel | None, limit: int, *, batches: bool) -> None:
        """No draft takes a sequence past `limit` tokens."""
        self._cache, self._costs, self._model, self._limit = cache, costs, model, limit
        self._margin = _BATCH_MARGIN if batches and not model else _MARGIN
        self._answers: WeakKeyDictionary[Generation, _Answer] = WeakKeyDictionary()

    def _best(self, guesses: Iterable[tuple[int, float]]) -> tuple[list[int], float]:
        """The start of the guesses that promises the greatest speed-up, and that speed-up."""
        tokens, reach, expected, best = [], 1.0, 1.0, (0, 1.0)
        for token, chance in guesses:
            if (reach := reach * chance) < self._costs.token * best[1]:
                break
            tokens.append(token)
            expected += reach
            best = max(best, (len(tokens), expected / self._costs.of(len(tokens))), key=lambda pair: pair[1])
        return tokens[: best[0]] if best[1] >= self._margin else [], best[1]

    def _from_model(
        self, model: DraftModel, answer: _Answer, logits: Iterator[np.ndarray]
    ) -> Iterator[tuple[int, float]]:
        """It goes on while the next guess is likely to be worth its own step too."""
        reach = 1.0
        for values in logits:
            token = int(values.argmax())
            confidence = np.nan_to_num(1 / np.exp(values - values[token], dtype=np.float32).sum())
            kind = min(int(confidence * len(_CONFIDENCES)), len(_CONFIDENCES) - 1)
            answer.guesses.append((token, kind))
            yield token, answer.chances[kind]
            if (reach := reach * answer.chances[kind]) < _WORTH * (self._costs.token + model.cost):
                return

    def _learn(self, answer: _Answer, sequence: list[int]) -> None:
        answer.lookup.follow(sequence)
        new = sequence[answer.length :]
        for (token, kind), actual in zip(answer.guesses, new, strict=False):
            answer.chances.note(kind, token == actual)
            if token != actual:
                break
        if self._model and answer.guesses:
            answer.credit += len(new) - self._costs.of(len(answer.draft)) - self._model.cost * len(answer.guesses)
        answer.credit = min(answer.credit + _ALLOWANCE, _MOST_CREDIT)
        answer.length, answer.guesses = len(sequence), []

    def read_along(self, row: int) -> None:
        """After a chunk of a prompt. So a draft model holds nobody up for long, and its chunks are reused too."""
        slot = self._cache[row]
        if self._model and slot.drafted < len(slot.tokens) <= self._model.limit:
            self._model.read(row, slot, slot.tokens, self._cache.chunk)

    def draft(self, row: int, generation: Generation) -> list[int]:
        """The tokens that may follow its sequence. They stay the same until that grows."""
        sequence, model = generation.sequence, self._model
        if len(sequence) <= generation.prompt_tokens:  # a prompt that is being scored
            return []
        if generation not in self._answers:
            self._answers[generation] = _Answer(Lookup(generation.request.prompt))
        answer = self._answers[generation]
        if answer.length == len(sequence):
            return answer.draft
        self._learn(answer, sequence)
        slot = self._cache[row]
        slot.cut(len(slot.tokens))  # a draft model forgets its wrong guesses
        most = max(min(_WIDEST, min(generation.room - 1, self._limit) - len(sequence)), 0)
        answer.draft, gain = self._best(islice(answer.lookup.guesses(), most))
        if model and most and gain < _LOOKUP_SUFFICES and answer.credit > 0 and len(sequence) + most <= model.limit:
            self._cache.make_room(generation, most)
            logits = islice(model.continuations(row, slot, sequence, self._cache.chunk), most)
            answer.draft = self._best(self._from_model(model, answer, logits))[0]
        return answer.draft
