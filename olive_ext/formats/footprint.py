"""The file that records a run: an Olive footprint, each of whose nodes has one more key."""

import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from olive_ext.common.documents import dump_json
from olive_ext.common.files import make_folder, write_atomically

FORMAT = 2
EXTRA = "olive_ext"
"""The key of our part of a node, which Olive's reader passes over."""

Node = dict[str, Any]


def _portable(value: Any, here: str) -> Any:
    """Paths below the current folder lose its name, also where a message quotes them."""
    if isinstance(value, dict):
        return {key: _portable(inner, here) for key, inner in value.items()}
    if isinstance(value, list):
        return [_portable(inner, here) for inner in value]
    return re.sub(rf"(?<!\S){re.escape(here)}", "", value) if isinstance(value, str) else value


def _stored(node: Node, folder: Path) -> Node:
    """Our paths start at the footprint's folder, so that a project can be moved, and read from anywhere."""
    stored = _portable(node, os.getcwd().rstrip(os.sep) + os.sep if Path.cwd().name else "\0")  # noqa: PTH109
    for place in (stored[EXTRA], stored[EXTRA].get("cached", {})):
        if place.get("path") and not Path(place["path"]).is_absolute():
            inside = folder.absolute().is_relative_to(Path.cwd()) and ".." not in folder.parts
            path = os.path.relpath(place["path"], folder) if inside else Path(place["path"]).absolute()
            place["path"] = Path(path).as_posix()
    return dict(stored)


def write_nodes(path: Path, nodes: Iterable[Node]) -> None:
    write_atomically(path, dump_json({node["model_id"]: node for node in nodes}))


def unique_stamp() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}_{secrets.token_hex(3)}"


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[:80]


def save_footprint(folder: Path, name: str, nodes: Iterable[Node]) -> Path:
    """Each run gets a file of its own."""
    make_folder(folder)
    path = folder / f"{file_name(name).lstrip('.')}_{unique_stamp()}.json"
    write_nodes(path, (_stored(node, folder) for node in nodes))
    return path
