"""Where a model runs: what the user names, what the model allows, and what this machine has."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError, nearest
from olive_ext.hardware.gpus import Gpu, cuda_gpus, find_gpus
from olive_ext.hardware.machine import Supply, memory_supplies
from olive_ext.runtime.folder import NO_STAGES_ON_DIRECTML, PROVIDER_NAMES, Folder

TITLES = {"cpu": "the CPU", "cuda": "CUDA", "dml": "DirectML"}
_EXTRAS = {"cpu": "cpu", "cuda": "cuda", "dml": "directml"}
_SPELLINGS = {name.lower(): kind for kind in TITLES for name in (kind, _EXTRAS[kind], PROVIDER_NAMES[kind])}


class CannotStart(OliveExtError):
    """The fault is the device's, so another may do."""


@dataclass(frozen=True)
class Device:
    kind: str
    index: int | None = None
    """None leaves the choice open."""
    gpu: Gpu | None = None

    def __str__(self) -> str:
        number = "" if self.index is None or self.kind == "cpu" else f" device {self.index}"
        return TITLES[self.kind] + number + (f" ({self.gpu.name})" if self.gpu else "")

    def supply(self) -> Supply:
        if self.gpu is None:
            return min(memory_supplies())
        return Supply(self.gpu.memory if self.gpu.available is None else self.gpu.available, self.gpu.name)


def provider_kind(name: str) -> str:
    if name.lower() not in _SPELLINGS:
        raise OliveExtError(f"There is no provider '{name}'; use cpu, cuda or dml.{nearest(name, _SPELLINGS)}")
    return _SPELLINGS[name.lower()]


def parse_device(text: str) -> Device:
    match = re.fullmatch(r"\s*([A-Za-z]+)(?::([0-9]{1,3}))?\s*", text)
    if not match:
        raise OliveExtError(f"'{text}' is not a device; write it like cpu, cuda:0 or dml:1.")
    return Device(provider_kind(match[1]), int(match[2]) if match[2] else None)


def gpus_for(kind: str) -> list[Gpu]:
    """The one with the most memory of its own first, which puts a discrete GPU before an integrated one."""
    return cuda_gpus() if kind == "cuda" else find_gpus() if kind == "dml" and sys.platform == "win32" else []


def located(device: Device) -> Device:
    """The device with its GPU. Raises if its provider or its hardware is not here."""
    runtime, title = import_onnxruntime(), TITLES[device.kind]
    if runtime is None or PROVIDER_NAMES[device.kind] not in runtime.get_available_providers():
        remedy = f"Install olive-ext with the extra '{_EXTRAS[device.kind]}' in place of the others."
        if device.kind == "dml" and sys.platform != "win32":
            remedy = "It exists only on Windows."
        raise CannotStart(f"No installed ONNX Runtime has a provider for {title}. {remedy}")
    if device.kind == "cpu":
        if device.index:
            raise OliveExtError(f"The CPU has no device {device.index}; a device id chooses among GPUs.")
        return Device("cpu", 0)
    gpus = gpus_for(device.kind)
    gpu = next((gpu for gpu in gpus if device.index in (None, gpu.index)), None)
    if gpu is None:
        others = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
        raise CannotStart(f"There is no {device}; there is {others}." if gpus else f"No GPU was found for {title}.")
    return replace(device, index=gpu.index, gpu=gpu)


def _refuse_mismatch(folder: Folder, device: Device) -> None:
    built = f"built for {TITLES[folder.built_for]}" if folder.built_for else "not built for DirectML"
    if device.kind == "dml" and folder.built_for != "dml":
        raise OliveExtError(
            f"{folder.path} was {built}. DirectML would ignore some of its operators' settings and answer wrongly. "
            "Build it with llama_v2_dml."
        )
    if device.kind == "cuda" and folder.built_for == "cpu":
        raise OliveExtError(f"{folder.path} was {built}, and CUDA has no float32 attention. Use llama_v2_cuda.")


def placements(
    folder: Folder, provider: str | None, device_id: int | None, devices: str | Sequence[str] | None
) -> Iterator[list[Device]]:
    """The ways to try, best first, each with a device for every stage. What the user names is the only way."""
    count = len(folder.stages)
    if devices is not None:
        if provider is not None or device_id is not None:
            raise OliveExtError("Give either a list of devices, or a provider and a device id.")
        chosen = [parse_device(text) for text in (devices.split(",") if isinstance(devices, str) else devices)]
        if len(chosen) != count:
            raise OliveExtError(
                f"{len(chosen)} devices were named, and {folder.path} has {count} stage{'s' * (count > 1)}. "
                "Name one for each stage, or build it again with `olive-ext run --split` and a budget for each device."
            )
    elif provider is not None or device_id is not None:
        chosen = [Device(provider_kind(provider or folder.built_for or "cpu"), device_id)] * count
    else:
        if folder.built_for == "dml" and count == 1:
            yield [Device("dml")]
        cards = sorted(gpu.index for gpu in cuda_gpus()) if folder.built_for in ("cuda", "dml") and count > 1 else []
        if cards:
            yield [*(Device("cuda", index) for index in cards), *[Device("cpu")] * count][:count]
        elif folder.built_for == "cuda" or (folder.built_for == "dml" and cuda_gpus()):
            yield [Device("cuda")] * count
        yield [Device("cpu")] * count
        return
    if count > 1 and any(device.kind == "dml" for device in chosen):
        raise OliveExtError(NO_STAGES_ON_DIRECTML)
    for device in chosen:
        _refuse_mismatch(folder, device)
    yield chosen
