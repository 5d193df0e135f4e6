"""One graph in ONNX Runtime, with the cache of its layers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.common.process import quietly
from olive_ext.formats.spec import WITHOUT_ARENA, GraphSpec, StateSpec
from olive_ext.hardware.devices import CannotStart, Device
from olive_ext.providers.table import CPU, CUDA, DIRECTML

Values = dict[str, np.ndarray]


@contextmanager
def _plain_attention(wanted: bool) -> Iterator[None]:
    """The CPU's flash attention takes sequences of different lengths in turn, which makes a full batch slower."""
    name = "ORT_GQA_DISABLE_FLASH_ATTENTION"  # read when a session is made
    ours = wanted and name not in os.environ
    os.environ.update({name: "1"} if ours else {})
    try:
        yield
    finally:
        if ours:
            del os.environ[name]


def open_session(graph: Path, device: Device, threads: int, *, alone: bool, batches: bool) -> Any:
    runtime, provider = import_onnxruntime(), device.provider
    assert runtime is not None
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_mem_pattern = False  # no two steps have the same shapes, and each pattern would be kept for good
    if not alone:  # its idle threads would spin on the cores that the next stage needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    settings: dict[str, Any] = {"device_id": device.index} if provider.is_gpu else {}
    for entry in WITHOUT_ARENA.items() if provider is DIRECTML else ():
        options.add_session_config_entry(*entry)
    try:
        if provider is CUDA:
            settings["arena_extend_strategy"] = "kSameAsRequested"
            with quietly():
                runtime.preload_dlls()
        with _plain_attention(batches and provider is CPU):
            session = runtime.InferenceSession(str(graph), options, [(provider.name, settings)], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise CannotStart(f"ONNX Runtime cannot load {graph} on {device}: {error}") from None
    if session.get_providers()[0] != provider.name:
        raise CannotStart(f"{device} did not start, and ONNX Runtime fell back to the CPU. Run `olive-ext doctor`.")
    session.disable_fallback()
    return session


def _zeros(state: StateSpec, batch: int, length: int) -> np.ndarray:
    free = {"batch": batch, "length": length}
    return np.zeros([size if isinstance(size, int) else free[size] for size in state.shape], state.dtype)


class Session:
    """A graph whose cache grows by each step's tokens. It holds one sequence."""

    def __init__(self, session: Any, graph: GraphSpec) -> None:
        self._session, self._states = session, graph.states
        self._inputs = {tensor.name: np.dtype(tensor.dtype) for tensor in graph.inputs}
        self._outputs = [tensor.name for tensor in graph.outputs]
        self._cache: dict[str, Any] = {}

    def _typed(self, values: Mapping[str, np.ndarray]) -> Values:
        return {name: np.ascontiguousarray(values[name], dtype) for name, dtype in self._inputs.items()}

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        self._cache = {}

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        raise AssertionError("there is one row")

    def run(self, first: int, values: Mapping[str, np.ndarray], shape: tuple[int, ...], *, continues: bool) -> Values:
        """`shape` is that of the step's tokens."""
        cache = self._cache if continues else {state.input: _zeros(state, 1, 0) for state in self._states}
        wanted = [*self._outputs, *(state.output for state in self._states)]
        results = self._session.run(wanted, self._typed(values) | cache)
        self._cache = dict(zip(cache, results[len(self._outputs) :], strict=True))
        return dict(zip(self._outputs, results, strict=False))


class BufferSession(Session):
    """A graph that writes into its cache in place. The cache stays on the device, with a row for each sequence."""

    def __init__(self, session: Any, graph: GraphSpec, device: Device) -> None:
        super().__init__(session, graph)
        self._place = device.provider.kind, device.index
        self._bindings: dict[tuple[int, int], Any] = {}
        self._last: tuple[Any, tuple[int, ...], Values] = None, (), {}
        """The binding and the shape of the last step, with the results that are still bound."""

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        runtime = import_onnxruntime()
        assert runtime is not None
        self._bindings.clear()
        self._last = None, (), {}
        for state in self._states:  # one at a time, so that the cache is never held twice
            buffer = _zeros(state, rows, length)
            old = self._cache[state.input].numpy() if any(held) else buffer
            for row, count in enumerate(held):
                if count:
                    buffer[row, :, :count] = old[row, :, :count]
            self._cache[state.input] = runtime.OrtValue.ortvalue_from_numpy(buffer, *self._place)

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for value in self._cache.values():
            one, other = (value.numpy()[row] for row in rows)
            kept = one[:, : held[0]].copy()
            one[:, : held[1]] = other[:, : held[1]]
            other[:, : held[0]] = kept

    def _binding(self, first: int, rows: int) -> Any:
        if (first, rows) not in self._bindings:
            binding = self._bindings[first, rows] = self._session.io_binding()
            for name in self._outputs:
                binding.bind_output(name)
            for state in self._states:
                value = self._cache[state.input]
                dtype, shape = np.dtype(state.dtype), [rows, *value.shape()[1:]]
                start = value.data_ptr() + first * int(np.prod(shape[1:])) * dtype.itemsize
                binding.bind_input(state.input, *self._place, dtype.type, shape, start)
                binding.bind_output(state.output, *self._place, dtype.type, shape, start)
        return self._bindings[first, rows]

    def run(self, first: int, values: Mapping[str, np.ndarray], shape: tuple[int, ...], *, continues: bool) -> Values:
        """The results last until the next step, which overwrites them if it has the same shape."""
        binding, feed = self._binding(first, shape[0]), self._typed(values)
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        if self._last[:2] == (binding, shape):
            self._session.run_with_iobinding(binding)
            return self._last[2]
        earlier, self._last = self._last[0], (None, (), {})
        for name in self._outputs:  # which frees the result, and lets the next one have another shape
            (earlier or binding).bind_output(name)
        self._session.run_with_iobinding(binding)
        found = binding.get_outputs_as_ortvaluevector()
        self._last = binding, shape, {name: found[index].numpy() for index, name in enumerate(self._outputs)}
        return self._last[2]
