"""Starts a back end on the first devices that work and have the memory."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from olive_ext.common.units import format_size
from olive_ext.formats.memory import Needs, prompt_step
from olive_ext.runtime.backend import Backend
from olive_ext.runtime.devices import CannotStart, Device, located
from olive_ext.runtime.folder import Folder
from olive_ext.runtime.genai_backend import GenaiBackend
from olive_ext.runtime.ort_backend import OrtBackend

_LEAST_CONTEXT = 256
_CACHE_SHARE = 0.8
"""Of the memory that one sequence leaves."""


@dataclass(frozen=True)
class Loaded:
    backend: Backend
    devices: list[Device]
    budget: int
    """The tokens that the cache may hold, over all its rows."""
    passed_over: list[str]
    """Why the devices that were tried first would not do."""


def cache_budget(folder: Folder, devices: Sequence[Device], device: Device, context: int, least: int) -> int:
    """Raises if `device` cannot hold its stages with `least` tokens."""
    needs = Needs.together([s.needs for s, other in zip(folder.stages, devices, strict=True) if other == device])
    needs, supply = needs.on(device.kind), device.supply()

    def need(length: int) -> int:
        return needs.total(length, prompt_step(device.kind, length))

    if need(least) > supply.bytes:
        raise CannotStart(
            f"Running {folder.path} on {device} with {least} tokens takes {format_size(need(least))}, and "
            f"{supply.name} has {format_size(supply.bytes)}. Close other programs, ask for fewer tokens, or "
            "build a smaller model or one that is split with `olive-ext run --split`."
        )
    longest = bisect_right(range(1, context + 1), supply.bytes, key=need)
    return longest + int(_CACHE_SHARE * (supply.bytes - need(longest))) // needs.cache


def load(
    folder: Folder,
    ways: Iterable[list[Device]],
    context: int,
    least: int | None,
    threads: int,
    *,
    genai: bool,
    batches: bool,
) -> Loaded:
    """`least` is the longest sequence that is known to be wanted."""
    faults: list[str] = []
    for way in ways:
        try:
            known = {device: located(device) for device in way}
            devices = [known[device] for device in way]
            wanted = min(least or _LEAST_CONTEXT, context)
            budget = min(cache_budget(folder, devices, device, context, wanted) for device in set(devices))
            if genai or devices[0].kind == "dml":
                return Loaded(GenaiBackend(folder, devices[0], threads), devices, budget, faults)
            return Loaded(OrtBackend(folder, devices, threads, batches=batches), devices, budget, faults)
        except CannotStart as error:
            faults.append(str(error))
    raise CannotStart("\n".join(faults))
