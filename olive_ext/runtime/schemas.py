"""JSON schemas and tool lists: their limits, and the form in which llguidance gets them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from olive_ext.common.units import KIB, format_size

MAX_SCHEMA, MAX_SCHEMA_OBJECTS, MAX_DEPTH = 256 * KIB, 5000, 64
MAX_TOOLS, MAX_TOOL_LIST = 512, 512 * KIB
TOOL_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.:/-]{0,127}"
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_DIRECT = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}
Schema = dict[str, Any]


def bounded(document: Any, size: int = MAX_SCHEMA) -> Any:
    """Raises a ValueError unless it is JSON within the limits."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nests = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        level = [value for nest in nests for value in nest]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep, the limit")
    try:
        written = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except TypeError as error:
        raise ValueError(str(error)) from None
    if len(written) > size:
        raise ValueError(f"it is larger than {format_size(size)}, the limit")
    return document


def _parts(schema: Any) -> Iterator[Schema]:
    """The schema, and every schema inside it."""
    inner = schema if isinstance(schema, list) else []
    if isinstance(schema, dict):
        yield schema
        named = [schema[key] for key in _NAMED if isinstance(schema.get(key), dict)]
        inner = [*(schema[key] for key in _DIRECT if key in schema), *(one for part in named for one in part.values())]
    for one in inner:
        yield from _parts(one)


def checked_schema(schema: Schema) -> Schema:
    if sum(1 for _ in _parts(bounded(schema))) > MAX_SCHEMA_OBJECTS:
        raise ValueError(f"the schema has more than {MAX_SCHEMA_OBJECTS} parts, the limit")
    return schema


def checked_tools(tools: list[Schema]) -> list[Schema]:
    """In OpenAI's form, with the keys that templates rely on. A bare function is taken too."""
    found: dict[str, Schema] = {}
    for tool in bounded(tools, MAX_TOOL_LIST):
        function = tool.get("function", tool)
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise ValueError(f"only tools of the type 'function' can be called, not {tool.get('type')!r:.60}")
        function = {key: value for key, value in function.items() if value is not None and key != "type"}
        if not isinstance(name := function.get("name"), str) or not re.fullmatch(TOOL_NAME, name):
            raise ValueError(f"a tool needs a name of up to 128 letters, digits and _.:/-, not {name!r:.60}")
        if name in found:
            raise ValueError(f"two tools are named '{name}'")
        function.setdefault("description", "")
        parameters = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise ValueError(f"the parameters of '{name}' must be the JSON schema of an object")
        checked_schema(parameters)
        found[name] = {"type": "function", "function": function}
    return list(found.values())


def for_decoding(schema: Schema) -> str:
    """A schema that allows no more than this one, and gives a small model fewer ways to go on for ever.

    There is no free white space, and an object that lists its properties gets no others unless it asks for them.
    """
    schema = json.loads(json.dumps(schema))
    parts = list(_parts(schema))
    # Where several schemas describe one object, each may leave properties to the others.
    combined = any(
        part.keys() & {"allOf", "oneOf"}
        or (part.keys() & {"anyOf", "$ref"} and part.keys() & {"properties", "required"})
        for part in parts
    )
    for part in parts:
        if part.get("format") not in _FORMATS:  # any other is only a remark
            part.pop("format", None)
        listed, required = part.get("properties"), part.get("required")
        if isinstance(listed, dict) and not combined and not part.keys() & _OPEN:
            names = map(str, required) if isinstance(required, list) else ()
            part["additionalProperties"] = any(name not in listed for name in names)
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return json.dumps(schema | {"x-guidance": style})
