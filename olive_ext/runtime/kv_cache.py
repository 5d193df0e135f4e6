"""The slots of the cache: what each holds, who is using it, and how large the whole must be."""

from dataclasses import dataclass, field
from itertools import count

from olive_ext.runtime.backend import Backend
from olive_ext.runtime.batch_invariance import Padding
from olive_ext.runtime.generation import Generation

_LEAST_LENGTH = 256
_SPARE_SLOTS = 4
"""Slots that are kept even for a single request, so that a few conversations can take turns."""


@dataclass
class Slot:
    tokens: list[int] = field(default_factory=list)
    in_chunks: int = 0
    """How many of them were read as whole pieces of a prompt."""
    checkpoint: int | None = None
    """For a model with recurrent states, the number of tokens after which they were kept."""
    drafted: int = 0
    """How many a draft model has read. Until its draft is verified, that counts too."""
    reusable: bool = False
    generation: Generation | None = None
    used: int = 0
    verified: int = 0
    """When it last had a draft verified."""

    def shared_with(self, generation: Generation, chunk: int) -> int:
        """The tokens that `generation` need not read again. Its last one always is, for the logits."""
        request = generation.request
        if not self.reusable or request.prefix is not None:
            return 0
        most = min(self.in_chunks if request.repeatable else len(self.tokens), len(request.prompt) - 1)
        same = next((index for index in range(most) if self.tokens[index] != request.prompt[index]), most)
        same -= same % chunk if request.repeatable else 0
        if self.checkpoint is None or same == len(self.tokens):
            return same
        return self.checkpoint if self.checkpoint <= same else 0

    def cut(self, count: int) -> None:
        """A recurrent state cannot be cut, so the caller has it put back, or starts afresh."""
        del self.tokens[count:]
        self.in_chunks, self.drafted = min(self.in_chunks, count), min(self.drafted, count)
        if self.checkpoint and self.checkpoint > count:
            self.checkpoint = 0


class KvCache(list[Slot]):
    def __init__(self, backend: Backend, max_batch: int, padding: Padding, budget: int, *, grows: bool) -> None:
        """`budget` bounds slots times length. Unless it `grows`, the cache is made anew for each request."""
        self._backend, self._max_batch, self._padded, self.budget, self.grows = (
            backend,
            max_batch,
            padding,
            budget,
            grows,
        )
        self.length = 0
        self.mirror: Backend | None = None
        """A draft model's backend, which has the same slots."""
        self.chunk = backend.chunk
        self._clock = count(1)

    def generations(self) -> list[Generation]:
        return [slot.generation for slot in self if slot.generation]

    def row_of(self, slot: Slot) -> int:
        return next(index for index, other in enumerate(self) if other is slot)

    def _height(self, *more: int) -> int:
        return self._padded(max([1, *(index + 1 for index, slot in enumerate(self) if slot.generation), *more]))

    def _fits(self, height: int, length: int) -> bool:
        return height * length + (height - 1) * self._backend.row_overhead <= self.budget

    def admit(self, generation: Generation, *, reuse: bool) -> bool:
        """Give it a slot, if one is free and the budget would hold everyone at their longest."""
        longest = max(one.room for one in (generation, *self.generations()))
        free = [index for index, slot in enumerate(self) if not slot.generation] or [len(self)]
        free = [index for index in free if self._fits(self._height(index + 1), longest)]
        if not free or len(self.generations()) == self._max_batch:
            return False
        shared = {
            index: self[index].shared_with(generation, self.chunk) if reuse else 0
            for index in free
            if index < len(self)
        }
        index = max(shared, key=lambda index: (shared[index], -self[index].used), default=len(self))
        if index == len(self):
            self._resize(index + 1, generation)
        slot, kept = self[index], shared.get(index, 0)
        if slot.checkpoint and kept == slot.checkpoint < len(slot.tokens):
            self._backend.checkpoint(index, restore=True)
        slot.cut(kept)
        slot.reusable = self.grows and generation.request.prefix is None
        slot.generation, slot.used, generation.reused_tokens = generation, next(self._clock), kept
        if not self.grows:
            self._resize(1, generation)
        return True

    def keep_state(self, index: int, prompt: int) -> None:
        """After a chunk of a prompt that long. The next turn most likely shares all its whole chunks."""
        slot = self[index]
        if (
            slot.checkpoint is not None
            and slot.reusable
            and len(slot.tokens) == (prompt - 1) // self.chunk * self.chunk
        ):
            self._backend.checkpoint(index, restore=False)
            slot.checkpoint = len(slot.tokens)

    def make_room(self, generation: Generation, drafted: int = 0) -> None:
        if len(generation.sequence) + drafted >= self.length:
            self._resize(1, generation, drafted)

    def _resize(self, height: int, generation: Generation, drafted: int = 0) -> None:
        everyone = [generation, *self.generations()]
        height, longest = self._height(height), max(one.room for one in everyone)
        needed = max(len(generation.sequence) + drafted, *(len(one.sequence) for one in everyone)) + 1
        length = self.length
        if needed > length or not self.grows:
            length = min(max(needed * 3 // 2, _LEAST_LENGTH), longest) if self.grows else longest
        roomy = max(
            len(self), height, self._padded(min(max(1 << (height - 1).bit_length(), _SPARE_SLOTS), self._max_batch))
        )
        height, length = (roomy, length) if self._fits(roomy, length) else (height, min(length, longest))
        self[:] = [*self, *(Slot(checkpoint=None if self._backend.rewinds else 0) for _ in range(height))][:height]
        for slot in self:
            if len(slot.tokens) >= length or not self.grows:
                slot.cut(length - 1 if self.grows and self._backend.rewinds else 0)
            slot.drafted = min(slot.drafted, length)
        self.length = 0  # in case the memory is not there
        self._backend.resize(height, length, [len(slot.tokens) for slot in self])
        if self.mirror:
            self.mirror.resize(height, length, [slot.drafted for slot in self])
        self.length = length

    def gather(self, wanted: list[Slot]) -> int:
        """Bring these slots to the front. Returns the size of a batch that includes them."""
        chosen = {id(slot) for slot in wanted}
        places = [index for index, slot in enumerate(self) if id(slot) in chosen]
        size = self._padded(len(wanted))
        holes = (index for index in range(size) if index not in places)
        for place, hole in zip((index for index in places if index >= size), holes, strict=False):
            self._backend.swap((place, hole), (len(self[place].tokens), len(self[hole].tokens)))
            if self.mirror:
                self.mirror.swap((place, hole), (self[place].drafted, self[hole].drafted))
            self[place], self[hole] = self[hole], self[place]
        return size

    def forget(self) -> None:
        self.clear()
        self.length = 0
