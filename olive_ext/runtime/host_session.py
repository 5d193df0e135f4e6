"""A graph on the CPU that writes into its cache in place, with a row for each sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from olive_ext.formats.spec import GraphSpec
from olive_ext.runtime.sessions import Session, Step, Values, bind_array, zeros


class HostSession(Session):
    def __init__(self, session: Any, graph: GraphSpec) -> None:
        super().__init__(session, graph)
        self._caches = [state for state in graph.states if state.rewindable]
        self._recurrent = [state for state in graph.states if not state.rewindable]
        self._next: Values = {}
        """Where a step writes the recurrent states."""
        self._checkpoints: dict[int, Values] = {}
        self._bindings: dict[tuple[int, int], Any] = {}
        self._last: tuple[Any, int, Values] = None, 0, {}
        """The binding and the tokens of the last step, with the results that are still bound."""

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        self._bindings.clear()
        self._last = None, 0, {}
        kept = {row: count for row, count in enumerate(held) if count}
        for state in self._states:  # one at a time, so that the cache is never held twice
            buffer = zeros(state, rows, length)
            for row, count in kept.items():
                part = np.s_[row, :, :count] if state.rewindable else row
                buffer[part] = self._cache[state.input][part]
            self._cache[state.input] = buffer
        self._next = {state.input: zeros(state, rows, 0) for state in self._recurrent}
        self._checkpoints = {row: states for row, states in self._checkpoints.items() if row in kept}

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for state in self._caches:
            one, other = (self._cache[state.input][row] for row in rows)
            kept = one[:, : held[0]].copy()
            one[:, : held[1]] = other[:, : held[1]]
            other[:, : held[0]] = kept
        for state in self._recurrent:
            self._cache[state.input][list(rows)] = self._cache[state.input][list(rows[::-1])]
        moved = {new: self._checkpoints.pop(old, {}) for old, new in (rows, rows[::-1])}
        self._checkpoints |= moved

    def checkpoint(self, row: int, *, restore: bool) -> None:
        if not restore:
            self._checkpoints[row] = {state.input: self._cache[state.input][row].copy() for state in self._recurrent}
        for name, saved in self._checkpoints[row].items() if restore else ():
            self._cache[name][row] = saved

    def _binding(self, first: int, rows: int) -> Any:
        if (first, rows) not in self._bindings:
            binding = self._bindings[first, rows] = self._session.io_binding()
            for name in self._outputs:
                binding.bind_output(name)
            for state in self._caches:
                view = self._cache[state.input][first : first + rows]
                bind_array(binding.bind_input, state.input, view)
                bind_array(binding.bind_output, state.output, view)
        return self._bindings[first, rows]

    def _results(self, binding: Any, tokens: int) -> Values:
        """They last until the next step, which overwrites them if both are of one token."""
        if tokens == 1 and self._last[:2] == (binding, tokens):
            self._session.run_with_iobinding(binding)
            return self._last[2]
        earlier, self._last = self._last[0], (None, 0, {})
        for name in self._outputs:  # which frees the result, and lets the next one have another shape
            (earlier or binding).bind_output(name)
        self._session.run_with_iobinding(binding)
        found = binding.get_outputs_as_ortvaluevector()
        self._last = binding, tokens, {name: found[index].numpy() for index, name in enumerate(self._outputs)}
        return self._last[2]

    def run(self, step: Step, values: Mapping[str, np.ndarray]) -> Values:
        binding, feed = self._binding(step.first, step.rows), self._typed(values)
        rows = slice(step.first, step.first + step.rows)
        for name, value in feed.items():
            bind_array(binding.bind_input, name, value)
        for state in self._recurrent:
            self._cache[state.input][rows][list(step.fresh)] = 0
            bind_array(binding.bind_input, state.input, self._cache[state.input][rows])
            bind_array(binding.bind_output, state.output, self._next[state.input][rows])
        starts = [self._cache[state.input][step.first + row, :, 0] for row in step.holding for state in self._caches]
        saved = [start.copy() for start in starts]
        results = self._results(binding, step.tokens)
        for start, content in zip(starts, saved, strict=True):
            start[...] = content
        for name, new in self._next.items():
            if len(new) == step.rows and not step.idle:
                self._cache[name], self._next[name] = new, self._cache[name]
                continue
            for row in (step.first + row for row in range(step.rows) if row not in step.idle):
                self._cache[name][row] = new[row]
        return results
