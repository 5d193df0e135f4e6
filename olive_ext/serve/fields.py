"""What every kind of request shares: a field that cannot be honoured is refused by name."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from olive_ext.common.documents import describe_invalid
from olive_ext.errors import OliveExtError, nearest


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
                only = f" It can only be {cls.idle[name][0]!r}." if name in cls.idle else ""
                hint = only or nearest(name[:80], cls.model_fields)
                raise BadField(f"This server cannot honour the field '{name:.80}'.{hint}", name[:80])
        try:
            return cls(**known)
        except ValidationError as error:
            raise BadField(f"Cannot honour {describe_invalid(error):.600}.", str(error.errors()[0]["loc"][0])) from None
