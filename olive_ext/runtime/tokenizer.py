"""Text and conversations to tokens, and back."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from olive_ext.common.documents import decode_text
from olive_ext.errors import OliveExtError
from olive_ext.formats.template import Template, find_template, named_tokens
from olive_ext.formats.tokenizer import load_tokenizer
from olive_ext.runtime.folder import TEMPLATE, TOKENIZER, BuiltModel
from olive_ext.runtime.literal import LiteralEncoder

Message = Mapping[str, Any]
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""The byte that each letter of a byte-level vocabulary stands for, which the library does not tell."""


class Tokenizer:
    def __init__(self, folder: BuiltModel) -> None:
        self._folder = folder
        self._inner = load_tokenizer(folder.read_tokenizer(), str(folder.path / TOKENIZER))
        added = self._inner.get_added_tokens_decoder().items()
        self.added = {token.content: number for number, token in added}
        self.specials = {token.content: number for number, token in added if token.special}
        self._special_ids = frozenset(self.specials.values())
        self.size: int = self._inner.get_vocab_size()
        self._settings = folder.config("special_tokens_map.json") | folder.config("tokenizer_config.json")
        self.end_id: int | None = self.specials.get(named_tokens(self._settings).get("eos_token"))

    @cached_property
    def _template_file(self) -> str | None:
        content = self._folder.texts.get(TEMPLATE)
        return None if content is None else decode_text(content, str(self._folder.path / TEMPLATE))

    @cached_property
    def template(self) -> Template | None:
        return find_template(self._template_file, self._settings)

    def describe(self) -> dict[str, Any]:
        """The named tokens and the template, under transformers' keys."""
        source = self._template_file or self._settings.get("chat_template")
        return {**named_tokens(self._settings), "chat_template": source}

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's text, as it reads in the middle of a sentence."""
        lead, start = self._lead
        return [text[start:] for text in self._inner.decode_batch([[*lead, token] for token in range(self.size)])]

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        lead = self.encode("a", plain=True)
        return lead, len(self.decode(lead))

    def bytes_of(self, token: int) -> bytes:
        """Of one token in the middle of a sentence. It may be special, or part of a character."""
        lead, start = self._lead
        text, name = self.decode([*lead, token], specials=True)[start:], self.name_of(token)
        if "\ufffd" not in text or "\ufffd" in name:
            return text.encode()
        byte = re.fullmatch("<0x(..)>", name)
        return bytes.fromhex(byte[1]) if byte else bytes(_BYTE_LEVEL.get(letter, ord("?")) for letter in name)

    def vocabulary(self) -> dict[str, int]:
        """Without the added tokens, which the sizes of one family may name differently."""
        added = set(self.added.values())
        return {name: token for name, token in self._inner.get_vocab(False).items() if token not in added}

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it; empty for an id that only pads the model's matrices."""
        return self._inner.id_to_token(token) or ""

    def is_silent(self, token: int) -> bool:
        """Whether `decode` leaves it out."""
        return token in self._special_ids or not self.name_of(token)

    def to_json(self) -> str:
        return self._inner.to_str()

    def encode(self, text: str, *, plain: bool = False) -> list[int]:
        """`plain` leaves out the start token that the model puts before a text."""
        try:
            return self._inner.encode_batch_fast([text], add_special_tokens=not plain)[0].ids
        except TypeError:
            raise OliveExtError("The text is not valid Unicode: it holds half of a surrogate pair.") from None

    def decode(self, tokens: Sequence[int], *, specials: bool = False) -> str:
        return self._inner.decode(tokens, skip_special_tokens=not specials)

    @cached_property
    def _inside_special(self) -> re.Pattern[str]:
        rests: dict[str, list[str]] = {}
        for name in self.specials:
            rests.setdefault(re.escape(name[0]), []).append(re.escape(name[1:]))
        return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")

    @cached_property
    def _literal(self) -> LiteralEncoder:
        return LiteralEncoder(self._inner)

    def require_template(self) -> Template:
        if self.template is None:
            raise OliveExtError(
                f"{self._folder.path} has no chat template, so it can only continue a text. "
                "Use a chat model, or put a chat_template.jinja there."
            )
        return self.template

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The messages as they are. `variables` go to the template."""
        template = self.require_template()
        return self.encode_rendered(lambda one, other: template.render(one, **other), list(messages), variables)[0]

    def encode_rendered(self, render: Callable[..., str], *values: Any) -> tuple[list[int], str]:
        """The tokens of what `render` makes of the values, and that text, in which their special tokens are broken.

        A special token that a value spells out stays text, so that it cannot end the turn or start another.
        """
        cut = secrets.token_hex(12)

        def defused(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {defused(key): defused(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(defused, value))
            return self._inside_special.sub(lambda first: first[0] + cut, value) if isinstance(value, str) else value

        text = render(*map(defused, values))
        tokens = self.encode(text, plain=True)
        return self._literal.encode(text, cut) if cut in text else tokens, text
