"""A workflow's settings, checked before any work starts."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, cast, get_args

from olive_ext.common.units import parse_size
from olive_ext.errors import OliveExtError, nearest, require_package
from olive_ext.preflight.download import Wish
from olive_ext.providers.table import CPU, CUDA, Provider, provider_named
from olive_ext.transforms.base import make_transform
from olive_ext.transforms.registry import TRANSFORMS, Step
from olive_ext.transforms.source import Source, source_at
from olive_ext.transforms.splitting import StreamingSplitModel
from olive_ext.workflow.goals import goals_in

SEARCHABLE = ("bits", "block_size", "head_bits", "is_symmetric")
_STORAGE = ("save_as_external_data", "all_tensors_to_one_file", "external_data_name", "size_threshold")
_PLAIN_KEYS = {
    *("workflow_id", "input_model", "systems", "passes", "host", "target", "output_dir", "max_memory"),
    "checkpoint",
    *("cache_dir", "clean_cache", "clean_evaluation_cache", "no_artifacts", "evaluate_input_model", "data_configs"),
    *("evaluators", "log_severity_level", "ort_log_severity_level", "ort_py_log_severity_level"),
}
_ENGINE_KEYS = {
    *("search_strategy", "evaluator", "packaging_config", "cache_config"),
    *("enable_shared_cache", "plot_pareto_frontier", "log_to_file"),
}


@dataclass(frozen=True)
class Overrides:
    """What the command line changes in a workflow."""

    model: str | None = None
    output: str | None = None
    adapter: str | None = None
    task: str | None = None
    max_memory: str | None = None
    split: str | None = None
    """The budgets of a split that is added as the last pass, with commas between them."""
    checkpoint: str | None = None
    cache: str | None = None
    footprints: str | None = None
    log_level: int | None = None
    extra_passes: Collection[str] = field(default=())
    """Pass types that Olive's --package-config adds."""


@dataclass(frozen=True)
class Workflow:
    name: str
    document: dict[str, Any]
    """For Olive's engine."""
    source: Source
    steps: list[Step]
    """Of each pass's alternatives, the first."""
    provider: Provider
    output: Path
    cache: Path
    footprints: Path
    clean_cache: bool
    max_memory: int | None
    checkpoint: Wish
    """Whether a checkpoint on the Hub is kept or streamed."""
    needs_engine: bool
    is_search: bool


def flattened(entry: Any, what: str, nested: str = "config") -> dict[str, Any]:
    """Olive lets an object's settings stand in it directly, or under `nested`."""
    if not isinstance(entry, dict) or not isinstance(entry.get(nested) or {}, dict):
        raise OliveExtError(f"In the workflow, {what} must be an object, in braces.")
    return {**(entry.get(nested) or {}), **{key: value for key, value in entry.items() if key != nested}}


def _stock_types() -> list[str]:
    spec = PathFinder.find_spec("olive")
    assert spec is not None and spec.origin
    return list(json.loads(Path(spec.origin).with_name("olive_config.json").read_bytes())["passes"])


def make_step(name: str, entry: Any, extra_passes: Collection[str] = (), *, searching: bool = False) -> Step:
    options = flattened(entry, f"the pass '{name}'")
    kind = str(options.pop("type", "")).rpartition(".")[2]
    for key in ("host", "evaluator"):
        options.pop(key, None)
    if ours := TRANSFORMS.get(kind.lower()):
        for key in SEARCHABLE if searching else ():
            if isinstance(choices := options.get(key), list) and choices:
                for choice in reversed(choices):
                    make_transform(ours, options := {**options, key: choice})
        return Step(name, ours.__name__, options, make_transform(ours, options))
    require_package("olive", f"'{kind}' is no streaming pass. Unless `olive-ext migrate` replaces it, it")
    known = [*(kind.__name__ for kind in TRANSFORMS.values()), *_stock_types(), *extra_passes]
    spelling = next((other for other in known if other.lower() == kind.lower()), None)
    if spelling is None:
        raise OliveExtError(f"The pass '{name}' has the unknown type '{kind}'.{nearest(kind, known)}")
    return Step(name, spelling, options, None)


def _hand_on_storage(entries: Mapping[str, list[Any]]) -> None:
    """Neighbouring streaming passes write once, so each takes the storage options that it leaves unset."""
    carried: dict[str, Any] = {}
    for name, alternatives in entries.items():
        handed_on: list[dict[str, Any]] = []
        for entry in alternatives:
            own = flattened(entry, f"the pass '{name}'")
            if str(own.get("type")).rpartition(".")[2].lower() not in TRANSFORMS:
                handed_on.append({})
                continue
            entry.update({key: value for key, value in carried.items() if key not in own})
            handed_on.append(carried | {key: own[key] for key in _STORAGE if key in own})
        carried = {key: value for key, value in handed_on[0].items() if all(h.get(key) == value for h in handed_on)}


def _system(settings: Mapping[str, Any], role: str) -> dict[str, Any]:
    system = settings.get(role) or {}
    if isinstance(system, str):
        systems = flattened(settings.get("systems") or {}, "'systems'")
        if system not in systems:
            raise OliveExtError(
                f"'{role}' names the system '{system}', which 'systems' lacks.{nearest(system, systems)}"
            )
        system = systems[system]
    return flattened(system, f"the '{role}' system")


def _provider(target: Mapping[str, Any]) -> Provider:
    accelerators = target.get("accelerators") or [{}]
    if not isinstance(accelerators, list) or len(accelerators) != 1:
        raise OliveExtError("The target's 'accelerators' must be a list of one accelerator.")
    accelerator = flattened(accelerators[0], "the accelerator")
    for keys, known in ((target, ("type", "accelerators")), (accelerator, ("device", "execution_providers", "memory"))):
        for key in keys:
            if key not in known and (suggestion := nearest(key, known)):
                raise OliveExtError(f"The target system has no setting '{key}'.{suggestion}")
    names = accelerator.get("execution_providers") or []
    if not isinstance(names, list) or len(names) > 1:
        raise OliveExtError("The accelerator's 'execution_providers' must be a list of one provider.")
    if names:
        return provider_named(str(names[0][0] if isinstance(names[0], list) else names[0]))
    device = str(accelerator.get("device") or "cpu").lower()
    if device not in ("cpu", "gpu"):
        raise OliveExtError(f"The accelerator's device '{device}' needs its 'execution_providers' named.")
    return CUDA if device == "gpu" else CPU


def _folder(settings: Mapping[str, Any], key: str, default: str) -> Path:
    value = settings.get(key) or default
    if not isinstance(value, str | Path):
        raise OliveExtError(f"'{key}' must be the path of one folder.")
    return Path(value).expanduser()


def load_workflow(document: Mapping[str, Any], name: str, overrides: Overrides) -> Workflow:
    settings = copy.deepcopy(flattened(dict(document), "'engine'", "engine"))
    for key in settings:
        if key not in _PLAIN_KEYS | _ENGINE_KEYS:
            raise OliveExtError(f"The workflow has no setting '{key}'.{nearest(key, _PLAIN_KEYS | _ENGINE_KEYS)}")
    changes = {"output_dir": overrides.output, "log_severity_level": overrides.log_level}
    settings |= {key: value for key, value in changes.items() if value is not None}

    passes = settings.get("passes")
    if not isinstance(passes, dict) or not passes or [] in passes.values():
        raise OliveExtError("The workflow's 'passes' must be an object that names at least one pass.")
    if overrides.split is not None:
        passes["split"] = {"type": StreamingSplitModel.__name__, "budgets": overrides.split.split(",")}
    entries = {key: entry if isinstance(entry, list) else [entry] for key, entry in passes.items()}
    _hand_on_storage(entries)
    searching = bool(settings.get("search_strategy"))
    choices = [
        [make_step(key, entry, overrides.extra_passes, searching=searching) for entry in alternatives]
        for key, alternatives in entries.items()
    ]
    goals_in(settings)
    steps = [alternatives[0] for alternatives in choices]
    if not searching and (several := [c[0].name for c in choices if len(c) > 1]):
        raise OliveExtError(f"The pass '{several[0]}' lists alternatives, which need a 'search_strategy'.")

    if overrides.model:
        converts = steps[0].type.endswith(("Conversion", "Builder")) or not steps[0].type.startswith(("Streaming", "O"))
        source = source_at(overrides.model, prefer_checkpoint=converts)
    elif "input_model" in settings:
        source = Source.of(flattened(settings["input_model"], "'input_model'"))
    else:
        raise OliveExtError("The workflow has no 'input_model'. Give one with -m.")
    source = source.with_settings(adapter_path=overrides.adapter, task=overrides.task)
    settings["input_model"] = source.to_json()

    limits = [step.transform.max_memory for step in steps if step.transform and step.transform.max_memory]
    try:
        limits += [parse_size(limit)] if (limit := settings.pop("max_memory", None)) is not None else []
        limits = [parse_size(overrides.max_memory)] if overrides.max_memory is not None else limits
    except ValueError as error:
        raise OliveExtError(f"'max_memory': {error}.") from None
    wish = settings.pop("checkpoint", None)
    if (wish := overrides.checkpoint or wish or "auto") not in get_args(Wish):
        raise OliveExtError(f"'checkpoint' must be auto, keep or stream, not {wish!r}.")
    remote_host = _system(settings, "host").get("type", "LocalSystem") != "LocalSystem"
    if remote_host:
        raise OliveExtError("The streaming passes run in this process, so 'host' must be a LocalSystem.")
    cache_settings = settings.get("cache_config") or settings
    return Workflow(
        name=str(settings.get("workflow_id") or name),
        document=settings,
        source=source,
        steps=steps,
        provider=_provider(_system(settings, "target")),
        output=_folder(settings, "output_dir", "."),
        cache=Path(overrides.cache) if overrides.cache else _folder(cache_settings, "cache_dir", ".olive-cache"),
        footprints=Path(overrides.footprints or "footprints"),
        clean_cache=bool(cache_settings.get("clean_cache")),
        max_memory=min(limits, default=None),
        checkpoint=cast(Wish, wish),
        is_search=searching,
        needs_engine=any(settings.get(key) for key in _ENGINE_KEYS)
        or any(step.transform is None for step in steps)
        or any(entry.get("evaluator") for alternatives in entries.values() for entry in alternatives),
    )
