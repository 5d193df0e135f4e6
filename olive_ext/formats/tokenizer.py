"""Loads a tokenizer.json."""

import codecs
from typing import Any

from olive_ext.errors import OliveExtError


def load_tokenizer(content: bytes, name: str) -> Any:
    """It neither cuts nor pads a text, whatever the file says."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise OliveExtError(f"{name} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
