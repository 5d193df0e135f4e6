"""Reading the JSON and YAML that users and model authors write, with errors that name the place."""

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
_ESCAPED = re.compile(r"[\x00-\x1f]")
_YAML_ESCAPED = re.compile(r"[\x00-\x1f\x85\xa0\u2028\u2029]")  # also \N, \_, \L and \P
_BACKSLASHES = "In a Windows path, write / or \\\\ for each backslash."
Pairs = list[tuple[str, Any]]
Size = Annotated[PositiveInt, BeforeValidator(parse_size)]


def explain_impostor(head: bytes, name: str) -> None:
    """Refuse the two things that a failed download leaves in place of a file."""
    start = head[:256].lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise OliveExtError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise OliveExtError(f"{name} is a web page, not the file itself. Download it again from its raw link.")


def _cause(error: json.JSONDecodeError) -> str:
    """The parser says what it expected. This says what people write in its place."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "escape" in error.msg:
        return f"{error.msg}. {_BACKSLASHES}"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        return "JSON allows no comma before a closing bracket or brace. Remove it."
    if rest.startswith(tuple("'\u2018\u201c\u201d\u201e")):
        return 'JSON takes only straight double quotes, as in "text".'
    if rest.startswith(("True", "False", "None")):
        return "JSON spells these true, false and null."
    return f"{error.msg}."


def parse_json(data: bytes, name: str, **options: Any) -> dict[str, Any]:
    """The JSON object in `data`, which may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    explain_impostor(data, name)
    try:
        document = json.loads(data, **options)
    except json.JSONDecodeError as error:
        raise OliveExtError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {_cause(error)}"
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


def _parse_yaml(data: bytes, name: str, inspect: Callable[[Pairs], object]) -> dict[str, Any]:
    """`inspect` sees each mapping as it is written, before `<<` merges in keys that it may override."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            inspect([(key.value, written(value)) for key, value in node.value if isinstance(key, yaml.ScalarNode)])
            return node

    def written(node: yaml.Node) -> Any:
        return [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value

    explain_impostor(data, name)
    try:
        document = yaml.load(data, Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        hint = f"\n{_BACKSLASHES}" if "escape" in str(error) else ""
        raise OliveExtError(f"{name} is not valid YAML: {error}{hint}") from None
    if not isinstance(document, dict):
        raise OliveExtError(f"{name} must hold a mapping.")
    return document


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return parse_json(path.read_bytes(), str(path)) if path.is_file() else {}


def read_settings(path: Path, is_lenient: Callable[[dict[str, Any]], bool] = lambda _: False) -> dict[str, Any]:
    """A file that a user wrote. A repeated key and a path with an escape in it are refused."""
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise OliveExtError(f"{path} is larger than {format_size(MAX_SETTINGS_BYTES)}, the limit for such a file.")

    doubts: list[str] = []
    is_yaml = path.suffix.lower() in (".yaml", ".yml")

    def checked(pairs: Pairs) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                doubts.append(f"{path} has '{key}' twice in one object. Rename or remove one.")
            texts = (text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str))
            if str(key).endswith(_PATH_KEYS) and any(map((_YAML_ESCAPED if is_yaml else _ESCAPED).search, texts)):
                doubts.append(
                    f"In {path}, a backslash in '{key}' was read as an escape: {value!r}. Write / or \\\\ instead."
                )
            result[key] = value
        return result

    data, name = path.read_bytes(), str(path)
    parsed = _parse_yaml(data, name, checked) if is_yaml else parse_json(data, name, object_pairs_hook=checked)
    if doubts and not is_lenient(parsed):
        raise OliveExtError(doubts[0])
    return parsed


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
