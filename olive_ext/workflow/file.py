"""Finding and reading a workflow file. Imports little, since `olive run` looks here before it decides who runs it."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from olive_ext.common.documents import read_settings
from olive_ext.errors import OliveExtError, nearest

_PREFIX = "streaming"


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
    """A workflow of stock passes alone is Olive's to read in its own way."""
    return read_settings(path, lambda parsed: any(_pass_types(parsed)) and not uses_streaming(parsed))


def _pass_types(document: Mapping[str, Any]) -> Iterator[str]:
    passes = document.get("passes")
    for entry in passes.values() if isinstance(passes, dict) else passes if isinstance(passes, list) else ():
        for choice in entry if isinstance(entry, list) else [entry]:
            if isinstance(choice, dict):
                yield str(choice.get("type"))


def _is_ours(kind: str) -> bool:
    if kind.startswith(_PREFIX):
        return True
    if not nearest(kind[: len(_PREFIX)], [_PREFIX]):
        return False
    from olive_ext.transforms.registry import TRANSFORMS

    return bool(get_close_matches(kind, TRANSFORMS, cutoff=0.8))


def uses_streaming(document: Mapping[str, Any]) -> bool:
    """Whether a pass is one of ours, or a misspelling of one."""
    return any(_is_ours(kind.rpartition(".")[2].lower()) for kind in _pass_types(document))
