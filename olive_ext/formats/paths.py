"""Paths that one file of a model gives for another."""

from pathlib import PurePosixPath, PureWindowsPath

from olive_ext.errors import OliveExtError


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
