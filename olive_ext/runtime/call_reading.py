"""Reads tool calls in the notations that models write: JSON, XML, Python's, Mistral's and Gemma's."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from olive_ext.runtime.call_formats import GEMMA_QUOTE, MISTRAL, ToolCall
from olive_ext.runtime.schemas import TOOL_NAME, Schema

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_QUOTE = re.escape(GEMMA_QUOTE)


def _unescaped(text: str) -> str:
    def letter(match: re.Match[str]) -> str:
        if match[1]:
            return chr(int(match[1][1:], 16))
        return json.loads(f'"{match[0]}"') if match[2] is None else _ESCAPES.get(match[2], match[0])

    return re.sub(r"(?:\\u[0-9a-fA-F]{4})+|\\(x[0-9a-fA-F]{2})|\\(.)", letter, text, flags=re.DOTALL)


class _Scanner:
    """Models mix JSON's literals with Python's, and Gemma has quotes of its own, so no one library reads them."""

    def __init__(self, text: str) -> None:
        self._text, self._place = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self._text, self._place):
            self._place = match.end()
        return match

    def need(self, pattern: str) -> re.Match[str]:
        if (match := self.take(pattern)) is None:
            raise ValueError(pattern)
        return match

    def _items(self, closer: str) -> Iterator[None]:
        while not self.take(closer):
            yield
            self.need(f",|(?={closer})")

    def _string(self) -> str | None:
        if match := self.take(f"{_QUOTE}(.*?){_QUOTE}"):
            return match[1]
        match = self.take(r"""("{3}|'{3}|"|')((?:\\.|(?!\1)[^\\])*+)\1""")
        return _unescaped(match[2]) if match else None

    def pairs(self, closer: str) -> dict[str, Any]:
        found = {}
        for _ in self._items(closer):
            key = self._string()
            key = self.need(r"([^\s:=,(){}]+)")[1] if key is None else key
            self.need("[:=]")
            found[key] = self.value()
        return found

    def value(self) -> Any:
        if self.take(r"\{"):
            return self.pairs(r"\}")
        if self.take(r"[\[(]"):
            return [self.value() for _ in self._items(r"[\])]")]
        if (text := self._string()) is not None:
            return text
        word = self.need(r"([\w.+-]+)")[1]
        return _WORDS[word.lower()] if word.lower() in _WORDS else json.loads(word)


def _whole_value(text: str) -> Any:
    scanner = _Scanner(text)
    value = scanner.value()
    scanner.need(r"\Z")
    return value


def _kinds(schema: Any, root: Schema, depth: int = 0) -> set[str]:
    """The JSON types that a parameter may have, as far as its schema says."""
    if not isinstance(schema, dict) or depth > 3:
        return set()
    kind, values = schema.get("type", []), [*schema.get("enum", ()), schema.get("const")]
    found = {*([kind] if isinstance(kind, str) else kind), *("string" for value in values if isinstance(value, str))}
    named = (root.get("$defs") or root.get("definitions") or {}).get(str(schema.get("$ref")).rpartition("/")[2])
    inner = (named, *(one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key, ())))
    return found.union(*(_kinds(one, root, depth + 1) for one in inner))


def _xml_arguments(scanner: _Scanner, schema: Schema) -> dict[str, Any]:
    """A text has no quotes here, so only the schema tells 123 from "123"."""
    found = {}
    while not scanner.take("</function>"):
        key, text = scanner.need(
            r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
        ).groups()
        kinds, found[key] = _kinds(schema.get("properties", {}).get(key), schema), text
        if "string" not in kinds or ("null" in kinds and text in ("null", "None")):
            with suppress(ValueError):
                found[key] = _whole_value(text)
    return found


def _from_object(call: Any) -> ToolCall:
    call = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = call.get("arguments", call.get("parameters")) or {}
    return ToolCall(call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)


def _calls(scanner: _Scanner, schemas: Mapping[str, Schema]) -> Iterator[ToolCall]:
    listed = scanner.take(r"(?:functools)?\[")
    while not scanner.take(r"\]\s*\Z" if listed else r"\Z"):
        if match := scanner.take(f"<function=({TOOL_NAME})>"):
            yield ToolCall(match[1], _xml_arguments(scanner, schemas.get(match[1], {})))
        elif match := scanner.take(rf"(?:call:)?({TOOL_NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*([{{(])"):
            yield ToolCall(match[1], scanner.pairs(r"\}" if match[2] == "{" else r"\)"))
        else:
            yield _from_object(scanner.value())
        scanner.take(f"[,;]|{re.escape(MISTRAL)}")


def read_calls(text: str, schemas: Mapping[str, Schema]) -> list[ToolCall]:
    """Empty unless the whole text is calls."""
    try:
        calls = list(_calls(_Scanner(text), schemas))
        json.dumps(calls, allow_nan=False)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []
    return calls if all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls) else []
