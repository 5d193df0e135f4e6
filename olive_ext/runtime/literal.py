"""Encodes a text in which some spellings of special tokens are only text."""

import secrets
from typing import Any

import tokenizers


class LiteralEncoder:
    """Encoding such a text in pieces would not do, since SentencePiece puts a space before each.

    So a copy of the tokenizer takes every special token for text, and has an alias for each that is meant as a token.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._original, self._copy = tokenizer, tokenizers.Tokenizer.from_str(tokenizer.to_str())
        self._copy.encode_special_tokens = True
        specials = {number: token for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        secret = secrets.token_hex(12)
        self._names = {number: token.content for number, token in specials.items()}
        self._aliases = {number: f"<{secret}:{number}>" for number in specials}
        self._copy.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[number], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for number, token in specials.items()
            ]
        )
        self._meant = {self._copy.token_to_id(alias): number for number, alias in self._aliases.items()}

    def _place(self, number: int, text: str, span: tuple[int, int]) -> int:
        """Where `text` spells the special token; -1 for another token, or one that stands for unknown text."""
        return text.find(self._names[number], *span) if number in self._names else -1

    def encode(self, text: str, cut: str) -> list[int]:
        """`cut` stands inside each spelling that is text, and is left out."""
        found, pieces, done = self._original.encode(text, add_special_tokens=False), [], 0
        for number, span in zip(found.ids, found.offsets, strict=True):
            if (start := self._place(number, text, span)) >= 0:
                pieces += [text[done:start], self._aliases[number]]
                done = start + len(self._names[number])
        text = "".join([*pieces, text[done:]]).replace(cut, "")
        found, tokens = self._copy.encode(text, add_special_tokens=False), []
        for number, span in zip(found.ids, found.offsets, strict=True):
            if self._place(number, text, span) >= 0:  # a unigram model has special tokens among its pieces
                tokens += [piece.id for letter in self._names[number] for piece in self._copy.model.tokenize(letter)]
            else:
                tokens.append(self._meant.get(number, number))
        return tokens
