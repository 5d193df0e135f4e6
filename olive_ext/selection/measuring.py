"""Measures a built model in processes of its own. What cannot be measured is absent, with the reason."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from olive_ext.common.files import files_under
from olive_ext.common.isolation import Failed, call_alone
from olive_ext.errors import OliveExtError, Unscorable
from olive_ext.formats.manifest import Manifest
from olive_ext.hardware.devices import CannotStart, Device, located
from olive_ext.providers.table import parse_provider
from olive_ext.runtime.folder import TOKENIZER, BuiltModel, read_folder
from olive_ext.selection.figures import FIGURES, MEMORY, SIZE
from olive_ext.selection.timing import NEW_TOKENS, PROMPT_TOKENS

TIMEOUT = 4 * 3600
"""The seconds after which one measurement is taken to hang."""


class Method(NamedTuple):
    """How quality is measured."""

    reference: dict[str, Any]
    text: str | None
    tokens: int
    cache: str


def score(model: dict[str, Any], *method: Any) -> dict[str, Any]:
    from olive_ext.transforms.source import Source
    from olive_ext.workflow.cache import Cache
    from olive_ext.workflow.evaluation import evaluate

    reference, text, tokens, cache = method
    found = evaluate(Source.of(model), Source.of(reference), Path(text) if text else None, tokens, Cache(Path(cache)))
    return {"figures": {k: v.value for k, v in found.figures.items() if k in FIGURES}, "text": found.text_digest}


def timed_context(folder: BuiltModel) -> int:
    return min(PROMPT_TOKENS + NEW_TOKENS, folder.spec.context)


def time_alone(path: Path, provider: str) -> dict[str, Any]:
    """A split model runs on the devices that `generate` would choose."""
    folder = read_folder(path)
    chosen = provider if len(folder.spec.graphs) == 1 else None
    target = "olive_ext.selection.timing:time_model"
    return dict(call_alone(target, path, chosen, timed_context(folder), timeout=TIMEOUT))


def _generates(path: Path) -> bool:
    with suppress(OliveExtError):
        return not Manifest.of(path).described().why_not_generative and (path / TOKENIZER).is_file()
    return False


def measure(model: dict[str, Any], provider: str, method: Method) -> dict[str, Any]:
    """The part of a footprint's node that says how the model did. `model` is Olive's description of it."""
    path = Path(model["config"]["model_path"])
    path = path if path.is_dir() else path.parent
    size = sum((path / name).stat().st_size for name in files_under(path) if not name.startswith((".", "olive_ext.")))
    figures: dict[str, float] = {SIZE: size}
    record: dict[str, Any] = {"figures": figures, "estimates": [], "absent": {}}

    def leave_out(group: str, reason: object) -> None:
        record["absent"] |= {name: str(reason) for name, figure in FIGURES.items() if figure.group == group}

    if not _generates(path):
        record["absent"] = {name: "It is not one decoder with a tokenizer." for name in FIGURES if name != SIZE}
        return record
    try:
        folder, target = read_folder(path), parse_provider(provider)
        record |= {
            "memory": asdict(folder.spec.profile),
            "context": folder.spec.context,
            "timed_context": timed_context(folder),
        }
        try:
            located(Device(target))
        except CannotStart as error:
            leave_out("speed", error)
        else:
            timing = time_alone(path, provider)
            figures |= timing.pop("figures")
            record |= timing
        if MEMORY not in figures:
            figures[MEMORY] = folder.spec.memory(target, timed_context(folder)).total
            record["estimates"].append(MEMORY)
        scored = call_alone(f"{__name__}:score", model, *method, timeout=TIMEOUT)
        figures |= scored.pop("figures")
        record |= scored
    except OliveExtError as error:
        if isinstance(error, Failed) and error.kind == Unscorable.__name__:
            leave_out("quality", error)
        else:
            record["failure"] = str(error)
    return record
