"""The list of a built model's files, which lies in its folder."""

from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import xxhash

from olive_ext.common.documents import dump_json, parse_json
from olive_ext.common.files import content_digest
from olive_ext.errors import OliveExtError

MANIFEST = "olive_ext.json"
FORMAT = 1


def relative_name(entry: object, referrer: str) -> str:
    """`entry` as a plain relative path. Refuses one that would leave the folder on any system."""
    parts: list[str] = []
    escapes = not isinstance(entry, str) or not entry or "\0" in entry or bool(PureWindowsPath(entry).anchor)
    for part in () if escapes else PurePosixPath(str(entry).replace("\\", "/")).parts:
        if part != "..":
            parts.append(part)
        elif parts:
            parts.pop()
        else:
            escapes = True
    if escapes or not parts:
        raise OliveExtError(f"{referrer} points at '{entry}', outside the model's folder. Move the file inside it.")
    return "/".join(parts)


def read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {"files": {}}
    manifest = parse_json(path.read_bytes(), str(path))
    if manifest.get("format") != FORMAT or not isinstance(manifest.get("files"), dict):
        raise OliveExtError(f"{path} was written by a newer olive-ext, or is damaged. Upgrade, or use another folder.")
    manifest["files"] = {relative_name(name, str(path)): entry for name, entry in manifest["files"].items()}
    return manifest


def model_files(folder: Path) -> dict[str, dict[str, Any]]:
    """Each file's size and digest; nothing for a folder that another tool wrote."""
    return {name: entry for name, entry in read_manifest(folder / MANIFEST)["files"].items() if "size" in entry}


def damage_in(folder: Path, files: dict[str, dict[str, Any]] | None = None) -> str | None:
    """The first file that is not as it was built. Reads every byte."""
    for name, entry in (files or model_files(folder)).items():
        if not (folder / name).is_file():
            return f"{folder / name} is gone"
        if (folder / name).stat().st_size != entry["size"] or content_digest(folder / name) != entry["xxh3_128"]:
            return f"{folder / name} has changed"
    return None


def content_of(folder: Path) -> str | None:
    """One digest for all of a built model's files."""
    files = model_files(folder) if folder.is_dir() else {}
    return xxhash.xxh3_64_hexdigest(dump_json(sorted(files.items()))) if files else None
