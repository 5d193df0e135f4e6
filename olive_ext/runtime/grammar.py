"""Writes the grammar of a whole answer, in llguidance's Lark: reasoning, then text of some form or tool calls."""

import json
import re
from collections.abc import Mapping

from olive_ext.errors import OliveExtError
from olive_ext.runtime.answer_parser import Layout
from olive_ext.runtime.call_formats import HARMONY
from olive_ext.runtime.options import Options
from olive_ext.runtime.schemas import for_decoding

_ANY = "/(?s:.*)/"
_FINAL = "<|channel|>final<|message|>"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    def __init__(self, options: Options, specials: Mapping[str, int]) -> None:
        self._options, self._specials = options, specials
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(specials, key=len, reverse=True))) or '(?!)'})")
        self.rules: list[str] = []
        self.others: list[dict[str, str]] = []

    def _rule(self, name: str, body: str, attribute: str = "") -> str:
        name += str(len(self.rules))
        self.rules.append(f"{name}{attribute}: {body}")
        return name

    def _literal(self, text: str) -> str:
        parts = filter(None, self._special.split(text))
        return " ".join(f"<[{self._specials[part]}]>" if part in self._specials else _quoted(part) for part in parts)

    def _without(self, marker: str) -> str:
        return self._rule("TEXT", f"{_ANY} & ~({_ANY} {_quoted(marker)} {_ANY})")

    def _through(self, marker: str) -> str:
        """Any text, up to and with the first such marker."""
        if token := self._special.match(marker):
            return f"{self._without(token[0])} {self._literal(marker)}"
        return self._rule("through", f"{_ANY} {_quoted(marker)}", "[lazy]")

    def form(self) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        options = self._options
        if options.json_schema is not None:
            return self._rule("answer", f"%json {for_decoding(options.json_schema)}")
        if options.regex is not None:
            return self._rule("ANSWER", f"/{regex_to_lark(options.regex)}/")
        if options.choices is not None:
            return self._rule("ANSWER", " | ".join(map(_quoted, options.choices)))
        try:
            self.others.append({"name": "answer", "lark_grammar": gbnf_to_lark.any_to_lark(options.grammar or "")})
        except Exception as error:  # the converter raises plain ones
            raise OliveExtError(f"The grammar is neither GBNF nor Lark: {error!s:.300}") from None
        return "@answer"

    def _calls(self, layout: Layout) -> str:
        """What follows the opener."""
        form, options, calls = layout.format, self._options, []
        offered, forced = options.offered, options.forced
        for name in forced or offered:
            schema = layout.schemas[name] if forced or offered[name].get("strict") else {}
            arguments = self._rule("arguments", f"%json {for_decoding(schema | {'type': 'object'})}")
            calls.append(f"{self._literal(form.head.replace('NAME', name))} {arguments} {self._literal(form.tail)}")
        call = self._rule("call", " | ".join(calls))
        more = "" if layout.one_call or form.between is None else f"({self._literal(form.between)} {call})*"
        return self._rule(
            "calls", f"{self._literal(form.first)} {call} {more} {self._literal(form.last + form.closer)}"
        )

    def _after_reasoning(self, layout: Layout) -> str:
        options, opener, is_harmony = self._options, layout.format.opener, layout.format is HARMONY
        lead = self._literal(_FINAL) if is_harmony and layout.start != "text" else ""
        if not layout.schemas:
            return f"{lead} {self.form()}"
        rest = self._calls(layout)
        calls = f"{self._literal(opener)} {rest}"
        if options.forced:
            return calls
        if options.has_form or is_harmony:
            return f"{calls} | {lead} {self.form() if options.has_form else _ANY}"
        if not opener:
            return calls + r" | /[^{\[\s](?s:.*)/"
        if self._special.match(opener):
            return f"{self._without(opener)} ({calls})?"
        return f"{self._without(opener)} | {self._through(opener)} {rest}"

    def chat(self, layout: Layout) -> str:
        (opener, closer), body = layout.thought, self._after_reasoning(layout)
        is_free = not self._options.is_fixed and layout.format.opener
        thought = self._through(closer) + ("" if is_free or layout.format is HARMONY else r" /\n{1,2}/?")
        if layout.start == "reasoning":
            return f"{thought} ({body})"
        if layout.start == "fresh" and layout.may_think:
            return f"({self._literal(opener)} {thought})? ({body})"
        return body


def grammar_of(options: Options, layout: Layout | None, specials: Mapping[str, int]) -> str:
    """`specials` are the tokens that llguidance does not take for text."""
    writer = _Writer(options, specials)
    start = writer.chat(layout) if layout else writer.form()
    return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *writer.rules])}, *writer.others]})
