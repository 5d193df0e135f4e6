"""Parameters of `generate` and `chat` that say what form an answer takes."""

import json
from contextlib import suppress
from typing import Annotated, Any

import typer

from olive_ext.errors import OliveExtError

MinP = Annotated[float | None, typer.Option(help="Leave out tokens that are less likely than this share of the best.")]
Thinking = Annotated[
    bool | None, typer.Option("--thinking/--no-thinking", help="For a model that can reason; else as it prefers.")
]
TemplateArgs = Annotated[
    list[str] | None, typer.Option("--template-arg", metavar="NAME=VALUE", help="For the template. May be repeated.")
]
JsonSchema = Annotated[
    str | None, typer.Option(metavar="JSON|FILE", help="Answer in JSON that fits this schema; {} allows any.")
]


def read_document(given: str, option: str, list_as: str | None = None) -> dict[str, Any]:
    """JSON itself, or the name of a file with it. A list is taken if `list_as` names a key for it."""
    from olive_ext.cli.prompts import read_file
    from olive_ext.common.documents import parse_json

    text, name = (given, option) if given.lstrip().startswith(("{", "[")) else (read_file(given), given)
    if list_as and text.lstrip().startswith("["):
        text = f'{{"{list_as}": {text}}}'
    return parse_json(text.encode(errors="replace"), name)


def _template_arg(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise OliveExtError(f"--template-arg takes NAME=VALUE, such as reasoning_effort=low, not '{text}'.")
    with suppress(ValueError):
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    return name, value


def answer_options_of(given: dict[str, Any]) -> dict[str, Any]:
    schema = given["json_schema"]
    return {
        "min_p": given["min_p"],
        "thinking": given["thinking"],
        "template_args": dict(map(_template_arg, given["template_args"] or ())),
        "json_schema": None if schema is None else read_document(schema, "--json-schema"),
    }
