"""Where a model runs: what the user names, and what the model allows."""

import re
from collections.abc import Iterator, Sequence

from olive_ext.errors import OliveExtError
from olive_ext.hardware.devices import Device, gpus_for
from olive_ext.providers.table import CANNOT_SPLIT, CPU, CUDA, DIRECTML, WEBGPU, parse_provider
from olive_ext.runtime.folder import BuiltModel


def parse_device(text: str) -> Device:
    match = re.fullmatch(r"\s*([A-Za-z]+)(?::([0-9]{1,3}))?\s*", text)
    if not match:
        raise OliveExtError(f"'{text}' is not a device; write it like cpu, cuda:0, dml:1 or webgpu.")
    return Device(parse_provider(match[1]), int(match[2]) if match[2] else None)


def _refuse_mismatch(folder: BuiltModel, device: Device) -> None:
    built, wanted = folder.spec.provider, device.provider
    if built is not wanted and (built.kind if built else "foreign") not in wanted.runs:
        how = f"built for {built.title}" if built else f"not built for {wanted.title}"
        workflow = f"{'embeddings' if folder.spec.embedding else 'llama_v2'}_{wanted.kind}"
        raise OliveExtError(f"{folder.path} was {how}, and {wanted.why_not_others}. Build it with {workflow}.")


def placements(
    folder: BuiltModel, provider: str | None, device_id: int | None, devices: str | Sequence[str] | None
) -> Iterator[list[Device]]:
    """The ways to try, best first, each with a device for every stage. What the user names is the only way."""
    count, built = len(folder.spec.graphs), folder.spec.provider or CPU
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
        chosen = [Device(parse_provider(provider) if provider else built, device_id)] * count
    else:
        if built is WEBGPU or (built is DIRECTML and count == 1):
            yield [Device(built), *[Device(CPU)] * (count - 1)]
        cards = sorted(gpu.index for gpu in gpus_for(CUDA)) if built.is_gpu and built is not WEBGPU else []
        if cards and count > 1:
            yield [*(Device(CUDA, index) for index in cards), *[Device(CPU)] * count][:count]
        elif cards or built is CUDA:
            yield [Device(CUDA)] * count
        yield [Device(CPU)] * count
        return
    if count > 1 and not all(device.provider.splittable for device in chosen):
        raise OliveExtError(CANNOT_SPLIT)
    for device in chosen:
        _refuse_mismatch(folder, device)
    yield chosen
