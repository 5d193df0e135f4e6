"""Finds stop words in a text as it comes, and holds back what may yet become one."""

import re
from collections.abc import Sequence


def any_of(words: Sequence[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(re.escape, sorted(words, key=len)))) if words else None


class StopMatcher:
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
