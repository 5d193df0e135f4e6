"""A model's chat template, rendered as transformers renders it."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from olive_ext.errors import OliveExtError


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

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**usual, **variables, "messages": messages})
        except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise OliveExtError(f"The model's chat template refuses these messages: {error}") from None


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`eos_token` and its like, from a tokenizer's settings."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def find_template(text: str | None, settings: Mapping[str, Any]) -> Template | None:
    """`text` is that of chat_template.jinja, which comes before a template in the tokenizer's settings."""
    source = settings.get("chat_template") if text is None else text
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    if source and not isinstance(source, str):
        raise OliveExtError("The tokenizer's 'chat_template' is neither a text nor a list of named templates.")
    return Template(source, named_tokens(settings)) if source else None
