"""A provider on one of this machine's processors. The preflight, the runtime and selection all choose it here."""

import sys
from dataclasses import dataclass, replace

from olive_ext.common.privacy import import_onnxruntime
from olive_ext.errors import OliveExtError
from olive_ext.hardware.gpus import Gpu, cuda_gpus, dxgi_gpus, webgpu_adapters
from olive_ext.hardware.machine import Supply, memory_supplies
from olive_ext.hardware.webgpu import allows_software, has_plugin
from olive_ext.providers.table import CUDA, DIRECTML, WEBGPU, Provider


class CannotStart(OliveExtError):
    """The fault is the device's, so another may do."""


@dataclass(frozen=True)
class Device:
    provider: Provider
    index: int | None = None
    """None leaves the choice open."""
    gpu: Gpu | None = None

    def __str__(self) -> str:
        number = f" device {self.index}" if self.index is not None and self.provider.is_gpu else ""
        return self.provider.title + number + (f" ({self.gpu.name})" if self.gpu else "")

    def supply(self) -> Supply:
        if self.gpu is None:
            return min(memory_supplies())
        return Supply(self.gpu.memory if self.gpu.available is None else self.gpu.available, self.gpu.name)


def gpus_for(provider: Provider) -> list[Gpu]:
    """Those that it takes unasked, a discrete one before an integrated one."""
    if provider is WEBGPU:
        return [gpu for gpu in webgpu_adapters() if not gpu.is_software or allows_software()]
    return cuda_gpus() if provider is CUDA else dxgi_gpus() if provider is DIRECTML else []


def largest_buffer(provider: Provider) -> int | None:
    """The bytes that a matrix may have, in a model that is built here."""
    if not provider.max_weight:
        return None
    return min([provider.max_weight, *(gpu.max_buffer for gpu in gpus_for(provider)[:1] if gpu.max_buffer)])


def with_gpu(device: Device) -> Device:
    """The device with the GPU that it would use. Raises if that is not here."""
    if not device.provider.is_gpu:
        if device.index:
            raise OliveExtError(f"The CPU has no device {device.index}; a device id chooses among GPUs.")
        return replace(device, index=0)
    gpus = webgpu_adapters() if device.provider is WEBGPU and device.index is not None else gpus_for(device.provider)
    gpu = next((gpu for gpu in gpus if device.index in (None, gpu.index)), None)
    if gpu is None:
        others = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
        none = f"No GPU was found for {device.provider.title}."
        raise CannotStart(f"There is no {device}; there is {others}." if gpus else none)
    return replace(device, index=gpu.index, gpu=gpu)


def located(device: Device) -> Device:
    """The same, if its provider is installed too."""
    runtime, provider = import_onnxruntime(), device.provider
    if runtime is None or not (
        has_plugin() if provider is WEBGPU else provider.name in runtime.get_available_providers()
    ):
        remedy = f"Install olive-ext with the extra '{provider.extra}' in place of the others."
        remedy = remedy if provider.system in (None, sys.platform) else "It exists only on Windows."
        raise CannotStart(f"No installed ONNX Runtime has a provider for {provider.title}. {remedy}")
    return with_gpu(device)
