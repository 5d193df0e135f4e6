"""A stock pass while it is being migrated. It keeps account of its options, so that none is lost unsaid."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from olive_ext.common.documents import describe_invalid
from olive_ext.errors import OliveExtError
from olive_ext.transforms.base import Transform
from olive_ext.workflow.config import flattened

STORAGE = tuple(name for name in Transform.model_fields if name not in ("max_memory", "threads"))
KEPT = "kept"


@dataclass
class StockPass:
    name: str
    type: str
    left: dict[str, Any]
    """The options that have no fate yet."""
    fate: str = ""
    fates: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, entry: Any) -> StockPass:
        options = flattened(entry, f"the pass '{name}'")
        return cls(name, str(options.pop("type", "")), options)

    @property
    def kind(self) -> str:
        """As Olive looks it up."""
        return self.type.rpartition(".")[2].lower()

    def take(self, option: str, fate: str, default: Any = None) -> Any:
        """Its value, or the stock pass's default, which is reported too if it has one."""
        value = self.left.pop(option, None)
        if value is None or value == "DEFAULT_VALUE":
            if default is not None:
                self.fates.append((f"{option} (unset, so {_shown(default)})", fate))
            return default
        self.fates.append((f"{option}: {_shown(value)}", fate))
        return value if default is None else self.typed(option, value, type(default))

    def typed(self, option: str, value: Any, kind: Any) -> Any:
        """As Olive reads it, which takes a number or a switch in quotes too."""
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise self.refusal(f"its '{option}' is {value!r}. {describe_invalid(error)}.") from None

    def peek(self, option: str, default: Any) -> Any:
        value = self.left.get(option)
        return default if value in (None, "DEFAULT_VALUE") else self.typed(option, value, type(default))

    def carry(self, *options: str) -> dict[str, Any]:
        """Those of the options that are set, or all that are left."""
        found = {option: self.take(option, KEPT) for option in options or list(self.left)}
        return {option: value for option, value in found.items() if value is not None}

    def refusal(self, reason: str) -> OliveExtError:
        return OliveExtError(f"The pass '{self.name}' ({self.type}) cannot be migrated: {reason}")

    def require_done(self) -> None:
        if self.left:
            raise self.refusal(f"nothing takes the place of its option '{next(iter(self.left))}'.")


def _shown(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
