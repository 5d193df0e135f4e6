"""How far a model gets with one turn of a chat."""

from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from olive_ext.common.isolation import call_alone
from olive_ext.errors import OliveExtError
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.model import Model
from olive_ext.runtime.tokenizer import Tokenizer

_QUESTION = "Hello"
_TURN = [{"role": "user", "content": _QUESTION}]
_TOKENS, _TIMEOUT = 8, 3600


class Reach(IntEnum):
    nothing = 0
    prompt = 1
    """Its template renders the turn. A model that is too large for this machine gets no further."""
    answer = 2


def reach_of(record: Mapping[str, Any] | None) -> Reach:
    return Reach[(record or {}).get("chat", Reach.nothing.name)]


def answer(path: str) -> str:
    """On the devices that `chat` would choose, which end with the CPU."""
    found = Model(path).generate(_TURN, max_tokens=_TOKENS, temperature=0)
    return found.reasoning + found.text


def try_chat(path: Path) -> tuple[Reach, str]:
    """With the reason why it got no further."""
    reach = Reach.nothing
    try:
        if _QUESTION not in Tokenizer(read_folder(path)).require_template().render(_TURN):
            return reach, "Its chat template leaves out the user's message."
        reach = Reach.prompt
        if not call_alone(f"{__name__}:answer", path, timeout=_TIMEOUT):
            return reach, "Its answer is empty."
    except OliveExtError as error:
        return reach, str(error)
    return Reach.answer, ""
