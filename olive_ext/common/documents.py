"""Reading the JSON that users and model authors write, with errors that name the place."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, ValidationError

from olive_ext.common.units import MIB, format_size, parse_size
from olive_ext.errors import OliveExtError

MAX_SETTINGS_BYTES = 4 * MIB
_PATH_KEYS = ("_path", "_dir", "folder", "model", "models", "workflow", "workflows", "adapter", "calibration_data")
Size = Annotated[PositiveInt, BeforeValidator(parse_size)]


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
    except ValueError:
        raise OliveExtError(f"{name} has a number with too many digits.") from None
    except RecursionError:
        raise OliveExtError(f"{name} is nested too deeply to be read.") from None
    if not isinstance(document, dict):
        raise OliveExtError(f"{name} must hold a JSON object, in braces.")
    return document


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return parse_json(path.read_bytes(), str(path)) if path.is_file() else {}


def read_settings(path: Path, is_lenient: Callable[[dict[str, Any]], bool] = lambda _: False) -> dict[str, Any]:
    """A file that a user wrote. A repeated key and a path with an escape in it are refused."""
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise OliveExtError(f"{path} is larger than {format_size(MAX_SETTINGS_BYTES)}, the limit for such a file.")

    doubts: list[str] = []

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                doubts.append(f"{path} has '{key}' twice in one object. Rename or remove one.")
            texts = (text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str))
            if key.endswith(_PATH_KEYS) and any(re.search(r"[\b\f\n\r\t]", text) for text in texts):
                doubts.append(
                    f"In {path}, a backslash in '{key}' was read as an escape: {value!r}. Write / or \\\\ instead."
                )
            result[key] = value
        return result

    if path.suffix.lower() not in (".yaml", ".yml"):
        parsed = parse_json(path.read_bytes(), str(path), object_pairs_hook=checked)
        if doubts and not is_lenient(parsed):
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


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 as Windows writes it, with its line ends made plain."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise OliveExtError(f"{name} is not Unicode text. Save it as UTF-8.") from None


def dump_json(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


def listed(value: Any) -> Any:
    """Lets one text stand where a list of them is expected."""
    return [value] if isinstance(value, str) else value


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    findings = []
    for found in error.errors():
        place = ".".join(map(str, found["loc"]))
        message = found["msg"].removeprefix("Value error, ")
        got = f" (got {found['input']!r:.60})" if place and found["type"] not in ("missing", "value_error") else ""
        findings.append(f"'{place}': {message}{got}" if place else message)
    return "; ".join(findings)
