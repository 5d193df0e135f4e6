"""The WebGPU plug-in, which ONNX Runtime and GenAI each take once, and which uses one adapter in a process."""

import os
from importlib.util import find_spec
from types import ModuleType

from olive_ext.hardware.gpus import Gpu
from olive_ext.providers.table import WEBGPU
from olive_ext.providers.webgpu import ALLOW_SOFTWARE, settings

_registered: set[ModuleType] = set()
_used: set[int] = set()


def has_plugin() -> bool:
    return find_spec("onnxruntime_ep_webgpu") is not None


def allows_software() -> bool:
    return os.environ.get(ALLOW_SOFTWARE) == "1"


def register_plugin(library: ModuleType, gpu: Gpu, *, capture: bool) -> dict[str, str]:
    """Returns the provider's options for that adapter."""
    import onnxruntime_ep_webgpu

    if gpu.is_software:  # which was asked for, or it would not have been chosen
        os.environ[ALLOW_SOFTWARE] = "1"
    if library not in _registered:
        try:
            library.register_execution_provider_library(WEBGPU.kind, onnxruntime_ep_webgpu.get_library_path())
        except Exception as error:  # ONNX Runtime's errors have no common base
            if "already registered" not in str(error):  # by the program that calls us
                raise
        _registered.add(library)
    # The plug-in refuses a number once it has started without one, and the first adapter is its own choice too.
    _used.add(gpu.index)
    return settings(capture=capture) | ({"adapterIndex": str(gpu.index)} if any(_used) else {})
