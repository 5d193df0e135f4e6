"""In-flight batching: generations join and leave between steps. With one slot they take turns."""

import threading
from collections import deque

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.runtime.backend import Backend
from olive_ext.runtime.folder import Folder
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.needs import CHUNK
from olive_ext.runtime.rows import Row, Rows

_READ_BETWEEN_STEPS = 4 * CHUNK
"""The prompt tokens for which running answers are held up."""


class Scheduler:
    def __init__(self, backend: Backend, folder: Folder, rows: Rows) -> None:
        self._backend, self._folder, self.rows = backend, folder, rows
        self.waiting: deque[Generation] = deque()
        self._stepping = threading.Lock()

    def advance(self, waiter: Generation | None = None) -> bool:
        """One step for everyone, from any thread. Returns whether there was any work."""
        seen = len(waiter.pieces) if waiter else 0
        with self._stepping:
            if waiter and (len(waiter.pieces) > seen or waiter.finish_reason):  # another thread has made the step
                return True
            try:
                self._seat()
                if not self.rows.generations():
                    return False
                self._read_prompts()
                self._decode()
            except BaseException as error:  # the cache may be half written, so nobody can go on from it
                failure = OliveExtError(f"The model failed while running: {str(error) or type(error).__name__}")
                for generation in self.rows.generations() or list(self.waiting)[:1]:
                    generation.finish("error", failure)
                self.rows.forget()
                if not isinstance(error, Exception):
                    raise
            return True

    def _past_limit(self, generation: Generation) -> bool:
        return self._folder.rope_limit is not None and len(generation.sequence) > self._folder.rope_limit

    def _seat(self) -> None:
        for row in self.rows:
            if row.generation and row.generation.finish_reason:
                row.generation = None
        for generation in [one for one in list(self.waiting) if one.finish_reason]:
            self.waiting.remove(generation)
        while self.waiting and self.rows.admit(self.waiting[0], reuse=not self._past_limit(self.waiting[0])):
            self.waiting.popleft()

    def _running(self, *, reading: bool) -> list[tuple[Row, Generation]]:
        """The rows that have a prompt to read, or else those that have a token to decode."""
        pairs = [(row, row.generation) for row in self.rows if row.generation and not row.generation.finish_reason]
        return [(row, one) for row, one in pairs if (len(row.tokens) < one.prompt_tokens) == reading]

    def _give(self, row: Row, generation: Generation, logits: np.ndarray) -> None:
        row.reusable &= not self._past_limit(generation)
        try:
            generation.take(logits)
        except OliveExtError as error:
            generation.finish("error", error)
        if self._folder.refills and len(generation.sequence) - 1 == self._folder.rope_limit:
            row.tokens.clear()
            row.in_chunks = 0

    def _read_prompts(self) -> None:
        left = _READ_BETWEEN_STEPS
        for row, generation in sorted(self._running(reading=True), key=lambda pair: pair[0].used):
            sequence = generation.sequence
            whole = not self._backend.resumes or self._past_limit(generation)
            while left > 0 and not generation.finish_reason:
                self.rows.make_room(generation)
                start = len(row.tokens)
                end = len(sequence) if whole else min(len(sequence), start - start % CHUNK + CHUNK)
                index = next(index for index, other in enumerate(self.rows) if other is row)
                piece = np.array([sequence[start:end]])
                logits = self._backend.run(index, piece, np.array([end]), generation.request.prefix)
                row.tokens += sequence[start:end]
                if row.in_chunks == start and end - start == CHUNK:
                    row.in_chunks = end
                left -= end - start
                if end == len(sequence):
                    self._give(row, generation, logits[0])
                    break

    def _decode(self) -> None:
        running = self._running(reading=False)
        if not running:
            return
        self.rows.make_room(max((one for _, one in running), key=lambda one: len(one.sequence)))
        batch = self.rows[: self.rows.gather([row for row, _ in running])]
        decoding = {id(row): generation for row, generation in running}
        # Any other row takes part with a token that is written behind its own, and forgotten.
        tokens = np.array([[decoding[id(row)].sequence[-1] if id(row) in decoding else 0] for row in batch])
        logits = self._backend.run(0, tokens, np.array([len(row.tokens) + 1 for row in batch]), None)
        for row, values in zip(batch, logits, strict=True):
            if generation := decoding.get(id(row)):
                row.tokens.append(generation.sequence[-1])
                self._give(row, generation, values)
