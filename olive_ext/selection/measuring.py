"""Measures a built model in processes of its own. What cannot be measured is absent, with the reason."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from olive_ext.common.files import files_under
from olive_ext.common.isolation import Failed, call_alone
from olive_ext.errors import OliveExtError, Unscorable
from olive_ext.formats.memory import prompt_step
from olive_ext.runtime.devices import CannotStart, Device, located, provider_kind
from olive_ext.runtime.folder import GENAI_CONFIG, STAGES, Folder, read_config, read_folder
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


def timed_context(folder: Folder) -> int:
    return min(PROMPT_TOKENS + NEW_TOKENS, folder.context)


def time_alone(path: Path, provider: str) -> dict[str, Any]:
    """A split model runs on the devices that `generate` would choose."""
    folder = read_folder(path)
    chosen = provider if len(folder.stages) == 1 else None
    target = "olive_ext.selection.timing:time_model"
    return dict(call_alone(target, path, chosen, timed_context(folder), timeout=TIMEOUT))


def _generates(path: Path) -> bool:
    kinds = read_config(path, "config.json").get("architectures") or ()
    listed = (path / GENAI_CONFIG).is_file() or (path / STAGES).is_file()
    alone = len(list(path.glob("*.onnx"))) == 1 and any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in kinds)
    return (listed or alone) and (path / "tokenizer.json").is_file()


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
        folder, kind = read_folder(path), provider_kind(provider)
        record |= {"needs": asdict(folder.needs), "context": folder.context, "timed_context": timed_context(folder)}
        try:
            located(Device(kind))
        except CannotStart as error:
            leave_out("speed", error)
        else:
            timing = time_alone(path, provider)
            figures |= timing.pop("figures")
            record |= timing
        if MEMORY not in figures:
            figures[MEMORY] = folder.needs.total(timed_context(folder), prompt_step(kind, timed_context(folder)))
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
