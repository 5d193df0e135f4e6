"""Keeps words out of a text, however they are spelled in tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from olive_ext.runtime.tokenizer import Tokenizer


class BadWords:
    """No regular expression is used, since `re` would keep each request's for good."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        self._words, self._tokenizer = words, tokenizer
        self._reach, self._tail = max(map(len, words)), ""
        self.specials = [tokenizer.specials[word] for word in words if word in tokenizer.specials]

    def add(self, text: str) -> None:
        self._tail = (self._tail + text)[-self._reach :]

    def completed_by(self, text: str) -> bool:
        text = self._tail + text
        return any(word in text for word in self._words)

    @cached_property
    def _inside(self) -> np.ndarray:
        return np.array([any(word in text for word in self._words) for text in self._tokenizer.spellings])

    def completing_tokens(self) -> np.ndarray:
        tail = self._tail
        rests = tuple({word[at:] for word in self._words for at in range(1, len(word)) if tail.endswith(word[:at])})
        return np.flatnonzero(self._inside | [text.startswith(rests) for text in self._tokenizer.spellings])
