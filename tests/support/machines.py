"""Other machines than this one."""

from olive_ext.hardware import devices
from olive_ext.hardware.machine import Supply
from olive_ext.preflight import running


def pretend_gpus(monkeypatch, *gpus):
    for finder in ("cuda_gpus", "dxgi_gpus"):
        monkeypatch.setattr(devices, finder, lambda: list(gpus))


def pretend_memory(monkeypatch, size, name="RAM"):
    for module in (devices, running):
        monkeypatch.setattr(module, "memory_supplies", lambda: [Supply(size, name)])
