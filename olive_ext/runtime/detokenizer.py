"""Turns tokens into text as they come, in whole characters only."""

from collections.abc import Sequence

from olive_ext.runtime.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 8
_MOST_PENDING, _CHARACTER = 16, 4
"""In tokens. A character has four bytes at most."""


class Detokenizer:
    """A token's text depends on those around it, so each is decoded together with the last ones that gave text."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode, self._is_silent = tokenizer.decode, tokenizer.is_silent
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
        if self._is_silent(token):
            return ""
        text = self.peek(token)
        whole = text.rstrip(_UNFINISHED)
        self._pending.append(token)
        if whole and whole == text:
            self._context, self._pending = self._pending, []
            self._known = len(self._decode(self._context))
        elif len(self._pending) < _MOST_PENDING:
            self._known += len(whole)
        else:  # only the last character can still change, so the tokens before it need not be decoded again
            whole = text.removesuffix(_UNFINISHED)
            self._context, self._pending = [], self._pending[-_CHARACTER:]
            self._known = len(self._decode(self._pending)) - (len(text) - len(whole))
        return whole
