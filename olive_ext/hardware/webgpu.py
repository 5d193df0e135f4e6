"""Registers the WebGPU plug-in with ONNX Runtime or with GenAI, each of which takes it once."""

import os
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from olive_ext.common.process import quietly
from olive_ext.providers.table import WEBGPU
from olive_ext.providers.webgpu import ALLOW_SOFTWARE


def has_plugin() -> bool:
    return find_spec("onnxruntime_ep_webgpu") is not None


def allows_software() -> bool:
    return os.environ.get(ALLOW_SOFTWARE) == "1"


@cache
def register_plugin(library: ModuleType) -> None:
    """Which adapter may be used is decided before this, so the plug-in is told to offer itself for any."""
    import onnxruntime_ep_webgpu

    allowed = os.environ.get(ALLOW_SOFTWARE)
    os.environ[ALLOW_SOFTWARE] = "1"
    try:
        with quietly():
            library.register_execution_provider_library(WEBGPU.kind, onnxruntime_ep_webgpu.get_library_path())
    except Exception as error:  # ONNX Runtime's errors have no common base
        if "already registered" not in str(error):  # by the program that calls us
            raise
    finally:
        del os.environ[ALLOW_SOFTWARE]
        os.environ.update({} if allowed is None else {ALLOW_SOFTWARE: allowed})
