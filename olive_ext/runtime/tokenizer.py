"""Text and conversations to tokens, and back."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from olive_ext.common.documents import decode_text
from olive_ext.errors import OliveExtError
from olive_ext.formats.template import Template, find_template, named_tokens
from olive_ext.formats.tokenizer import load_tokenizer
from olive_ext.runtime.folder import TEMPLATE, TOKENIZER, BuiltModel
from olive_ext.runtime.literal import LiteralEncoder

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, folder: BuiltModel) -> None:
        self._folder = folder
        self._inner = load_tokenizer(folder.read_tokenizer(), str(folder.path / TOKENIZER))
        added = self._inner.get_added_tokens_decoder().items()
        self.specials = {token.content: number for number, token in added if token.special}
        self._settings = folder.config("special_tokens_map.json") | folder.config("tokenizer_config.json")
        self.end_id: int | None = self.specials.get(named_tokens(self._settings).get("eos_token"))

    @cached_property
    def template(self) -> Template | None:
        content = self._folder.texts.get(TEMPLATE)
        text = None if content is None else decode_text(content, str(self._folder.path / TEMPLATE))
        return find_template(text, self._settings)

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's text, as it reads in the middle of a sentence."""
        lead = self.encode("a", plain=True)
        texts = self._inner.decode_batch([[*lead, token] for token in range(self._inner.get_vocab_size())])
        start = len(self.decode(lead))
        return [text[start:] for text in texts]

    def encode(self, text: str, *, plain: bool = False) -> list[int]:
        """`plain` leaves out the start token that the model puts before a text."""
        try:
            return self._inner.encode_batch_fast([text], add_special_tokens=not plain)[0].ids
        except TypeError:
            raise OliveExtError("The text is not valid Unicode: it holds half of a surrogate pair.") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens, skip_special_tokens=True)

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
        """A special token that a message spells out stays text, so that it cannot end the turn or start another.

        `variables` go to the template.
        """
        cut = secrets.token_hex(12)

        def defused(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: defused(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(defused, value))
            return self._inside_special.sub(rf"\g<0>{cut}", value) if isinstance(value, str) else value

        text = self.require_template().render(defused(list(messages)), **defused(variables))
        tokens = self.encode(text, plain=True)
        return self._literal.encode(text, cut) if cut in text else tokens
