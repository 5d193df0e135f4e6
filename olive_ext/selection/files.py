"""Whether a candidate's files are still those that were measured."""

import os
from pathlib import Path

from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.selection.candidates import Candidate, Copy

_OWN_FOLDERS = ("models", "output_model")
_CLOCK_SLACK = 2.0


def files_of(path: Path) -> list[Path]:
    """Of a model that has no manifest. In Olive's cache each has a folder to itself."""
    if not path.is_file():
        return [file for file in path.rglob("*") if file.is_file() and not file.name.startswith(".")]
    alone = path.parent.name in _OWN_FOLDERS and len(list(path.parent.glob("*.onnx"))) == 1
    return [file for file in path.parent.iterdir() if file.is_file() and (alone or file.name.startswith(path.name))]


def is_there(candidate: Candidate) -> bool:
    return any(os.path.exists(copy.path) for copy in candidate.copies)  # noqa: PTH110  (several times faster)


def _fault(candidate: Candidate, copy: Copy) -> str | None:
    path = Path(copy.path)
    manifest = Manifest.of(path)
    listed = manifest.files
    if copy.content and listed and manifest.content != copy.content:
        return f"{path} now holds another model"
    if copy.content is None:  # then only the time tells
        built = candidate.run.file.stat().st_mtime if candidate.record else candidate.end_time
        limit = (built or candidate.run.time) + _CLOCK_SLACK
        files = [path / name for name in listed if (path / name).exists()] or files_of(path)
        if late := next((file for file in files if file.stat().st_mtime > limit), None):
            return f"{late} was changed after the run"
        if not files:
            return f"{path} is gone"
    elif not listed:
        return f"{path} is gone"
    return manifest.damage()


def intact_copy(candidate: Candidate) -> Path:
    """Reads every byte. Raises with what is wrong."""
    faults = []
    for copy in candidate.copies:
        if (fault := _fault(candidate, copy)) is None:
            return Path(copy.path)
        faults.append(fault)
    raise OliveExtError(" and ".join(faults) or "its path was not recorded")
