"""Texts to tokens, as sentence-transformers gives them to its transformer."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.formats.spec import EmbeddingSpec
from olive_ext.formats.tokenizer import load_tokenizer
from olive_ext.runtime.folder import TOKENIZER, BuiltModel

Text = str | Sequence[int]
_CHARACTERS_PER_TOKEN = 8
"""A long text is first tried with this many characters for each token that the model reads."""


class Encoded(NamedTuple):
    ids: np.ndarray
    truncated: bool
    prompt_length: int = 0
    """How many of the first tokens are the prompt's, with any that the tokenizer puts before it."""


class EmbeddingTokenizer:
    def __init__(self, folder: BuiltModel, settings: EmbeddingSpec) -> None:
        self._inner = load_tokenizer(folder.read_tokenizer(), str(folder.path / TOKENIZER))
        self._limit, self._vocab = settings.max_tokens, folder.spec.vocab or self._inner.get_vocab_size()
        self._room = max(self._limit - self._inner.num_special_tokens_to_add(False), 1)
        self._keeps_end = folder.config("tokenizer_config.json").get("truncation_side") == "left"
        if settings.lowercases:
            from tokenizers import normalizers

            steps = normalizers.Lowercase(), self._inner.normalizer
            self._inner.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def _from_texts(self, texts: Sequence[str], reach: int) -> list[Encoded]:
        parts = [text[-reach:] if self._keeps_end else text[:reach] for text in texts]
        try:
            encodings = self._inner.encode_batch_fast(parts, add_special_tokens=False)
        except TypeError:
            raise OliveExtError("A text is not valid Unicode: it holds half of a surrogate pair.") from None
        found = []
        for text, encoding in zip(texts, encodings, strict=True):
            if not (truncated := len(encoding) > self._room) and len(text) > reach:  # it began with few tokens
                found += self._from_texts([text], 4 * reach)
                continue
            encoding.truncate(self._room, direction="left" if self._keeps_end else "right")
            found.append(Encoded(np.array(self._inner.post_process(encoding).ids, np.int64), truncated))
        return found

    def _from_ids(self, ids: Sequence[int]) -> Encoded:
        if not isinstance(ids, list | tuple | np.ndarray) or not all(isinstance(token, Integral) for token in ids):
            raise OliveExtError("Give a list of texts, or a list of lists of token ids.")
        for token in (min(ids), max(ids)) if len(ids) else ():
            if not 0 <= token < self._vocab:
                raise OliveExtError(f"There is no token {token}: the model's ids run from 0 to {self._vocab - 1}.")
        return Encoded(np.array(ids[: self._limit], np.int64), len(ids) > self._limit)

    def _prompt_length(self, prompt: str) -> int:
        ids = self._from_texts([prompt], len(prompt))[0].ids.tolist() if prompt else []
        last = self._inner.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def encode(self, texts: Sequence[Text], prompt: str) -> list[Encoded]:
        """Token ids are taken as they are, without the prompt."""
        strings, length = [prompt + text for text in texts if isinstance(text, str)], self._prompt_length(prompt)
        encoded = (
            text._replace(prompt_length=length)
            for text in self._from_texts(strings, _CHARACTERS_PER_TOKEN * self._limit)
        )
        return [next(encoded) if isinstance(text, str) else self._from_ids(text) for text in texts]
