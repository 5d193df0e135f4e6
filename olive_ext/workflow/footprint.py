"""The nodes of a run's footprint, which also say what each pass cost."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from olive_ext.common.versions import library_versions
from olive_ext.formats.footprint import EXTRA, FORMAT, Node
from olive_ext.formats.manifest import Manifest
from olive_ext.hardware.identity import this_machine
from olive_ext.hardware.usage import Usage
from olive_ext.transforms.registry import Step
from olive_ext.transforms.source import Source
from olive_ext.workflow.build import Built
from olive_ext.workflow.cache import digest_of
from olive_ext.workflow.config import Workflow


def input_node(model_id: str, workflow: Workflow, revision: str | None) -> Node:
    facts = {"workflow": workflow.name, "provider": workflow.provider.name, "revision": revision}
    circumstances = {"time": time.time(), "machine": this_machine(), "versions": library_versions()}
    return {
        "parent_model_id": None,
        "model_id": model_id,
        "model_config_data": workflow.source.to_record(),
        EXTRA: {"format": FORMAT, **facts, **circumstances},
    }


def place_of(model: Source) -> dict[str, str | None]:
    return {"path": model.location, "content": Manifest.of(Path(model.location)).content}


def label_of(steps: Sequence[Step]) -> str:
    parts = (step.transform.describe() if step.transform else step.type for step in steps)
    return ", ".join(filter(None, parts)) or "unquantized"


def pass_node(
    ids: tuple[str, str], kind: str, options: Mapping[str, Any], usage: Usage, model: Source | None, size: int
) -> Node:
    """`model` is None for a pass whose result was never written, because the next one took it over."""
    return {
        "parent_model_id": ids[0],
        "model_id": ids[1],
        "model_config_data": model.to_record() if model else None,
        "from_pass": kind.lower(),
        "pass_run_config": dict(options),
        "start_time": usage.start,
        "end_time": usage.start + usage.seconds,
        EXTRA: {
            "format": FORMAT,
            **(place_of(model) if model else {"path": None}),
            "size_bytes": size,
            "seconds": round(usage.seconds, 3),
            "peak_memory_bytes": usage.peak,
        },
    }


def built_nodes(parent: str, built: Built) -> list[Node]:
    nodes = []
    for result in built.plan.passes:
        assert result.step.transform is not None
        last, options = result is built.plan.passes[-1], result.step.transform.model_dump(mode="json")
        ids = parent, built.key if last else digest_of(parent, result.step.transform.identity())
        model, size = (built.result, built.size) if last else (None, result.size)
        nodes.append(pass_node(ids, result.step.type, options, result.usage, model, size))
        nodes[-1][EXTRA]["reused"] = built.reused
        parent = ids[1]
    return nodes
