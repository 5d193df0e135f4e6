"""One graph in ONNX Runtime, with the cache of its layers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from olive_ext.common.console import quietly
from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError
from olive_ext.runtime.devices import CannotStart, Device
from olive_ext.runtime.folder import PROVIDER_NAMES

_PAST, _PRESENT = "past_key_values", "present"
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
    runtime, name = import_onnxruntime(), PROVIDER_NAMES[device.kind]
    assert runtime is not None
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_mem_pattern = False  # no two steps have the same shapes, and each pattern would be kept for good
    if not alone:  # its idle threads would spin on the cores that the next stage needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    provider: Any = name
    if device.kind == "cuda":
        provider = name, {"device_id": device.index, "arena_extend_strategy": "kSameAsRequested"}
    try:
        with quietly(), _plain_attention(batches and device.kind == "cpu"):
            if device.kind == "cuda":
                runtime.preload_dlls()
            session = runtime.InferenceSession(str(graph), options, providers=[provider], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise CannotStart(f"ONNX Runtime cannot load {graph} on {device}: {error}") from None
    if session.get_providers()[0] != name:
        raise CannotStart(f"{device} did not start, and ONNX Runtime fell back to the CPU. Run `olive-ext doctor`.")
    session.disable_fallback()
    return session


def _dtype(value: Any) -> np.dtype:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


class Session:
    """A graph whose cache grows by each step's tokens. It holds one sequence."""

    def __init__(self, session: Any, head_size: int) -> None:
        self._session = session
        pasts = [value for value in session.get_inputs() if value.name.startswith(_PAST)]
        if not pasts or any(len(value.shape) != 4 or not isinstance(value.shape[1], int) for value in pasts):
            raise OliveExtError(
                f"The model is no decoder with a cache: it needs inputs named {_PAST}.N.key and .value."
            )
        self.inputs = {value.name: _dtype(value) for value in session.get_inputs() if not value.name.startswith(_PAST)}
        self.outputs = [value.name for value in session.get_outputs() if not value.name.startswith(_PRESENT)]
        self._empty = {
            v.name: np.zeros((1, v.shape[1], 0, v.shape[3] if isinstance(v.shape[3], int) else head_size), _dtype(v))
            for v in pasts
        }
        self._cache: dict[str, Any] = {}

    def _typed(self, values: Mapping[str, np.ndarray]) -> Values:
        return {name: np.ascontiguousarray(values[name], dtype) for name, dtype in self.inputs.items()}

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        self._cache = {}

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        raise AssertionError("there is one row")

    def run(self, first: int, values: Mapping[str, np.ndarray]) -> Values:
        cache = self._cache if values["attention_mask"].size > values["input_ids"].size else self._empty
        presents = [name.replace(_PAST, _PRESENT) for name in cache]
        results = self._session.run([*self.outputs, *presents], self._typed(values) | cache)
        self._cache = dict(zip(cache, results[len(self.outputs) :], strict=True))
        return dict(zip(self.outputs, results, strict=False))


class BufferSession(Session):
    """A graph that writes into its cache in place. The cache stays on the device, with a row for each sequence."""

    def __init__(self, session: Any, head_size: int, device: Device) -> None:
        super().__init__(session, head_size)
        self._place = device.kind, device.index
        self._bindings: dict[tuple[int, int], Any] = {}
        self._last: tuple[Any, tuple[int, ...], Values] = None, (), {}
        """The binding and the shape of the last step, with the results that are still bound."""

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        runtime = import_onnxruntime()
        assert runtime is not None
        self._bindings.clear()
        self._last = None, (), {}
        for name, empty in self._empty.items():  # one at a time, so that the cache is never held twice
            buffer = np.zeros((rows, empty.shape[1], length, empty.shape[3]), empty.dtype)
            old = self._cache[name].numpy() if any(held) else buffer
            for row, count in enumerate(held):
                if count:
                    buffer[row, :, :count] = old[row, :, :count]
            self._cache[name] = runtime.OrtValue.ortvalue_from_numpy(buffer, *self._place)

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for value in self._cache.values():
            one, other = (value.numpy()[row] for row in rows)
            kept = one[:, : held[0]].copy()
            one[:, : held[1]] = other[:, : held[1]]
            other[:, : held[0]] = kept

    def _binding(self, first: int, rows: int) -> Any:
        if (first, rows) not in self._bindings:
            binding = self._bindings[first, rows] = self._session.io_binding()
            for name in self.outputs:
                binding.bind_output(name)
            for name, value in self._cache.items():
                dtype, shape = self._empty[name].dtype, [rows, *value.shape()[1:]]
                start = value.data_ptr() + first * int(np.prod(shape[1:])) * dtype.itemsize
                binding.bind_input(name, *self._place, dtype.type, shape, start)
                binding.bind_output(name.replace(_PAST, _PRESENT), *self._place, dtype.type, shape, start)
        return self._bindings[first, rows]

    def run(self, first: int, values: Mapping[str, np.ndarray]) -> Values:
        """The results last until the next step, which overwrites them if it has the same shape."""
        shape, feed = values["input_ids"].shape, self._typed(values)
        binding = self._binding(first, shape[0])
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        if self._last[:2] == (binding, shape):
            self._session.run_with_iobinding(binding)
            return self._last[2]
        earlier, self._last = self._last[0], (None, (), {})
        for name in self.outputs:  # which frees the result, and lets the next one have another shape
            (earlier or binding).bind_output(name)
        self._session.run_with_iobinding(binding)
        found = binding.get_outputs_as_ortvaluevector()
        self._last = binding, shape, {name: found[index].numpy() for index, name in enumerate(self.outputs)}
        return self._last[2]
