"""What is installed, what is wrong with it, and the command that mends it."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.hardware.gpus import Gpu, find_gpus, webgpu_adapters
from olive_ext.hardware.machine import memory_supplies
from olive_ext.hardware.webgpu import has_plugin
from olive_ext.preflight.stock_faults import why_it_cannot_run
from olive_ext.providers.table import PROVIDERS, WEBGPU, parse_provider

# For each extra, its ONNX Runtime and its GenAI. The builds of either share one folder, and overwrite each other.
_BUILDS = {
    one.extra: tuple(Requirement(name).name for name in one.packages[:2])
    for one in reversed(PROVIDERS.values())
    if one is not WEBGPU
}
_OTHER_RUNTIMES = tuple(
    f"onnxruntime-{name}" for name in ("directml", "openvino", "rocm", "migraphx", "training", "webgpu")
)
_RUNTIMES = (*(runtime for runtime, _ in _BUILDS.values()), *_OTHER_RUNTIMES)
_GENAIS = (*(genai for _, genai in _BUILDS.values()), "onnxruntime-genai-directml")


@dataclass(frozen=True)
class Installation:
    versions: dict[str, str]
    providers: list[str]
    gpus: list[Gpu]
    webgpu_adapters: list[Gpu]
    memory: dict[str, int]
    problems: list[str]
    notes: list[str]
    """What does not work, though the installation is sound."""


def _mend(versions: Mapping[str, str], gpus: list[Gpu]) -> str:
    fitting = "directml" if sys.platform == "win32" else "cuda" if any(g.vendor == "NVIDIA" for g in gpus) else "cpu"
    extra = next((extra for extra, (runtime, _) in _BUILDS.items() if runtime in versions), fitting)
    present = [name for name in (*_RUNTIMES, *_GENAIS) if name in versions]
    install = f"python -m pip install {' '.join(parse_provider(extra).packages)}"
    return f"python -m pip uninstall -y {' '.join(present)}; {install}" if present else install


def examine() -> Installation:
    versions = {"python": platform.python_version()}
    for name in ("olive-ext", "olive-ai", "transformers", "torch", *_RUNTIMES, *_GENAIS, WEBGPU.packages[2]):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    gpus, providers, faults = find_gpus(), [], []
    for family in (_RUNTIMES, _GENAIS):
        if len(present := [name for name in family if name in versions]) > 1:
            faults.append(f"{' and '.join(present)} are installed over each other, in one folder.")
    try:
        if runtime := import_onnxruntime():
            providers = [*runtime.get_available_providers(), *[WEBGPU.name] * has_plugin()]
        else:
            faults.append("No ONNX Runtime is installed, so models can be built but not loaded.")
    except Exception as error:  # a half-overwritten package fails in any way
        faults.append(f"ONNX Runtime cannot be imported ({error}).")
    problems = [f"{' '.join(faults)} Mend it with: {_mend(versions, gpus)}"] if faults else []
    if not versions.get("olive-ai", "0.13.").startswith("0.13."):
        problems.append('olive-ext needs Olive 0.13. Mend it with: python -m pip install "olive-ai==0.13.*"')
    light = "This is a light install. `olive run`, stock passes, evaluators and calibration need the extra olive."
    note = why_it_cannot_run("ModelBuilder") if "olive-ai" in versions else light
    memory = {supply.name: supply.bytes for supply in memory_supplies()}
    return Installation(
        versions, list(dict.fromkeys(providers)), gpus, webgpu_adapters(), memory, problems, [note] if note else []
    )
