"""Vulkan's adapters, asked of its loader directly: no binding on PyPI is both kept up and tells their memory."""

import ctypes
import struct
from collections.abc import Iterator
from typing import NamedTuple

KINDS = ("other", "integrated", "discrete", "virtual", "software")
_INSTANCE_INFO, _APPLICATION_INFO, _MEMORY_PROPERTIES_2, _MEMORY_BUDGET = 1, 0, 1000059006, 1000237000
_VERSION_1_1, _MOST, _DEVICE_LOCAL = 1 << 22 | 1 << 12, 16, 1
# Where VkPhysicalDeviceProperties has the vendor and maxStorageBufferRange, and its memory's counterpart the heaps.
_VENDOR, _STORAGE_RANGE, _HEAPS = 8, 324, 16 + 260


class Adapter(NamedTuple):
    vendor: int
    kind: str
    name: str
    memory: int
    available: int | None
    max_buffer: int


def _structure(kind: int, size: int, layout: str = "", *fields: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(f"I{layout}", kind, *fields), size)


def _adapter(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> Adapter:
    properties, budgets = ctypes.create_string_buffer(1024), _structure(_MEMORY_BUDGET, 512)
    memory = _structure(_MEMORY_PROPERTIES_2, 1024, "P", ctypes.addressof(budgets))
    vulkan.vkGetPhysicalDeviceProperties(device, properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, memory)
    vendor, _, kind, name = struct.unpack_from("III256s", properties, _VENDOR)
    count, *heaps = struct.unpack_from("=I" + "QI4x" * _MOST, memory, _HEAPS)
    size, heap = max((heaps[2 * index], index) for index in range(count) if heaps[2 * index + 1] & _DEVICE_LOCAL)
    budget, used = struct.unpack_from(f"{2 * _MOST}Q", budgets, 16)[heap::_MOST]
    (largest,) = struct.unpack_from("I", properties, _STORAGE_RANGE)
    title = name.partition(b"\0")[0].decode(errors="replace")
    return Adapter(vendor, KINDS[kind], title, size, max(budget - used, 0) if budget else None, largest)


def vulkan_adapters() -> Iterator[Adapter]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return
    application = _structure(_APPLICATION_INFO, 64, "PPIPII", 0, 0, 0, 0, 0, _VERSION_1_1)
    request, instance = _structure(_INSTANCE_INFO, 64, "PIP", 0, 0, ctypes.addressof(application)), ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return
    try:
        count, devices = ctypes.c_uint32(_MOST), (ctypes.c_void_p * _MOST)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
            yield from (_adapter(vulkan, ctypes.c_void_p(device)) for device in devices[: count.value])
    finally:
        vulkan.vkDestroyInstance(instance, None)
