"""A graph on a GPU, whose cache never leaves it.

A GPU's buffer may have no address, so no step can be given a part of one. Instead the sequences that run together have
their states in one group of tensors, and groups are cut and joined on the device when their members change. A row takes
memory only while it holds something.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import numpy as np

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.formats.spec import GraphSpec
from olive_ext.hardware.devices import Device
from olive_ext.runtime.device_ops import DeviceOps
from olive_ext.runtime.sessions import Session, Step, Values, bind_array, state_shape

_UNCAPTURED = -1


@dataclass
class _Replay:
    """A captured decoding step, with the buffers that it reads and writes."""

    number: int
    binding: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]


@dataclass(eq=False)
class _Group:
    rows: list[int]
    """The negative ones only fill batches."""
    tensors: dict[str, Any] = field(default_factory=dict)
    replay: _Replay | None = None


class DeviceSession(Session):
    def __init__(self, session: Any, graph: GraphSpec, device: Device, *, capture: bool) -> None:
        super().__init__(session, graph)
        self._ops, self._capture, self._numbers = DeviceOps(device), capture, count(1)
        self._mask, self._length = graph.named("mask"), 0
        self._recurrent = [state for state in graph.states if not state.rewindable]
        self._groups: list[_Group] = []
        self._checkpoints: dict[int, dict[str, Any]] = {}

    def __del__(self) -> None:
        """ONNX Runtime crashes if a session goes before its bindings and its captured steps."""
        self._drop_replays(self._groups)
        self._groups, self._checkpoints = [], {}

    def _drop_replays(self, groups: Sequence[_Group]) -> None:
        for group in groups:
            if group.replay:
                self._session.release_captured_graph(group.replay.number)
                group.replay = None

    def _regroup(self, wanted: Iterable[list[int]], sources: Sequence[_Group]) -> list[_Group]:
        """Makes these groups out of `sources`, which go. A row that is in none of them starts as zeros."""
        ops, made = self._ops, [_Group(rows) for rows in wanted if rows]
        homes = {row: group for group in sources for row in group.rows}
        self._groups = [group for group in self._groups if group not in sources]
        self._drop_replays(sources)
        for state in self._states:  # one at a time, so that the cache is never held twice
            old = {group: group.tensors.pop(state.input) for group in sources}
            for group in made:
                parts = []
                for home, rows in groupby(group.rows, homes.get):
                    if home is None:
                        parts.append(ops.zeros(state.dtype, state_shape(state, len(list(rows)), self._length)))
                        continue
                    part = ops.rows(state.dtype, old[home], [home.rows.index(row) for row in rows])
                    parts.append(ops.resized(state.dtype, part, self._length) if state.rewindable else part)
                group.tensors[state.input] = ops.joined(state.dtype, parts)
        self._groups += made
        return made

    def _group_of(self, rows: list[int]) -> _Group:
        sources = [group for group in self._groups if not set(rows).isdisjoint(group.rows)]
        if len(sources) == 1 and sources[0].rows == rows:
            return sources[0]
        others = ([row for row in group.rows if row >= 0 and row not in rows] for group in sources)
        return self._regroup([rows, *others], sources)[0]

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        kept, same = {row for row, tokens in enumerate(held) if tokens}, length == self._length
        self._length = length
        self._checkpoints = {row: states for row, states in self._checkpoints.items() if row in kept}
        for group in [group for group in self._groups if not (same and kept.issuperset(group.rows))]:
            self._regroup([[row for row in group.rows if row in kept]], [group])

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        names = dict((rows, rows[::-1]))
        for group in self._groups:
            group.rows = [names.get(row, row) for row in group.rows]
        self._checkpoints = {names.get(row, row): states for row, states in self._checkpoints.items()}

    def checkpoint(self, row: int, *, restore: bool) -> None:
        """A step never writes over a recurrent state, so nothing is copied."""
        tensors = self._group_of([row]).tensors
        if restore:
            tensors |= self._checkpoints[row]
        else:
            self._checkpoints[row] = {state.input: tensors[state.input] for state in self._recurrent}

    def _bound(self, group: _Group, outputs: Mapping[str, Any]) -> Any:
        """Of the outputs that are not states, those that are not given go to the host."""
        binding = self._session.io_binding()
        for name in self._outputs:
            binding.bind_ortvalue_output(name, outputs[name]) if name in outputs else binding.bind_output(name)
        for state in self._recurrent:
            binding.bind_output(state.output, *self._ops.place)
        for state in self._states:
            binding.bind_ortvalue_input(state.input, group.tensors[state.input])
            if state.rewindable:
                binding.bind_ortvalue_output(state.output, group.tensors[state.input])
        return binding

    def _launch(self, binding: Any, number: int) -> None:
        runtime = import_onnxruntime()
        assert runtime is not None
        options = runtime.RunOptions()
        if self._capture:
            options.add_run_config_entry("gpu_graph_id", str(number))
        self._session.run_with_iobinding(binding, options)

    def _plain(self, group: _Group, feed: Values) -> Values:
        binding = self._bound(group, {})
        for name, value in feed.items():
            bind_array(binding.bind_input, name, value)
        self._launch(binding, _UNCAPTURED)
        found = binding.get_outputs()
        group.tensors |= zip((state.input for state in self._recurrent), found[len(self._outputs) :], strict=False)
        return {name: value.numpy() for name, value in zip(self._outputs, found, strict=False)}

    def _on_device(self, arrays: Values) -> dict[str, Any]:
        make = self._session.create_ortvalue_from_shape_and_type
        return {name: make(list(array.shape), array.dtype.type, *self._ops.place) for name, array in arrays.items()}

    def _replayed(self, group: _Group, feed: Values) -> Values:
        """A group's first step is run plainly, and shows the shapes. Its second is captured."""
        if self._mask:
            feed[self._mask] = np.pad(feed[self._mask], ((0, 0), (0, self._length - feed[self._mask].shape[1])))
        if group.replay is None:
            results = self._plain(group, feed)
            outputs, inputs = self._on_device(results), self._on_device(feed)
            group.replay = _Replay(next(self._numbers), self._bound(group, outputs), inputs, outputs)
            for name, value in inputs.items():
                group.replay.binding.bind_ortvalue_input(name, value)
            return results
        for name, value in feed.items():
            group.replay.inputs[name].update_inplace(value)
        self._launch(group.replay.binding, group.replay.number)
        return {name: self._ops.fetched(value) for name, value in group.replay.outputs.items()}

    def run(self, step: Step, values: Mapping[str, np.ndarray]) -> Values:
        fillers = count(-1, -1)
        rows = [next(fillers) if row in step.idle else step.first + row for row in range(step.rows)]
        for row in step.fresh if self._recurrent else ():
            stale = [group for group in self._groups if rows[row] in group.rows]
            self._regroup([[other for other in group.rows if other != rows[row]] for group in stale], stale)
        group, feed = self._group_of(rows), self._typed(values)
        replays = self._capture and step.tokens == 1 and all(value.size for value in feed.values())
        return self._replayed(group, feed) if replays else self._plain(group, feed)
