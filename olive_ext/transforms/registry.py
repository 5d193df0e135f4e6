"""The streaming transforms by pass type, and their options checked by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from olive_ext.common.documents import describe_invalid
from olive_ext.errors import OliveExtError, nearest
from olive_ext.transforms.base import Transform
from olive_ext.transforms.conversion import StreamingOnnxConversion
from olive_ext.transforms.merging import StreamingOptimumMerging
from olive_ext.transforms.optimization import StreamingOrtTransformersOptimization
from olive_ext.transforms.quantization import StreamingQuantization
from olive_ext.transforms.splitting import StreamingSplitModel

_KINDS: tuple[type[Transform], ...] = (
    StreamingOnnxConversion,
    StreamingOrtTransformersOptimization,
    StreamingOptimumMerging,
    StreamingQuantization,
    StreamingSplitModel,
)
TRANSFORMS = {kind.__name__.lower(): kind for kind in _KINDS}


def check_option_names(kind: type[Transform], options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in kind.cannot_honour:
            if value is not None:
                raise OliveExtError(f"{kind.__name__} cannot honour '{name}': {kind.cannot_honour[name]}. Remove it.")
        elif name not in kind.model_fields:
            raise OliveExtError(f"{kind.__name__} has no option '{name}'.{nearest(name, kind.model_fields)}")


def make_transform(kind: type[Transform], options: Mapping[str, Any]) -> Transform:
    check_option_names(kind, options)
    given = {name: value for name, value in options.items() if value is not None and value != "DEFAULT_VALUE"}
    try:
        return kind(**given)
    except ValidationError as error:
        raise OliveExtError(f"{kind.__name__} cannot honour {describe_invalid(error)}.") from None


@dataclass(frozen=True)
class Step:
    name: str
    type: str
    options: Mapping[str, Any]
    transform: Transform | None
    """None for a stock pass."""
