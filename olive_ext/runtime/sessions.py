"""One graph in ONNX Runtime, on one device."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.common.process import quietly
from olive_ext.formats.spec import LOGIT_OFFSETS, WITHOUT_ARENA, GraphSpec, StateSpec
from olive_ext.formats.wire import message
from olive_ext.hardware.devices import CannotStart, Device
from olive_ext.hardware.webgpu import register_plugin
from olive_ext.providers.table import CPU, CUDA, CUDA_SETTINGS, DIRECTML, WEBGPU

Values = dict[str, np.ndarray]
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_ONE_ROW_MLP = "MatMulNBitsMlpFusion"
"""Its kernel takes one row only, so a request would get other bits alone than in a batch."""


class Tuning(NamedTuple):
    """What a model's sessions are opened for."""

    alone: bool
    """Otherwise another session takes turns with it."""
    batches: bool = False
    quick_start: bool = False
    """Whether weights are packed on all cores, during which their whole file is mapped into memory."""


class Step(NamedTuple):
    """Which rows of the cache a run works on."""

    first: int
    rows: int
    tokens: int
    fresh: Sequence[int]
    """Those that start a sequence, counted from `first`."""
    idle: Sequence[int]
    """Those that only fill the batch, and whose states must stay as they are. Each is given one token, at its start."""
    holding: Sequence[int]
    """The idle ones that have tokens of their own."""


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


def runtime_version() -> str:
    runtime = import_onnxruntime()
    assert runtime is not None
    return str(runtime.__version__)


def _offsets_input() -> bytes:
    """A ModelProto whose graph has just that input. Protobuf merges messages that follow each other."""
    one, free, int32 = message((1, 1)), message((2, "logit_count")), 6
    tensor = message((1, int32), (2, message((1, one), (1, free), (1, one))))
    return message((7, message((11, message((1, LOGIT_OFFSETS), (2, message((1, tensor))))))))


def open_session(
    graph: Path | bytes,
    device: Device,
    threads: int,
    *,
    alone: bool,
    batches: bool,
    quick_start: bool = False,
    capture: bool = False,
    offsets: bool = False,
) -> Any:
    """With `offsets`, the graph's `LOGIT_OFFSETS` becomes an input."""
    runtime, provider = import_onnxruntime(), device.provider
    assert runtime is not None
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_mem_pattern = False  # no two steps have the same shapes, and each pattern would be kept for good
    if not alone:  # its idle threads would spin on the cores that the next stage needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if quick_start and provider is CPU:
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
    settings: dict[str, Any] = {"device_id": device.index} if provider.is_gpu else {}
    providers: list[Any] | None = [(provider.name, settings)]
    for entry in WITHOUT_ARENA.items() if provider is DIRECTML else ():
        options.add_session_config_entry(*entry)
    try:
        if provider is CUDA:
            settings |= CUDA_SETTINGS | {"arena_extend_strategy": "kSameAsRequested"}
            with quietly():
                runtime.preload_dlls()
        if provider is WEBGPU and device.gpu:
            providers, settings = None, register_plugin(runtime, device.gpu, capture=capture)
            offered = [one for one in runtime.get_ep_devices() if one.ep_name == provider.name]
            options.add_provider_for_devices(offered[:1], settings)
        source = graph if isinstance(graph, bytes) else str(graph)
        if offsets and isinstance(graph, Path):
            source = graph.read_bytes() + _offsets_input()
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(graph.parent.absolute()))
        with _plain_attention(batches and provider is CPU):
            unfused = [_ONE_ROW_MLP] if batches and provider.fused_mlp else []
            session = runtime.InferenceSession(
                source, options, providers, enable_fallback=0, disabled_optimizers=unfused
            )
    except Exception as error:  # ONNX Runtime's errors have no common base
        name = "a graph" if isinstance(graph, bytes) else graph
        raise CannotStart(f"ONNX Runtime cannot load {name} on {device}: {error}") from None
    if session.get_providers()[0] != provider.name:
        raise CannotStart(f"{device} did not start, and ONNX Runtime fell back to the CPU. Run `olive-ext doctor`.")
    session.disable_fallback()
    return session


def bind_array(bind: Any, name: str, array: np.ndarray) -> None:
    """By its address, so it must outlive the run."""
    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


def state_shape(state: StateSpec, batch: int, length: int) -> list[int]:
    free = {"batch": batch, "length": length}
    return [size if isinstance(size, int) else free[size] for size in state.shape]


def zeros(state: StateSpec, batch: int, length: int) -> np.ndarray:
    return np.zeros(state_shape(state, batch, length), state.dtype)


class Session:
    """A graph whose cache grows by each step's tokens. It holds one sequence."""

    def __init__(self, session: Any, graph: GraphSpec) -> None:
        self._session, self._states = session, graph.states
        self._inputs = {tensor.name: np.dtype(tensor.dtype) for tensor in graph.inputs}
        if graph.has_offsets:
            self._inputs[LOGIT_OFFSETS] = np.dtype(np.int32)
        self._outputs = [tensor.name for tensor in graph.outputs]
        self._cache: dict[str, Any] = {}

    def _typed(self, values: Mapping[str, np.ndarray]) -> Values:
        return {name: np.ascontiguousarray(values[name], dtype) for name, dtype in self._inputs.items()}

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        self._cache = {}

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        raise AssertionError("there is one row")

    def checkpoint(self, row: int, *, restore: bool) -> None:
        raise AssertionError("it does not resume")

    def run(self, step: Step, values: Mapping[str, np.ndarray]) -> Values:
        cache = {state.input: zeros(state, 1, 0) for state in self._states} if step.fresh else self._cache
        wanted = [*self._outputs, *(state.output for state in self._states)]
        results = self._session.run(wanted, self._typed(values) | cache)
        self._cache = dict(zip(cache, results[len(self._outputs) :], strict=True))
        return dict(zip(self._outputs, results, strict=False))
