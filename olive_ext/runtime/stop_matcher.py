"""Finds stop words in a text as it comes, and holds back what may yet become one."""

from bisect import bisect_left
from collections.abc import Sequence


def unfinished_from(text: str, words: Sequence[str]) -> int:
    """Where the longest end of the text starts that one of the sorted words begins with."""
    for start in range(max(len(text) - max(map(len, words), default=0), 0), len(text)):
        place = bisect_left(words, end := text[start:])
        if place < len(words) and words[place].startswith(end):
            return start
    return len(text)


class StopMatcher:
    def __init__(self, words: Sequence[str], keep: bool) -> None:
        self._words, self._keep = sorted(words), keep
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """The text that can be shown now."""
        text, self.held = self.held + text, ""
        found = [(start + len(word), start) for word in self._words if (start := text.find(word)) >= 0]
        if found:  # the word that is finished first, so that the result does not depend on where tokens end
            self.stopped = True
            return text[: min(found)[0 if self._keep else 1]]
        start = unfinished_from(text, self._words)
        self.held = text[start:]
        return text[:start]
