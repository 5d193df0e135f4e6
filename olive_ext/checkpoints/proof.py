"""Tries a tokenizer and its chat template as the runtime will use them, and finds the tokens that end an answer."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from olive_ext.errors import OliveExtError, some
from olive_ext.formats.template import Template, find_template
from olive_ext.formats.tokenizer import load_tokenizer

_REPLY = "Reply 2718"
_SYSTEM, _QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _REPLY}


def _opening(template: Template) -> tuple[list[dict[str, str]], str]:
    """The shortest conversation that the template takes, and its text."""
    with suppress(OliveExtError):
        return [_QUESTION], template.render([_QUESTION])
    return [_SYSTEM, _QUESTION], template.render([_SYSTEM, _QUESTION])


def _turn_end(template: Template, opening: list[dict[str, str]], added: Mapping[str, int]) -> int | None:
    """The added token that follows an answer. Some templates write it only once another turn comes."""
    for rest in ([_ANSWER], [_ANSWER, _QUESTION]):
        with suppress(OliveExtError):
            _, found, after = template.render([*opening, *rest], add_generation_prompt=False).rpartition(_REPLY)
            if found and (after := after.lstrip()):
                names = [name for name in added if name.strip() and after.startswith(name)]
                return added[max(names, key=len)] if names else None
    return None


def proved_ends(
    content: bytes,
    name: str,
    settings: Mapping[str, Any],
    template_text: str | None,
    declared: Iterable[str],
    vocab: int | None,
) -> list[int]:
    """The ids of the `declared` end tokens and of the template's. Raises unless a prompt would reach the model."""
    tokenizer = load_tokenizer(content, name)
    added = tokenizer.get_added_tokens_decoder()
    ends = [tokenizer.token_to_id(token) for token in declared]
    # A special token may lie past the vocabulary, as Gemma 3's for images does, so long as no prompt has it.
    needed = [number for number, token in added.items() if not token.special]
    needed += [tokenizer.get_vocab_size(with_added_tokens=False) - 1, *tokenizer.encode("").ids]
    try:
        if template := find_template(template_text, settings):
            opening, prompt = _opening(template)
            if not prompt.strip():
                raise OliveExtError("The chat template gives no text for a message.")
            needed += tokenizer.encode(prompt).ids
            ends.append(_turn_end(template, opening, {token.content: number for number, token in added.items()}))
    except OliveExtError as error:
        raise OliveExtError(f"{str(error).rstrip('.')}. Mend or remove the template beside {name}.") from None
    if vocab and (beyond := sorted({number for number in needed if number >= vocab})):
        tokens = some((f"{tokenizer.id_to_token(number)!r} ({number})" for number in beyond), 3)
        raise OliveExtError(
            f"{name} has tokens that the model's {vocab} embeddings ('vocab_size') lack, such as {tokens}. "
            "Use the tokenizer that came with the weights."
        )
    return [end for end in ends if end is not None and (not vocab or end < vocab)]
