"""Turns tokens into text as they come: whole characters only, and nothing that may yet become a stop word."""

import re
from collections.abc import Sequence

from olive_ext.runtime.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 8


def any_of(words: Sequence[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(re.escape, sorted(words, key=len)))) if words else None


class Speller:
    """A token's text depends on those around it, so each is decoded together with the last ones that gave text."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._context: list[int] = []
        self._pending: list[int] = []
        self._known = 0
        """The characters of the context and the pending tokens that have been given out."""
        for count in range(1, min(len(before), _MOST_CONTEXT) + 1):
            if (text := self._decode(before[-count:])) and _UNFINISHED not in text:
                self._context, self._known = list(before[-count:]), len(text)
                break

    def peek(self, *tokens: int) -> str:
        """The text that these tokens would add, with a last character that may be unfinished."""
        return self._decode([*self._context, *self._pending, *tokens])[self._known :]

    def add(self, token: int) -> str:
        """A character that is never finished is never given out."""
        text = self.peek(token)
        whole = text.rstrip(_UNFINISHED)
        self._pending.append(token)
        if whole and whole == text:
            self._context, self._pending = self._pending, []
            self._known = len(self._decode(self._context))
        else:
            self._known += len(whole)
        return whole


class Stopper:
    def __init__(self, words: Sequence[str], keep: bool) -> None:
        self._words, self._keep = words, keep
        self._beginnings = {word[:end] for word in words for end in range(1, len(word))}
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """The text that can be shown now."""
        text, self.held = self.held + text, ""
        found = [(start + len(word), start) for word in self._words if (start := text.find(word)) >= 0]
        if found:  # the word that is finished first, so that the result does not depend on where tokens end
            self.stopped = True
            return text[: min(found)[0 if self._keep else 1]]
        start = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self.held = text[start:]
        return text[:start]
