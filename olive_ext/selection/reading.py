"""Reads footprints: ours, those of Olive 0.13, and those in Olive 0.5's layout."""

import functools
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from olive_ext.common.documents import parse_json
from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.footprint import EXTRA, FORMAT, Node
from olive_ext.providers.table import find_provider
from olive_ext.selection.candidates import Candidate, Copy, Metric, PassCost, Run
from olive_ext.selection.figures import FIGURES, KL, SIZE
from olive_ext.selection.files import files_of

_MAX_BYTES = 512 * MIB
_OLD_NAME = re.compile(r"(?:.*_)?[a-z]pu-([a-z]+)_(?:pareto_frontier_)?footprints")
_EXCERPTS = re.compile(r"output_footprint\.json|.*pareto_frontier_footprints?\.json")
"""Olive repeats a run's best nodes in these, without their ancestors."""
_LONGEST_CHAIN = 1000
_UNREAD = {"path", "content", "cached", "label", "size_bytes", "seconds", "peak_memory_bytes", "device"}


def _files_in(top: Path) -> Iterator[Path]:
    """All JSON files in the folder itself; below it, those that a name marks as footprints."""
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name != "cache")
        everything = Path(folder) == top or Path(folder).name == "footprints"
        whole = any(
            name.endswith(("footprint.json", "footprints.json")) and not _EXCERPTS.match(name) for name in names
        )
        for name in sorted(name for name in names if not (whole and _EXCERPTS.match(name))):
            if name.endswith(".json") and not name.startswith(".") and (everything or "footprint" in name):
                yield Path(folder, name)


def _config(node: Node) -> dict[str, Any]:
    return (node.get("model_config_data") or node.get("model_config") or {}).get("config") or {}


def _path(value: Any) -> str | None:
    """Olive writes a path as text, or as a resource."""
    if isinstance(value, dict):
        value = value.get("config") or value
        return value.get("path") or value.get("name")
    return value or None


def _metrics(node: Node) -> dict[str, Metric]:
    found = (node.get("metrics") or {}).get("value") or {}
    return {
        sys.intern(name): Metric(entry["value"], entry.get("priority") or 0, bool(entry.get("higher_is_better")))
        for name, entry in found.items()
        if math.isfinite(entry["value"])
    }


def _cost(node: Node) -> PassCost:
    end = node.get("end_time") or 0
    peak = (node.get(EXTRA) or {}).get("peak_memory_bytes")
    return PassCost(sys.intern(str(node.get("from_pass"))), float(end - (node.get("start_time") or end)), peak)


@functools.lru_cache(1024)
def _figure_name(metric: str, is_ours: bool) -> str:
    measure = metric.rpartition("-")[2]
    return measure if measure in FIGURES and (is_ours or measure == KL) else SIZE if measure == "bytes" else metric


def _run(file: Path, root: Node, time: float) -> Run:
    ours, config, identity = root.get(EXTRA) or {}, _config(root), root["model_id"]
    if ours.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise OliveExtError(f"{file} was written by a newer olive-ext. Upgrade to read it.")
    source, adapter = _path(config.get("model_path")) or f"input {identity}", _path(config.get("adapter_path"))
    old = _OLD_NAME.fullmatch(file.stem)
    # Where no machine is recorded, only what lies in one folder is taken to come from one.
    machine = ours.get("machine") or {"id": str(file.parent), "description": "an unknown machine"}
    return Run(
        file,
        f"{source} + {adapter}" if adapter else source,
        (not adapter and ours.get("revision")) or identity,
        machine["id"],
        machine["description"],
        ours.get("provider") or (old and getattr(find_provider(old[1]), "name", old[1])),
        float(ours.get("time") or time or file.stat().st_mtime),
        {name: entry.value for name, entry in _metrics(root).items()},
        ours.get("workflow"),
        _path(config.get("model_path")),
        adapter,
    )


def _copies(node: Node, folder: str) -> list[Copy]:
    ours = node.get(EXTRA)
    if ours is None:
        parts = _config(node).get("model_components") or [{}]
        path = _path(_config(node).get("model_path")) or _path((parts[0].get("config") or {}).get("model_path"))
        return [Copy(path, None)] if path else []
    # Format 1 has absolute paths, which a join leaves as they are.
    places = (place for place in (ours, ours.get("cached")) if place and place.get("path"))
    return [Copy(os.path.normpath(os.path.join(folder, p["path"])), p.get("content")) for p in places]  # noqa: PTH118


def _labels(chains: Sequence[list[Node]]) -> list[str]:
    """For chains that bring no label: the last pass, and the options in which they differ."""
    if all(chain[-1].get(EXTRA, {}).get("label") for chain in chains):
        return [chain[-1][EXTRA]["label"] for chain in chains]
    options = [
        {
            (node.get("from_pass"), key): json.dumps(value) if isinstance(value, dict | list) else value
            for node in chain
            for key, value in (node.get("pass_run_config") or {}).items()
        }
        for chain in chains
    ]
    first: dict[Any, Any] = {}
    varied = {key for one in options for key, value in one.items() if first.setdefault(key, value) != value}
    return [
        " ".join([str(chain[-1].get("from_pass")), *(f"{key[1]}={one[key]}" for key in one if key in varied)])
        for chain, one in zip(chains, options, strict=True)
    ]


def _candidate(node: Node, passes: tuple[PassCost, ...], label: str, run: Run, folder: str) -> Candidate:
    record, metrics, copies = node.get(EXTRA) or {}, _metrics(node), _copies(node, folder)
    if (node.get("model_config_data") or node.get("model_config") or {}).get("is_pruned"):
        record = {"failure": "Olive pruned it, and did not record why."}
    figures = {_figure_name(name, bool(record)): entry.value for name, entry in metrics.items()}
    if record.get("size_bytes"):
        figures[SIZE] = record["size_bytes"]
    elif SIZE not in figures and copies and (files := files_of(Path(copies[0].path))):
        figures[SIZE] = sum(file.stat().st_size for file in files)
    figures |= {name: value for name, value in record.get("figures", {}).items() if math.isfinite(value)}
    met = not metrics or bool(node["metrics"].get("if_goals_met", True))
    estimates = list(record.get("estimates", ()))
    kept = {key: value for key, value in record.items() if key not in _UNREAD}
    return Candidate(
        node["model_id"], run, label, passes, node.get("end_time"), figures, metrics, kept, copies, met, estimates
    )


def _candidates(file: Path, nodes: dict[str, Node]) -> Iterator[Candidate]:
    parents = {node.get("parent_model_id") for node in nodes.values()}
    costs = {id(node): _cost(node) for node in nodes.values()}
    by_root: dict[str, list[list[Node]]] = {}
    for identity, node in nodes.items():
        if node.get("parent_model_id") and (node.get("metrics") or identity not in parents):
            chain = [node]
            while (parent := nodes.get(chain[-1]["parent_model_id"])) and parent.get("parent_model_id"):
                chain.append(parent)
                if len(chain) > _LONGEST_CHAIN:
                    raise ValueError("its nodes are their own ancestors")
            by_root.setdefault(chain[-1]["parent_model_id"], []).append(chain[::-1])
    for root, chains in by_root.items():
        run = _run(file, nodes.get(root, {"model_id": root}), max(chain[-1].get("end_time") or 0 for chain in chains))
        folder = str(file.parent)
        for chain, label in zip(chains, _labels(chains), strict=True):
            yield _candidate(chain[-1], tuple(costs[id(node)] for node in chain), label, run, folder)


def model_of(candidate: Candidate) -> dict[str, Any]:
    """Olive's description of its model."""
    nodes = parse_json(candidate.run.file.read_bytes(), str(candidate.run.file))
    node = next(node for node in nodes.values() if node["model_id"] == candidate.id)
    return dict(node.get("model_config_data") or node["model_config"])


def read_footprints(paths: Sequence[Path]) -> list[Candidate]:
    """Every candidate of every run, the oldest run first."""
    found: list[Candidate] = []
    for path in paths:
        if not path.exists():
            raise OliveExtError(f"There is no '{path}'. Each run leaves a footprint in the folder 'footprints'.")
        for file in _files_in(path) if path.is_dir() else [path]:
            if file.stat().st_size > _MAX_BYTES:
                raise OliveExtError(f"{file} is larger than {format_size(_MAX_BYTES)}, the limit for a footprint.")
            nodes = parse_json(file.read_bytes(), str(file))
            if any(isinstance(node, dict) and "parent_model_id" in node for node in nodes.values()):
                try:
                    found += _candidates(file, nodes)
                except (KeyError, TypeError, AttributeError, ValueError) as error:
                    if isinstance(error, OliveExtError):
                        raise
                    raise OliveExtError(f"The footprint {file} is damaged ({error!r}). Move it away.") from None
    if not found:
        raise OliveExtError(f"There is no footprint with a built model in {', '.join(map(str, paths))}.")
    return sorted(found, key=lambda candidate: candidate.run.time)
