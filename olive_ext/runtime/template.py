"""A model's chat template, rendered as transformers renders it."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from olive_ext.common.documents import decode_text
from olive_ext.errors import OliveExtError
from olive_ext.runtime.folder import TEMPLATE, BuiltModel


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, tokens: Mapping[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(tokens, raise_exception=_refuse, strftime_now=time.strftime)
        # These tags mark the assistant's text for training, and render nothing themselves.
        source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", source)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise OliveExtError(f"The chat template has a mistake in line {error.lineno}: {error.message}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError) as error:
            raise OliveExtError(f"The model's chat template refuses these messages: {error}") from None


def find_template(folder: BuiltModel, settings: Mapping[str, Any], tokens: Mapping[str, Any]) -> Template | None:
    content = folder.texts.get(TEMPLATE)
    source = settings.get("chat_template") if content is None else decode_text(content, str(folder.path / TEMPLATE))
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry.get("name") == "default"), None)
    return Template(source, tokens) if source else None
