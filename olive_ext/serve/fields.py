"""What every kind of request shares: a field that cannot be honoured is refused by name."""

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from olive_ext.common.documents import describe_invalid
from olive_ext.errors import OliveExtError, nearest

_MOST_FIELDS = 256


class BadField(OliveExtError):
    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields of the protocol that are accepted only with the values at which they ask for nothing."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known: dict[str, Any] = {}
        for name, value in given.items():
            if name in cls.model_fields:
                known |= {} if value is None else {name: value}
            elif value is not None and value not in cls.idle.get(name, ()):
                only = f" It can only be {cls.idle[name][0]!r}." if cls.idle.get(name) else ""
                hint = only if name in cls.idle else nearest(name[:80], cls.model_fields)
                raise BadField(f"This server cannot honour the field '{name:.80}'.{hint}", name[:80])
        try:
            return cls(**known)
        except ValidationError as error:
            field = next(map(str, error.errors()[0]["loc"]), None)
            raise BadField(f"Cannot honour {describe_invalid(error):.600}.", field) from None


class OpenAiFields(Fields):
    """Applications send fields meant for other servers, which vLLM and llama.cpp pass over. So those are dropped,
    and named in the log. One that is nearly ours is a typing error, and is refused."""

    aliases: ClassVar[dict[str, str]] = {}
    inert: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority", "cache_salt"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    """Fields that change no answer."""

    model: str | None = None
    _dropped: list[str]

    @property
    def dropped(self) -> list[str]:
        return self._dropped

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if len(given) > _MOST_FIELDS:
            raise BadField(f"The request has more than {_MOST_FIELDS} fields, the limit.", None)
        given = {name: value for name, value in given.items() if value is not None and name not in cls.inert}
        named = {name: value for name, value in given.items() if name not in cls.aliases}
        named |= {cls.aliases[name]: value for name, value in given.items() if name in cls.aliases}
        ours = [*cls.model_fields, *cls.idle]
        dropped = [
            name for name in named if name not in ours and not difflib.get_close_matches(name[:80], ours, 1, 0.88)
        ]
        fields = super().of({name: value for name, value in named.items() if name not in dropped})
        fields._dropped = dropped
        return fields
