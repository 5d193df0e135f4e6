"""The GPUs of this machine and their memory, for AMD, Intel and NVIDIA."""

import ctypes
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from olive_ext.common.units import GIB
from olive_ext.hardware.vulkan import vulkan_adapters

_VENDORS = {0x1002: "AMD", 0x8086: "Intel", 0x10DE: "NVIDIA"}
_SOFTWARE_ADAPTER, _BASIC_RENDERER = 2, (0x1414, 0x8C)
_FACTORY_1, _FACTORY_6 = "770aae78-f26f-4dba-a829-253c83d1b387", "c1b6694f-ff09-44a9-b03c-77900a0a1d17"
_ADAPTER_1, _BY_PREFERENCE, _HIGH_PERFORMANCE = uuid.UUID("29038f61-3839-4626-91fd-086879011a05"), 29, 2
_DAWN_BUFFER = 2 * GIB
"""The most that the plug-in's WebGPU library binds at once on Direct3D 12, and is counted on elsewhere."""


@dataclass(frozen=True)
class Gpu:
    index: int
    vendor: str
    name: str
    memory: int
    """Its own memory, which is small or nothing for an integrated one."""
    available: int | None = field(compare=False)
    luid: str | None = None
    """Windows' name for the adapter, as GenAI takes it. Unlike a number, it means the same to everyone."""
    max_buffer: int | None = None
    is_software: bool = False


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("ids", ctypes.c_uint32 * 4),
        ("memory", ctypes.c_size_t * 3),
        ("luid", ctypes.c_int32 * 2),
        ("flags", ctypes.c_uint32),
    )


def _from_dxgi(*, fastest_first: bool = False) -> Iterator[Gpu]:
    if sys.platform != "win32":
        return

    def call(interface: ctypes.c_void_p, slot: int, *arguments: Any) -> bool:
        table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))).contents
        kinds = (ctypes.c_uint if isinstance(argument, int) else ctypes.c_void_p for argument in arguments)
        return bool(ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.c_void_p, *kinds)(table[slot])(interface, *arguments) >= 0)

    query_interface, release, describe, enumerate_adapters, query_memory = 0, 2, 10, 12, 14
    factory, adapter, newer = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    factory_id = uuid.UUID(_FACTORY_6 if fastest_first else _FACTORY_1).bytes_le
    adapter3_id = uuid.UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
    if ctypes.windll.dxgi.CreateDXGIFactory1(factory_id, ctypes.byref(factory)) < 0:
        return
    index = 0
    slot, *order = (_BY_PREFERENCE, _HIGH_PERFORMANCE, _ADAPTER_1.bytes_le) if fastest_first else (enumerate_adapters,)
    while call(factory, slot, index, *order, ctypes.byref(adapter)):
        description, budget, available = _Description(), (ctypes.c_uint64 * 4)(), None
        call(adapter, describe, ctypes.byref(description))
        if call(adapter, query_interface, adapter3_id, ctypes.byref(newer)):
            available = max(budget[0] - budget[1], 0) if call(newer, query_memory, 0, 0, budget) and budget[0] else None
            call(newer, release)
        call(adapter, release)
        if not description.flags & _SOFTWARE_ADAPTER and tuple(description.ids[:2]) != _BASIC_RENDERER:
            vendor = _VENDORS.get(description.ids[0], "other")
            low, high = description.luid
            yield Gpu(index, vendor, description.name, description.memory[0], available, f"{high}:{low}")
        index += 1
    call(factory, release)


def dxgi_gpus() -> list[Gpu]:
    """Windows' adapters under DXGI's numbers, the one with the most memory first."""
    with suppress(OSError):  # a Windows without DXGI
        return sorted(_from_dxgi(), key=lambda gpu: -gpu.memory)
    return []


def _from_nvml() -> Iterator[Gpu]:
    import pynvml

    with suppress(pynvml.NVMLError):  # no NVIDIA driver
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                yield Gpu(index, "NVIDIA", pynvml.nvmlDeviceGetName(handle), memory.total, memory.free)
        finally:
            pynvml.nvmlShutdown()


def cuda_gpus() -> list[Gpu]:
    """NVIDIA's cards under the numbers that CUDA will give them, the one with the most memory first."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # which is NVML's order
    found = list(_from_nvml())
    visible = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "all").split(",")]
    if all(entry.isdigit() or entry in ("", "-1") for entry in visible):
        found = [replace(gpu, index=visible.index(str(gpu.index))) for gpu in found if str(gpu.index) in visible]
    return sorted(found, key=lambda gpu: -gpu.memory)


def from_sysfs(drm: Path = Path("/sys/class/drm")) -> Iterator[Gpu]:
    """The cards of Linux's amdgpu, i915 and xe drivers."""

    def number(card: Path, *names: str) -> int | None:
        for name in names:
            with suppress(OSError, ValueError):
                return int((card / name).read_text(), 0)
        return None

    for card in sorted(card for card in drm.glob("card*") if card.name[4:].isdigit()):
        vendor = _VENDORS.get(number(card, "device/vendor") or 0)
        if vendor in ("AMD", "Intel"):
            names = "device/mem_info_vram_total", "lmem_total_bytes", "device/tile0/physical_vram_size_bytes"
            total, used = number(card, *names) or 0, number(card, "device/mem_info_vram_used")
            yield Gpu(
                int(card.name[4:]), vendor, f"{vendor} {card.name}", total, None if used is None else total - used
            )


def _from_vulkan() -> Iterator[Gpu]:
    order = ["discrete", "integrated", "virtual", "software", "other"]
    for found in sorted(vulkan_adapters(), key=lambda adapter: order.index(adapter.kind)):
        vendor, sizes = _VENDORS.get(found.vendor, "other"), (found.memory, found.available)
        yield Gpu(0, vendor, found.name, *sizes, max_buffer=found.max_buffer, is_software=found.kind == "software")


def webgpu_adapters() -> list[Gpu]:
    """In the order of the plug-in, which numbers them so: discrete cards first, and software last."""
    found: list[Gpu] = []
    if sys.platform == "darwin":
        found = [Gpu(0, "Apple", "the Mac's GPU", psutil.virtual_memory().total * 2 // 3, None)]
    with suppress(OSError):
        found = found or [*_from_dxgi(fastest_first=True), *_from_vulkan()]
    limits = (min(gpu.max_buffer or _DAWN_BUFFER, _DAWN_BUFFER) for gpu in found)
    return [replace(gpu, index=n, max_buffer=limit) for n, (gpu, limit) in enumerate(zip(found, limits, strict=True))]


def find_gpus() -> list[Gpu]:
    """The one with the most memory first, so that a discrete GPU comes before an integrated one."""
    return dxgi_gpus() or sorted([*_from_nvml(), *from_sysfs()], key=lambda gpu: -gpu.memory)
