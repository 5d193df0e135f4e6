"""The rows of the cache: what each holds, who is using it, and how large the whole must be."""

from dataclasses import dataclass, field
from itertools import count

from olive_ext.runtime.backend import Backend
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.needs import CHUNK
from olive_ext.runtime.steadiness import Padding

_LEAST_LENGTH = 256
_SPARE_ROWS = 4
"""Rows that are kept even for a single request, so that a few conversations can take turns."""


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    in_chunks: int = 0
    """How many of them were read as whole pieces of a prompt."""
    reusable: bool = False
    generation: Generation | None = None
    used: int = 0

    def shared_with(self, generation: Generation) -> int:
        """The tokens that `generation` need not read again. Its last one always is, for the logits."""
        request = generation.request
        if not self.reusable or request.prefix is not None:
            return 0
        most = min(self.in_chunks if request.repeatable else len(self.tokens), len(request.prompt) - 1)
        same = next((index for index in range(most) if self.tokens[index] != request.prompt[index]), most)
        return same - same % CHUNK if request.repeatable else same


class Rows(list[Row]):
    def __init__(self, backend: Backend, slots: int, padding: Padding, budget: int, *, grows: bool) -> None:
        """`budget` bounds rows times length. Unless it `grows`, the cache is made anew for each request."""
        self._backend, self._slots, self._padded, self.budget, self.grows = backend, slots, padding, budget, grows
        self.length = 0
        self._clock = count(1)

    def generations(self) -> list[Generation]:
        return [row.generation for row in self if row.generation]

    def _height(self, *more: int) -> int:
        return self._padded(max([1, *(index + 1 for index, row in enumerate(self) if row.generation), *more]))

    def admit(self, generation: Generation, *, reuse: bool) -> bool:
        """Give it a row, if one is free and the budget would hold everyone at their longest."""
        longest = max(one.room for one in (generation, *self.generations()))
        free = [index for index, row in enumerate(self) if not row.generation] or [len(self)]
        free = [index for index in free if self._height(index + 1) * longest <= self.budget]
        if not free or len(self.generations()) == self._slots:
            return False
        shared = {index: self[index].shared_with(generation) if reuse else 0 for index in free if index < len(self)}
        index = max(shared, key=lambda index: (shared[index], -self[index].used), default=len(self))
        if index == len(self):
            self._resize(index + 1, generation)
        row, kept = self[index], shared.get(index, 0)
        del row.tokens[kept:]
        row.in_chunks, row.reusable = min(row.in_chunks, kept), self.grows and generation.request.prefix is None
        row.generation, row.used, generation.reused_tokens = generation, next(self._clock), kept
        if not self.grows:
            self._resize(1, generation)
        return True

    def make_room(self, generation: Generation) -> None:
        if len(generation.sequence) >= self.length:  # one place stays free, for a row that pads a batch
            self._resize(1, generation)

    def _resize(self, height: int, generation: Generation) -> None:
        everyone = [generation, *self.generations()]
        height, longest = self._height(height), max(one.room for one in everyone)
        needed, length = max(len(one.sequence) for one in everyone) + 1, self.length
        if needed > length or not self.grows:
            length = min(max(needed * 3 // 2, _LEAST_LENGTH), longest) if self.grows else longest
        roomy = max(len(self), height, self._padded(min(max(1 << (height - 1).bit_length(), _SPARE_ROWS), self._slots)))
        height, length = (roomy, length) if roomy * length <= self.budget else (height, min(length, longest))
        self[:] = [*self, *(Row() for _ in range(height))][:height]
        for row in self:
            del row.tokens[length - 1 if self.grows else 0 :]
            row.in_chunks = min(row.in_chunks, len(row.tokens))
        self.length = 0  # in case the memory is not there
        self._backend.resize(height, length, [len(row.tokens) for row in self])
        self.length = length

    def gather(self, wanted: list[Row]) -> int:
        """Bring these rows to the front, where that is cheap. Returns the size of a batch that includes them."""
        chosen = {id(row) for row in wanted}
        places = [index for index, row in enumerate(self) if id(row) in chosen]
        size = self._padded(len(wanted))
        if not self._backend.swaps:
            return self._padded(places[-1] + 1)
        holes = (index for index in range(size) if index not in places)
        for place, hole in zip((index for index in places if index >= size), holes, strict=False):
            self._backend.swap((place, hole), (len(self[place].tokens), len(self[hole].tokens)))
            self[place], self[hole] = self[hole], self[place]
        return size

    def forget(self) -> None:
        self.clear()
        self.length = 0
