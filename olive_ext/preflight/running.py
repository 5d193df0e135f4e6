"""What the finished model needs to run, beside what this machine has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import USUAL_CONTEXT
from olive_ext.hardware.devices import Device, gpus_for, with_gpu
from olive_ext.hardware.gpus import Gpu
from olive_ext.hardware.machine import Supply, memory_supplies
from olive_ext.preflight.plan import Plan
from olive_ext.providers.table import CPU, CUDA
from olive_ext.transforms.base import LazyModel
from olive_ext.transforms.splitting import Splitter

_USABLE = 0.9
"""Of a device's memory. The driver and the desktop take some."""


@dataclass(frozen=True)
class Split:
    budgets: list[int]
    devices: list[str]


@dataclass(frozen=True)
class Running:
    context: int
    batch: int
    weights: int
    kv_cache: int
    working: int
    """For the largest step of a prompt as long as the context."""
    supply: Supply | None
    """None if this machine has no device of the kind."""
    split: Split | None = None
    """A way to spread a model that does not fit one device."""
    max_buffer: int | None = None
    """The device's limit for one buffer."""

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working

    @property
    def fits(self) -> bool:
        return self.supply is not None and self.total <= self.supply.bytes

    @property
    def verdict(self) -> str:
        need = f"Running the model takes about {format_size(self.total)} at a context of {self.context}"
        if self.supply is None:
            return f"{need}. This machine has no GPU for it, so it is built for another."
        has = f"{self.supply.name} has {format_size(self.supply.bytes)}"
        if self.split:
            budgets = ",".join(f"{budget // MIB}MiB" for budget in self.split.budgets)
            return (
                f"{need}, but {has}. It fits in stages: build it with `olive-ext run --split {budgets}`, "
                f"and run it with `--devices {','.join(self.split.devices)}`."
            )
        return f"{need}, and {has}." if self.fits else f"{need}, but {has}: use a shorter context or another machine."


def _proposed_split(model: LazyModel, cards: Sequence[Gpu], ram: Supply, context: int, batch: int) -> Split | None:
    """The fewest devices that hold the model, with the CPU last."""
    devices = [
        *((f"cuda:{gpu.index}", CUDA, Device(CUDA, gpu=gpu).supply().bytes) for gpu in cards),
        ("cpu", CPU, ram.bytes),
    ]
    names, providers, sizes = zip(*devices, strict=True)
    budgets = [int(_USABLE * size) // MIB * MIB for size in sizes]
    try:
        splitter, usual = Splitter(model, CUDA, context, batch), Splitter(model, CUDA, None, 1)
    except OliveExtError:
        return None
    for count in range(2, len(devices) + 1):
        try:
            ranges = splitter.ranges(budgets[:count], providers)
        except OliveExtError:
            continue
        if (context, batch) != (usual.context, 1):  # --split counts the usual cache, and must cut in the same places
            budgets = [-(-usual.need(*layers) // MIB) * MIB for layers in ranges]
        return Split(budgets[:count], list(names[:count]))
    return None


def running_need(plan: Plan, device: Device, context: int | None, batch: int) -> Running:
    """Held against the device that the runtime would choose."""
    spec, provider, ram = plan.spec, device.provider, min(memory_supplies())
    context = context or min(spec.context, USUAL_CONTEXT)
    cards = gpus_for(provider)
    chosen = with_gpu(device) if cards or device.index is not None or not provider.is_gpu else None
    supply, limit = chosen.supply() if chosen else None, chosen.gpu.max_buffer if chosen and chosen.gpu else None
    if spec.staged and cards:
        usable = cards if provider is CUDA else cards[:1]
        supply = Supply(sum(gpu.memory for gpu in usable) + ram.bytes, "this machine, with all its GPUs and its RAM,")
    running = Running(context, batch, *spec.memory(provider, context, batch), supply, max_buffer=limit)
    if provider is CUDA and cards and not running.fits and not spec.staged:
        return replace(running, split=_proposed_split(plan.lazy_model, cards, ram, context, batch))
    return running
