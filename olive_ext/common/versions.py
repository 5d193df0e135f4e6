"""The versions of this package and of the libraries that shape its output."""

import functools
from contextlib import suppress
from importlib import metadata

from olive_ext import __version__

_LIBRARIES = (
    *("olive-ai", "numpy", "numba", "onnx", "onnx-ir", "onnxscript", "torch", "transformers", "optimum"),
    *("onnxruntime", "onnxruntime-gpu", "onnxruntime-windowsml", "onnxruntime-directml"),
)


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"olive-ext": __version__}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
