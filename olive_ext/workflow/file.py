"""Finding and reading a workflow file. Imports little, since `olive run` looks here before it decides who runs it."""

import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from olive_ext.documents import parse_json
from olive_ext.errors import OliveExtError, nearest
from olive_ext.units import MIB, format_size

MAX_WORKFLOW_BYTES = 4 * MIB


def shipped_workflows() -> dict[str, Path]:
    spec = find_spec("olive_ext.workflows")
    assert spec is not None and spec.origin
    return {path.stem: path for path in sorted(Path(spec.origin).parent.glob("*.json"))}


def find_workflow(name: str) -> Path:
    """The file `name`, or else the shipped workflow that it names, as `llama_v2_dml` or `workflows/….json`."""
    path, shipped = Path(name).expanduser(), shipped_workflows()
    if path.is_file():
        return path
    if path.stem in shipped and path.parent in (Path(), Path("workflows")) and path.suffix in ("", ".json"):
        return shipped[path.stem]
    raise OliveExtError(
        f"There is no workflow file '{name}'.{nearest(path.stem, shipped)} The shipped ones are {', '.join(shipped)}."
    )


def read_workflow(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_WORKFLOW_BYTES:
        raise OliveExtError(f"{path} is larger than {format_size(MAX_WORKFLOW_BYTES)}, the limit for a workflow.")

    doubts: list[str] = []

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                doubts.append(f"{path} has '{key}' twice in one object. Rename or remove one.")
            if key.endswith(("_path", "_dir")) and isinstance(value, str) and re.search(r"[\b\f\n\r\t]", value):
                doubts.append(
                    f"In {path}, a backslash in '{key}' was read as an escape: {value!r}. Write / or \\\\ instead."
                )
            result[key] = value
        return result

    if path.suffix.lower() not in (".yaml", ".yml"):
        parsed = parse_json(path.read_bytes(), str(path), object_pairs_hook=checked)
        is_stock = any(_pass_types(parsed)) and not uses_streaming(parsed)  # which Olive reads in its own way
        if doubts and not is_stock:
            raise OliveExtError(doubts[0])
        return parsed
    import yaml

    try:
        document = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise OliveExtError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise OliveExtError(f"{path} must hold a mapping.")
    return document


def _pass_types(document: Mapping[str, Any]) -> Iterator[str]:
    passes = document.get("passes")
    for entry in passes.values() if isinstance(passes, dict) else passes if isinstance(passes, list) else ():
        for choice in entry if isinstance(entry, list) else [entry]:
            if isinstance(choice, dict):
                yield str(choice.get("type"))


def uses_streaming(document: Mapping[str, Any]) -> bool:
    """Whether a pass is one of ours, or a misspelling of one."""
    return any(nearest(kind.rpartition(".")[2][:9], ["streaming"]) for kind in _pass_types(document))
