"""Which blocks of remote files a build reads, and in what order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, takewhile
from typing import NamedTuple

from olive_ext.checkpoints.remote import RemoteFile
from olive_ext.common.units import KIB, MIB
from olive_ext.weights.recipe import Recipe, Stored

_BLOCKS_AHEAD = 12


class Block(NamedTuple):
    """What one request fetches: a fixed share of a file, or a vector."""

    file: RemoteFile
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Step = list[Block]


def block_size(file: RemoteFile) -> int:
    """The Hub limits the number of requests, so a block is as large as still keeps every connection busy."""
    return min(max(file.size // 128, 64 * KIB), 32 * MIB)


def blocks_over(file: RemoteFile, start: int, stop: int) -> list[Block]:
    size = block_size(file)
    return [Block(file, at, min(at + size, file.size)) for at in range(start // size * size, stop, size)]


def size_of(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def _stored_in(recipe: Recipe) -> Iterator[Stored]:
    if isinstance(recipe, Stored):
        yield recipe
    for source in recipe.inputs:
        yield from _stored_in(source)


def step_for(recipes: Iterable[Recipe]) -> Step:
    """A vector is fetched by itself, since it is often read long after its neighbours, and only samples a matrix."""
    blocks: list[Block] = []
    for recipe in recipes:
        for stored in _stored_in(recipe):
            file, start, stop = stored.blob, stored.offset, stored.offset + stored.nbytes
            if not isinstance(file, RemoteFile) or file.path or not stored.size:
                continue
            if stored.height == 1 and stored.nbytes < block_size(file):
                blocks.append(Block(file, start, stop))
            elif recipe.height > 1 or stored.height == 1:
                blocks += blocks_over(file, start, stop)
    return list(dict.fromkeys(blocks))


@dataclass(frozen=True)
class Sweep:
    """One pass over weights."""

    steps: list[Step]

    @cached_property
    def last_use(self) -> dict[Block, int]:
        """In the order of first use."""
        return {block: index for index, step in enumerate(self.steps) for block in step}

    @cached_property
    def blocks(self) -> list[Block]:
        return list(self.last_use)

    @cached_property
    def _places(self) -> dict[Block, int]:
        return {block: place for place, block in enumerate(self.blocks)}

    @cached_property
    def read_ahead(self) -> int:
        return _BLOCKS_AHEAD * max((block.size for block in self.blocks), default=0)

    def ahead_of(self, block: Block) -> list[Block]:
        return leading(self.blocks[self._places.get(block, len(self.blocks)) :], self.read_ahead)

    @cached_property
    def window(self) -> int:
        """The most bytes that lie on the disk at once, if each block stays from its read-ahead to its last use."""
        changes, first = [0] * (len(self.steps) + 1), dict[Block, int]()
        for index, step in enumerate(self.steps):
            first |= {block: index for block in step if block not in first}
        for block, index in first.items():
            changes[max(index - 1, 0)] += block.size  # one thread starts on a step while another ends the last
            changes[self.last_use[block] + 1] -= block.size
        return max(accumulate(changes)) + 3 * self.read_ahead


def leading(blocks: list[Block], limit: int) -> list[Block]:
    """As many as fit in `limit` bytes."""
    totals = takewhile(lambda total: total <= limit, accumulate(block.size for block in blocks))
    return [block for block, _ in zip(blocks, totals, strict=False)]


@dataclass(frozen=True)
class Schedule:
    early: Sweep
    """What is compared or probed before anything is written."""
    writing: Sweep

    @cached_property
    def twice(self) -> list[Block]:
        """Vectors first, then as the writer needs them: it frees those faster than it fills the disk."""
        both = [block for block in self.writing.blocks if block in self.early.last_use]
        return sorted(both, key=lambda block: block.size >= block_size(block.file))

    @property
    def once(self) -> int:
        """The bytes, without those that are read again."""
        return size_of({*chain(self.early.blocks, self.writing.blocks)})
