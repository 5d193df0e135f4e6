"""In-flight batching: generations join and leave between steps. With one slot they take turns."""

import threading
from collections import deque
from itertools import count

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.runtime.backend import IDLE, Backend
from olive_ext.runtime.folder import BuiltModel
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.kv_cache import KvCache, Slot
from olive_ext.runtime.speculation import Speculator

_PREFILL_BETWEEN_STEPS = 512
"""The prompt tokens for which running answers are held up, unless two chunks are more."""


class Scheduler:
    def __init__(self, backend: Backend, folder: BuiltModel, cache: KvCache, speculator: Speculator | None) -> None:
        self._backend, self._folder, self.cache = backend, folder, cache
        self._speculator, self._turns = speculator, count(1)
        self.waiting: deque[Generation] = deque()
        self._stepping = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return any(not one.finish_reason for one in (*list(self.waiting), *self.cache.generations()))

    def advance(self, waiter: Generation | None = None) -> bool:
        """One step for everyone, from any thread. Returns whether there was any work."""
        seen = len(waiter.pieces) if waiter else 0
        with self._stepping:
            if waiter and (len(waiter.pieces) > seen or waiter.finish_reason):  # another thread has made the step
                return True
            try:
                self._admit()
                if not self.cache.generations():
                    return False
                self._prefill()
                self._decode()
            except BaseException as error:  # the cache may be half written, so nobody can go on from it
                failure = OliveExtError(f"The model failed while running: {str(error) or type(error).__name__}")
                for generation in self.cache.generations() or list(self.waiting)[:1]:
                    generation.finish("error", failure)
                self.cache.forget()
                if not isinstance(error, Exception):
                    raise
            return True

    def _past_limit(self, generation: Generation) -> bool:
        return self._folder.spec.rope_limit is not None and len(generation.sequence) > self._folder.spec.rope_limit

    def _may_reuse(self, generation: Generation) -> bool:
        """A prompt that is scored needs the logits of every token, which no slot keeps."""
        return generation.prefill_tokens == generation.prompt_tokens and not self._past_limit(generation)

    def _admit(self) -> None:
        for slot in self.cache:
            if slot.generation and slot.generation.finish_reason:
                slot.generation = None
        for generation in [one for one in list(self.waiting) if one.finish_reason]:
            self.waiting.remove(generation)
        while self.waiting and self.cache.admit(self.waiting[0], reuse=self._may_reuse(self.waiting[0])):
            self.waiting.popleft()

    def _running(self, *, prefilling: bool) -> list[tuple[Slot, Generation]]:
        """The slots that have a prompt to prefill, or else those that have a token to decode."""
        pairs = [
            (slot, slot.generation) for slot in self.cache if slot.generation and not slot.generation.finish_reason
        ]
        return [(slot, one) for slot, one in pairs if (len(slot.tokens) < one.prefill_tokens) == prefilling]

    def _give(self, slot: Slot, generation: Generation, logits: np.ndarray) -> None:
        slot.reusable &= not self._past_limit(generation)
        try:
            generation.take(logits)
        except OliveExtError as error:
            generation.finish("error", error)
        if self._folder.spec.refills and len(generation.sequence) - 1 == self._folder.spec.rope_limit:
            slot.cut(0)

    def _prefill(self) -> None:
        """Prompts take turns. The one with least left goes first, and the oldest gets the last chunk of each step."""
        left = max(_PREFILL_BETWEEN_STEPS, 2 * self.cache.chunk)
        while left > 0 and (prompts := self._running(prefilling=True)):
            if left > self.cache.chunk:
                turn = min(prompts, key=lambda pair: (len(pair[1].sequence) - len(pair[0].tokens), pair[0].used))
            else:
                turn = min(prompts, key=lambda pair: pair[0].used)
            left -= self._prefill_chunk(*turn)
            self._admit()

    def _prefill_chunk(self, slot: Slot, generation: Generation) -> int:
        """Returns the number of its tokens."""
        self.cache.make_room(generation)
        sequence, start, chunk = generation.sequence, len(slot.tokens), self.cache.chunk
        whole = not self._backend.resumes or self._past_limit(generation)
        end = len(sequence) if whole else min(len(sequence), start - start % chunk + chunk)
        index = self.cache.row_of(slot)
        logits = self._backend.run(index, np.array([sequence[start:end]]), np.array([end]), generation.request.prefix)
        slot.tokens += sequence[start:end]
        if slot.in_chunks == start and end - start == chunk:
            slot.in_chunks = end
        self.cache.keep_state(index, len(sequence))
        if end == len(sequence):
            self._give(slot, generation, logits[0])
        if self._speculator:
            self._speculator.read_along(index)
        return end - start

    def _decode(self) -> None:
        """Those with a draft take turns, one in each step, so that they do not starve the batch."""
        running, drafts = [], []
        for slot, generation in self._running(prefilling=False):
            if draft := self._speculator and self._speculator.draft(self.cache.row_of(slot), generation):
                drafts.append((slot, generation, draft))
            else:
                running.append((slot, generation))
        if drafts:
            self._verify(*min(drafts, key=lambda turn: turn[0].verified))
        if running:
            self._decode_together(running)

    def _verify(self, slot: Slot, generation: Generation, draft: list[int]) -> None:
        """Each token is chosen as it would be without a draft, which only has the logits ready while it is right."""
        self.cache.make_room(generation, len(draft))
        tokens, slot.verified = [generation.sequence[-1], *draft], next(self._turns)
        logits = self._backend.verify(self.cache.row_of(slot), tokens, len(slot.tokens) + len(tokens))
        generation.drafted_tokens += len(draft)
        for index, (token, values) in enumerate(zip(tokens, logits, strict=True)):
            if generation.finish_reason or generation.sequence[-1] != token:
                break
            generation.accepted_tokens += index > 0
            slot.tokens.append(token)
            self._give(slot, generation, values)

    def _decode_together(self, running: list[tuple[Slot, Generation]]) -> None:
        self.cache.make_room(max((one for _, one in running), key=lambda one: len(one.sequence)))
        batch = self.cache[: self.cache.gather([slot for slot, _ in running])]
        decoding = {id(slot): generation for slot, generation in running}
        # Any other slot takes part as an idle row.
        tokens = np.array([[decoding[id(slot)].sequence[-1] if id(slot) in decoding else IDLE] for slot in batch])
        logits = self._backend.run(0, tokens, np.array([len(slot.tokens) + 1 for slot in batch]), None)
        for slot, values in zip(batch, logits, strict=True):
            if generation := decoding.get(id(slot)):
                slot.tokens.append(generation.sequence[-1])
                self._give(slot, generation, values)
