"""Starts a backend on the first devices that work and have the memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from olive_ext.common.units import format_size
from olive_ext.formats.memory import USUAL_CONTEXT, MemoryProfile
from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.providers.releases import require_runtime
from olive_ext.runtime.backend import Backend
from olive_ext.runtime.folder import BuiltModel
from olive_ext.runtime.genai_backend import GenaiBackend
from olive_ext.runtime.ort_backend import OrtBackend
from olive_ext.runtime.sessions import Tuning, runtime_version

_LEAST_CONTEXT = 256
_CACHE_SHARE = 0.8
"""Of the memory that one sequence leaves."""


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    devices: list[Device]
    context: int
    budget: int
    """The tokens that the cache may hold, over all its slots."""
    passed_over: list[str]
    """Why the devices that were tried first would not do."""


def cache_budget(folder: BuiltModel, devices: Sequence[Device], device: Device, context: int, least: int) -> int:
    """Raises if `device` cannot hold its stages with `least` tokens."""
    stages = zip(folder.spec.graphs, devices, strict=True)
    profile, supply = MemoryProfile.together([g.memory for g, other in stages if other == device]), device.supply()

    def need(length: int) -> int:
        return profile.estimate(device.provider, length).total

    if need(least) > supply.bytes:
        raise CannotStart(
            f"Running {folder.path} on {device} with {least} tokens takes {format_size(need(least))}, and "
            f"{supply.name} has {format_size(supply.bytes)}. Close other programs, ask for fewer tokens, or "
            "build a smaller model or one that is split with `olive-ext run --split`."
        )
    longest = bisect_right(range(1, context + 1), supply.bytes, key=need)
    return longest + int(_CACHE_SHARE * (supply.bytes - need(longest))) // max(profile.cache, 1) * (longest == context)


def _refuse_outdated(folder: BuiltModel, way: Iterable[Device]) -> None:
    if folder.spec.outdated and (device := next((one for one in way if one.provider.captures), None)):
        raise CannotStart(
            f"{folder.path} was built by olive-ext 0.2 or earlier. {device.provider.title} cannot capture those "
            "graphs, and miscomputes some of their 8-bit matrices. Rebuild it with the same workflow."
        )


def start_on_first[T](
    folder: BuiltModel, ways: Iterable[list[Device]], start: Callable[[list[Device]], T]
) -> tuple[T, list[str]]:
    """What `start` gives on the first devices that will do, and why the earlier ones would not."""
    faults: list[str] = []
    for way in ways:
        try:
            _refuse_outdated(folder, way)
            known = {device: located(device) for device in way}
            for graph, device in zip(folder.spec.graphs, way, strict=True):
                require_runtime(graph.needs, device.provider, runtime_version())
            return start([known[device] for device in way]), faults
        except CannotStart as error:
            faults.append(str(error))
    raise CannotStart("\n".join(faults))


def load(
    folder: BuiltModel, ways: Iterable[list[Device]], asked: int | None, threads: int, tuning: Tuning, *, genai: bool
) -> LoadedModel:
    """`asked` is the context that must fit. Without one, the model's own is shortened to what does."""

    def start(devices: list[Device]) -> tuple[Backend, list[Device], int, int]:
        at_once = genai or (devices[0].provider.through_genai and folder.spec.in_place)
        context = asked or (min(folder.spec.context, USUAL_CONTEXT) if at_once else folder.spec.context)
        least = asked or min(_LEAST_CONTEXT, context)
        budget = min(cache_budget(folder, devices, device, context, least) for device in set(devices))
        if at_once:
            return GenaiBackend(folder, devices[0], threads, min(context, budget)), devices, context, budget
        return OrtBackend(folder, devices, threads, tuning), devices, context, budget

    started, faults = start_on_first(folder, ways, start)
    return LoadedModel(*started, faults)
