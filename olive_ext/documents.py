"""Reading the JSON that users and model authors write, with errors that name the place."""

import json
from typing import Any

from pydantic import ValidationError

from olive_ext.errors import OliveExtError


def explain_impostor(head: bytes, name: str) -> None:
    """Refuse the two things that a failed download leaves in place of a file."""
    start = head[:256].lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise OliveExtError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise OliveExtError(f"{name} is a web page, not the file itself. Download it again from its raw link.")


def parse_json(data: bytes, name: str, **options: Any) -> dict[str, Any]:
    """The JSON object in `data`, which may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    explain_impostor(data, name)
    try:
        document = json.loads(data, **options)
    except json.JSONDecodeError as error:
        hint = " In a Windows path, write / or \\\\ for each backslash." if "escape" in error.msg else ""
        raise OliveExtError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.{hint}"
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OliveExtError(f"{name} is not Unicode text at line {line}. Save it as UTF-8.") from None
    except RecursionError:
        raise OliveExtError(f"{name} is nested too deeply to be read.") from None
    if not isinstance(document, dict):
        raise OliveExtError(f"{name} must hold a JSON object, in braces.")
    return document


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 as Windows writes it, with its line ends made plain."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise OliveExtError(f"{name} is not Unicode text. Save it as UTF-8.") from None


def dump_json(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    findings = []
    for found in error.errors():
        place = ".".join(map(str, found["loc"]))
        message = found["msg"].removeprefix("Value error, ")
        got = f" (got {found['input']!r:.60})" if place and found["type"] not in ("missing", "value_error") else ""
        findings.append(f"'{place}': {message}{got}" if place else message)
    return "; ".join(findings)
