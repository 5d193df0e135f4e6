"""Makes, cuts and joins tensors on a GPU, each by a graph of one node. Python has no other way to reach its memory."""

import atexit
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.formats.wire import message
from olive_ext.hardware.devices import Device
from olive_ext.providers.table import CUDA
from olive_ext.runtime.sessions import open_session

_TYPES = {"float32": 1, "int32": 6, "int64": 7, "float16": 10}
_IR_VERSION, _OPSET, _INTEGER = 8, 17, 2
_SESSIONS: dict[tuple[str, int | None], dict[bytes, Any]] = {}
"""By device. They are kept for good, since a tensor must not outlive the session that made it."""
atexit.register(_SESSIONS.clear)  # before GenAI, if it is loaded, takes WebGPU's device away


@cache
def one_node(operator: str, dtypes: tuple[str, ...], domain: str = "", **attributes: int) -> bytes:
    """A model whose inputs are named by their numbers. It is written by hand, since running does without onnx."""

    def declared(name: str, dtype: str) -> bytes:
        return message((1, name), (2, message((1, message((1, _TYPES[dtype]))))))

    names = [str(index) for index in range(len(dtypes))]
    settings = ((5, message((1, name), (3, value), (20, _INTEGER))) for name, value in attributes.items())
    node = message(*((1, name) for name in names), (2, "result"), (4, operator), *settings, (7, domain))
    inputs = ((11, declared(*pair)) for pair in zip(names, dtypes, strict=True))
    graph = message((1, node), (2, operator), *inputs, (12, declared("result", dtypes[0])))
    return message((1, _IR_VERSION), (7, graph), (8, message((1, domain), (2, 1 if domain else _OPSET))))


class DeviceOps:
    def __init__(self, device: Device) -> None:
        runtime = import_onnxruntime()
        assert runtime is not None
        self._runtime, self._device, self._options = runtime, device, runtime.RunOptions()
        self.place = device.provider.kind, device.index if device.provider is CUDA else 0
        self._sessions = _SESSIONS.setdefault((device.provider.kind, device.index), {})
        if device.provider is CUDA:  # or each session's arena would keep all that it ever held
            self._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{device.index}")

    def _compute(
        self, operator: str, dtype: str, tensors: Sequence[Any], *numbers: Sequence[int], **attributes: Any
    ) -> Any:
        graph = one_node(operator, (*[dtype] * len(tensors), *["int64"] * len(numbers)), **attributes)
        if graph not in self._sessions:
            self._sessions[graph] = open_session(graph, self._device, 1, alone=False, batches=False)
        binding = self._sessions[graph].io_binding()
        for index, value in enumerate([*tensors, *(np.array(one, np.int64) for one in numbers)]):
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(
                str(index), value
            )
        binding.bind_output("result", *self.place)
        self._sessions[graph].run_with_iobinding(binding, self._options)
        return binding.get_outputs()[0]

    def zeros(self, dtype: str, shape: Sequence[int]) -> Any:
        return self._compute("Expand", dtype, [np.zeros(1, dtype)], shape)

    def rows(self, dtype: str, tensor: Any, rows: Sequence[int]) -> Any:
        whole = list(rows) == list(range(tensor.shape()[0]))
        return tensor if whole else self._compute("Gather", dtype, [tensor], rows)

    def joined(self, dtype: str, tensors: Sequence[Any]) -> Any:
        return self._compute("Concat", dtype, tensors, axis=0) if len(tensors) > 1 else tensors[0]

    def resized(self, dtype: str, cache: Any, length: int) -> Any:
        """Along the third of four axes."""
        if (more := length - cache.shape()[2]) > 0:
            return self._compute("Pad", dtype, [cache], [*[0] * 6, more, 0])
        return self._compute("Slice", dtype, [cache], [0], [length], [2]) if more else cache

    def fetched(self, tensor: Any) -> np.ndarray:
        array = np.empty(tensor.shape(), {number: name for name, number in _TYPES.items()}[tensor.element_type()])
        self._runtime.copy_tensors([tensor], [self._runtime.OrtValue.ortvalue_from_numpy(array)])
        return array
