"""Drafts from the text so far: what followed the last time that it ended as it does now."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count

_LONGEST = 16
"""Longer matches count as this long."""
_COPY, _NEARBY, _RESUMED = 6, 12, 2
"""Where a match of `_COPY` tokens broke off, one within `_NEARBY` counts as `_RESUMED` tokens longer."""
_SHORTEST = 1, 2, 3, 4, 6, 8, _LONGEST
_USUAL = 0.12, 0.28, 0.38, 0.6, 0.7, 0.85, 0.94
"""For matches from each of those lengths on, how often the next token is the same too."""
_PRIOR_WEIGHT, _MEMORY = 6, 0.97


class Chances:
    """How often each kind of guess has been right of late. Each starts from its usual share."""

    def __init__(self, usual: Sequence[float]) -> None:
        self._right, self._tried = [share * _PRIOR_WEIGHT for share in usual], [float(_PRIOR_WEIGHT)] * len(usual)

    def __getitem__(self, kind: int) -> float:
        return self._right[kind] / self._tried[kind]

    def note(self, kind: int, right: bool) -> None:
        self._right[kind] = _MEMORY * self._right[kind] + right
        self._tried[kind] = _MEMORY * self._tried[kind] + 1


def _kind(length: int) -> int:
    return bisect_right(_SHORTEST, length) - 1


def _letters(tokens: Sequence[int]) -> str:
    """A character for each token, since Python searches strings quickly."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class Lookup:
    """It guesses every token, drafted or not, and so learns how far this answer copies."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = _letters(prompt)
        self._chances = Chances(_USUAL)
        self._source = self._length = 0
        """The `_length` tokens before `_source` equal the text's last."""
        self._left = 0
        """Where the last long match ended."""
        self._replaced: dict[str, str] = {}
        """The tokens for which a copy had another and went on, as with a name that is changed."""
        self._replacement: dict[str, str] = {}
        """The newest, which counts if the next token is as expected."""

    def _search(self) -> None:
        text, self._length = self._text, 0
        end = len(text) - 1
        while self._length < _LONGEST and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length
        if self._left and self._length:
            ending = text[-min(self._length, _RESUMED) :]
            if (start := text.find(ending, self._left, min(self._left + _NEARBY, len(text) - 1))) >= 0:
                self._source, self._length = start + len(ending), len(ending) + _RESUMED

    def _follow(self, letter: str) -> None:
        original = self._text[self._source] if self._length else ""
        right = letter == self._replaced.get(original, original)
        if self._length:
            self._chances.note(_kind(self._length), right)
        self._text += letter
        if right:
            self._source, self._length = self._source + 1, self._length + 1
        elif self._length >= _COPY:  # most likely one token was replaced, and the copy goes on
            self._left, self._source, self._length = self._source, self._source + 1, _RESUMED + 1
            self._replacement = {original: letter}
            return
        else:
            self._replacement = {}
            self._search()
        self._replaced |= self._replacement

    def follow(self, sequence: Sequence[int]) -> None:
        for letter in _letters(sequence[len(self._text) :]):
            self._follow(letter)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with its chance if those before it are right."""
        period = len(self._text) - self._source
        for index in count() if self._length else ():
            letter = self._text[self._source + index % period]
            yield ord(self._replaced.get(letter, letter)), self._chances[_kind(self._length + index)]
