"""Widens attention heads, for a provider whose attention is one kernel only at some sizes, or whose caches are alike.

At a head size of 64, DirectML copies the whole cache in 15 to 110 dispatches for every layer and token; from 80 to 128
it takes 3. So two key and value heads are stored side by side as one. A query is filled with zeros where the other's
keys lie, which leaves its scores as they were, and the other's values are dropped from its result. The cache keeps its
size. An odd number of heads is padded with zeros instead.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from olive_ext.formats.derive import is_recurrent, state_output
from olive_ext.graph.emit import Emitter
from olive_ext.providers.table import Provider

_MOST_PADDING = 1.25


@dataclass(frozen=True)
class HeadLayout:
    heads: int
    kv_heads: int
    head_size: int
    joined: int = 1
    padding: int = 0
    copies: int = 1

    @property
    def stored_heads(self) -> int:
        return self.kv_heads // self.joined * self.copies

    @property
    def stored_size(self) -> int:
        return self.joined * self.head_size + self.padding

    def widened_to(self, size: int) -> HeadLayout:
        count, rest = divmod(size, self.head_size)
        joins = not rest and not self.kv_heads % count
        return replace(self, joined=count) if joins else replace(self, padding=size - self.head_size)

    def suited_to(self, provider: Provider) -> HeadLayout:
        sizes, own = provider.fused_head_sizes, self.head_size
        counts = [size // own for size in sizes if not size % own and not self.kv_heads % (size // own)]
        wider = [size for size in sizes if own < size <= _MOST_PADDING * own]
        if counts:
            return replace(self, joined=counts[0])
        return replace(self, padding=wider[0] - own) if wider else self

    @property
    def _places(self) -> np.ndarray:
        """For each query head, which part of its joined head is its own."""
        return np.arange(self.heads) // (self.heads // self.kv_heads) % self.joined

    def padded(self, e: Emitter, x: ir.Value) -> ir.Value:
        if not self.padding:
            return x
        by_head = e("Reshape", x, [0, 0, -1, self.head_size])
        return e("Reshape", e("Pad", by_head, [*[0] * 7, self.padding]), [0, 0, -1])

    def stored(self, e: Emitter, x: ir.Value) -> ir.Value:
        """Keys or values."""
        if self.copies == 1:
            return self.padded(e, x)
        features = np.arange(self.kv_heads // self.joined * self.stored_size, dtype=np.int32)
        return e(
            "Gather", self.padded(e, x), features.reshape(-1, self.stored_size).repeat(self.copies, 0).ravel(), axis=2
        )

    def query(self, e: Emitter, x: ir.Value) -> ir.Value:
        if self.joined == 1:
            return self.padded(e, x)
        own = np.eye(self.joined, dtype=np.float32)[self._places, :, None]
        return e("Reshape", e("Mul", e("Reshape", x, [0, 0, self.heads, 1, self.head_size]), own), [0, 0, -1])

    def result(self, e: Emitter, x: ir.Value) -> ir.Value:
        if self.joined == 1 and not self.padding:
            return x
        starts = (np.arange(self.heads) * self.joined + self._places) * (self.head_size + self.padding)
        return e("Gather", x, np.add.outer(starts, np.arange(self.head_size)).ravel().astype(np.int32), axis=2)

    def reshape_caches(self, graph: ir.Graph) -> None:
        names = {
            name
            for value in graph.inputs
            if state_output(value.name) and not is_recurrent(value.name)
            for name in (value.name, state_output(value.name))
        }
        for value in (*graph.inputs, *graph.outputs):
            if value.name in names and value.shape is not None:
                batch, _, length, _ = value.shape
                value.shape = ir.Shape([batch, self.stored_heads, length, self.stored_size])


def made_alike(layouts: Collection[HeadLayout]) -> dict[HeadLayout, HeadLayout]:
    """Each as stored in caches of one shape, which is all that GenAI 0.13.1 can allocate."""
    size = max(layout.head_size for layout in layouts)
    wide = {layout: layout.widened_to(size) for layout in layouts}
    heads = math.lcm(*(one.stored_heads for one in wide.values()))
    return {layout: replace(one, copies=heads // one.stored_heads) for layout, one in wide.items()}
