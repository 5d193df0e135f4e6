"""Parts an answer into text, reasoning and tool calls as it comes. The result does not depend on where tokens end."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from olive_ext.runtime.call_formats import HARMONY, CallFormat, ToolCall
from olive_ext.runtime.call_reading import read_calls
from olive_ext.runtime.schemas import TOOL_NAME, Schema
from olive_ext.runtime.stop_matcher import unfinished_from

_BARE = ('{"name"', '[{"name"', '{"type":"function"', "functools[")
"""How calls begin that have no opener, without white space."""


class Piece(NamedTuple):
    """What one token released, which may be nothing."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Layout:
    """What an answer to one prompt may look like."""

    thought: tuple[str, str]
    """What opens and closes reasoning."""
    start: Literal["fresh", "reasoning", "text"]
    may_think: bool
    format: CallFormat
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    """Of the tools that may be called."""
    one_call: bool = False
    bare_calls: bool = True
    wrappers: tuple[str, ...] = ()
    """Tags around the text, which are left out."""
    markers: Mapping[int, str] = field(default_factory=dict)
    """The special tokens that the parser has to see."""


class AnswerParser:
    """Each state is a method that returns whether another should look at the text that is still held."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._held, self._last = layout, "", False
        self._state: Callable[[], bool] = getattr(self, f"_{layout.start}")
        self._trim = layout.start == "reasoning"
        self._searched = 0
        self._piece = Piece()
        self.done = False
        """Whether the one call that was allowed has been made."""

    def add(self, text: str, *, last: bool = False) -> Piece:
        self._held, self._last, self._piece = self._held + text, last, Piece()
        while not self.done:
            self._held = self._held.lstrip() if self._trim else self._held
            self._trim &= not self._held
            if not self._state():
                break
        return self._piece

    def _enter(self, state: Callable[[], bool], *, trim: bool = False) -> bool:
        self._state, self._trim, self._searched = state, self._trim or trim, 0
        return True

    def _give(self, text: str = "", reasoning: str = "", calls: list[ToolCall] | None = None) -> None:
        calls, old = (calls or [])[: 1 if self._layout.one_call else None], self._piece
        self._piece = Piece(old.text + text, old.reasoning + reasoning, (*old.calls, *calls))
        self.done = self._layout.one_call and bool(calls)

    def _until(self, *markers: str) -> tuple[str, str]:
        """Takes the text before the first marker, and that marker. White space before a marker goes with it."""
        held = self._held
        if found := [(place, marker) for marker in markers if (place := held.find(marker)) >= 0]:
            place, marker = min(found)
            self._held = held[place + len(marker) :]
            return held[:place].rstrip(), marker
        safe = held if self._last or not markers else held[: unfinished_from(held, sorted(markers))].rstrip()
        self._held = held[len(safe) :]
        return safe, ""

    def _fresh(self) -> bool:
        opener, held = self._layout.thought[0], self._held.lstrip()
        if held.startswith(opener):
            self._held = held[len(opener) :]
            return self._enter(self._reasoning, trim=True)
        return (self._last or not opener.startswith(held)) and self._enter(self._opening)

    def _reasoning(self) -> bool:
        text, closed = self._until(self._layout.thought[1])
        self._give(reasoning=text)
        return bool(closed) and self._enter(self._opening, trim=True)

    def _opening(self) -> bool:
        layout, squeezed = self._layout, "".join(self._held[:256].split())
        if layout.schemas and layout.bare_calls:
            if not self._last and any(start.startswith(squeezed[: len(start)]) for start in _BARE):
                return False
            calls = read_calls(self._held, layout.schemas) if squeezed.startswith(_BARE) else []
            if calls and all(call.name in layout.schemas for call in calls):
                self._held = ""
                self._give(calls=calls)
        return self._enter(self._text)

    def _text(self) -> bool:
        layout = self._layout
        opener = layout.format.opener if layout.schemas else ""
        text, marker = self._until(*filter(None, (opener, *layout.wrappers)))
        self._give(text)
        return bool(marker) and self._enter(self._call if marker == opener else self._text, trim=marker != opener)

    def _call(self) -> bool:
        """A closer may stand inside an argument. What is no call in the end is given as text, so nothing is lost."""
        layout, held, closer = self._layout, self._held, self._layout.format.closer
        while closer and (place := held.find(closer, self._searched)) >= 0:
            self._searched = place + 1
            if calls := read_calls(held[:place], layout.schemas):
                self._held = held[place + len(closer) :]
                self._give(calls=calls)
                return self._enter(self._text, trim=True)
        self._searched = max(self._searched, len(held) - len(closer))
        if self._last:
            calls = read_calls(held, layout.schemas)
            self._give("" if calls else layout.format.opener + held, calls=calls)
        return False


class HarmonyParser(AnswerParser):
    """gpt-oss answers in messages, each with a header that names a channel and perhaps a function."""

    _END = "<|end|>"
    _function = ""

    def _fresh(self) -> bool:
        header, found, body = self._held.partition("<|message|>")
        if not found:
            if self._last and "<|" not in header:
                self._give(header)
            return False
        function, self._held = re.search(rf"to=(?:functions\.)?({TOOL_NAME})", header), body
        if function:
            self._function = function[1]
            return self._enter(self._call)
        return self._enter(self._reasoning if "<|channel|>analysis" in header else self._text)

    def _reasoning(self) -> bool:
        text, closed = self._until(self._END)
        self._give(reasoning=text)
        return bool(closed) and self._enter(self._fresh)

    def _text(self) -> bool:
        text, closed = self._until(self._END)
        self._give(text)
        return bool(closed) and self._enter(self._fresh)

    def _call(self) -> bool:
        if self._last:
            calls = read_calls(self._function + self._held, {}) if self._layout.schemas else []
            self._give("" if calls else self._held, calls=calls)
        return False


def parser_for(layout: Layout) -> AnswerParser:
    return (HarmonyParser if layout.format is HARMONY else AnswerParser)(layout)
