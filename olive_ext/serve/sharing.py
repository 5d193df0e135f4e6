"""Loads the folders of one server, once it is known that they fit the memory together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import MemoryProfile
from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.runtime.devices import placements
from olive_ext.runtime.embedder import Embedder
from olive_ext.runtime.folder import BuiltModel, read_folder
from olive_ext.runtime.model import Model
from olive_ext.serve.service import load_for_serving, usual_context

_CACHE_SHARE = 0.8
"""Of the memory that the models leave."""


def _names(folders: Sequence[BuiltModel], given: Sequence[str]) -> list[str]:
    if len(given) > len(folders):
        raise OliveExtError("There are more names than folders. Give one --name for each folder, in their order.")
    names = [*given, *(folder.path.resolve().name for folder in folders[len(given) :])]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise OliveExtError(f"Two models would be named '{twice[0]}'. Give one --name for each folder, in their order.")
    return names


def _needs(folder: BuiltModel, context: int | None, placing: dict[str, Any]) -> dict[Device, int]:
    """On the first devices that are here. Empty if none is, which loading will explain."""
    spec = folder.spec
    for way in placements(folder, placing.get("provider"), placing.get("device_id"), placing.get("devices")):
        with suppress(CannotStart):
            devices = list(map(located, way))
            if spec.embedding:
                return {devices[0]: spec.memory(devices[0].provider, 1).total}
            profiles: dict[Device, list[MemoryProfile]] = {}
            for graph, device in zip(spec.graphs, devices, strict=True):
                profiles.setdefault(device, []).append(graph.memory)
            length = context or usual_context(folder)
            return {
                one: MemoryProfile.together(own).estimate(one.provider, length).total for one, own in profiles.items()
            }
    return {}


def spare_memory(folders: Sequence[BuiltModel], context: int | None, placing: dict[str, Any]) -> list[int | None]:
    """What each folder's cache may take beyond one context. Raises if a device cannot hold its models."""
    needs = [_needs(folder, context, placing) for folder in folders]
    shares: dict[Device, int] = {}
    for device in {device for need in needs for device in need}:
        guests = [(folder, need[device]) for folder, need in zip(folders, needs, strict=True) if device in need]
        total, supply = sum(size for _, size in guests), device.supply()
        if len(guests) > 1 and total > supply.bytes:
            each = ", ".join(f"{folder.path} {format_size(size)}" for folder, size in guests)
            raise CannotStart(
                f"Together these models take {format_size(total)} on {device} ({each}), and {supply.name} has "
                f"{format_size(supply.bytes)}. Serve fewer, lower --context, or close other programs."
            )
        if len(guests) > 1:
            caches = sum(not folder.spec.embedding for folder, _ in guests)
            shares[device] = int(_CACHE_SHARE * (supply.bytes - total)) // max(caches, 1)
    return [min((shares[device] for device in need if device in shares), default=None) for need in needs]


def load_together(
    locations: Sequence[str],
    names: Sequence[str],
    context: int | None,
    max_batch: int | None,
    decoding: Mapping[str, Any] | None = None,
    **placing: Any,
) -> dict[str, Model | Embedder]:
    folders = [read_folder(location, embeds=None) for location in locations]
    return {
        name: Embedder(folder, **placing)
        if folder.spec.embedding
        else load_for_serving(folder, context, max_batch, spare_memory=spare, **decoding or {}, **placing)
        for name, folder, spare in zip(
            _names(folders, names), folders, spare_memory(folders, context, placing), strict=True
        )
    }
