"""The record of a run: an Olive footprint, whose nodes also say what each pass cost."""

import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olive_ext.documents import dump_json
from olive_ext.hardware.usage import Usage
from olive_ext.workflow.build import Built
from olive_ext.workflow.cache import digest_of, library_versions
from olive_ext.workflow.config import Workflow
from olive_ext.workflow.source import Source

FORMAT = 1
FOLDER = Path("footprints")
EXTRA = "olive_ext"
"""The key of our part of a node, which Olive's reader passes over."""

Node = dict[str, Any]


def input_node(model_id: str, workflow: Workflow, revision: str | None) -> Node:
    facts = {"workflow": workflow.name, "provider": workflow.provider.name, "revision": revision}
    return {
        "parent_model_id": None,
        "model_id": model_id,
        "model_config_data": workflow.source.to_json(),
        EXTRA: {"format": FORMAT, **facts, "versions": library_versions()},
    }


def pass_node(
    ids: tuple[str, str], kind: str, options: Mapping[str, Any], usage: Usage, model: Source | None, size: int
) -> Node:
    """`model` is None for a pass whose result was never written, because the next one took it over."""
    return {
        "parent_model_id": ids[0],
        "model_id": ids[1],
        "model_config_data": model.to_json() if model else None,
        "from_pass": kind.lower(),
        "pass_run_config": dict(options),
        "start_time": usage.start,
        "end_time": usage.start + usage.seconds,
        EXTRA: {
            "format": FORMAT,
            "path": model.location if model else None,
            "size_bytes": size,
            "seconds": round(usage.seconds, 3),
            "peak_memory_bytes": usage.peak,
        },
    }


def built_nodes(parent: str, built: Built) -> list[Node]:
    nodes = []
    for stage in built.plan.stages:
        assert stage.step.transform is not None
        last, options = stage is built.plan.stages[-1], stage.step.transform.model_dump(mode="json")
        ids = parent, built.key if last else digest_of(parent, stage.step.transform.identity())
        model, size = (built.result, built.size) if last else (None, stage.size)
        nodes.append(pass_node(ids, stage.step.type, options, stage.usage, model, size))
        nodes[-1][EXTRA]["reused"] = built.reused
        parent = ids[1]
    return nodes


def save_footprint(name: str, nodes: list[Node]) -> Path:
    """Each run gets a file of its own."""
    FOLDER.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", name)[:80]
    path = FOLDER / f"{stem}_{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}_{secrets.token_hex(3)}.json"
    try:
        path.write_bytes(dump_json({node["model_id"]: node for node in nodes}))
    except OSError:
        path.unlink(missing_ok=True)
        raise
    return path
