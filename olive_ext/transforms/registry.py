"""The streaming transforms by pass type, and their options checked by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from olive_ext.transforms.base import Transform
from olive_ext.transforms.conversion import StreamingOnnxConversion
from olive_ext.transforms.embedding import StreamingEmbeddingBuilder
from olive_ext.transforms.merging import StreamingOptimumMerging
from olive_ext.transforms.model_builder import StreamingModelBuilder
from olive_ext.transforms.optimization import StreamingOrtTransformersOptimization
from olive_ext.transforms.quantization import StreamingQuantization
from olive_ext.transforms.splitting import StreamingSplitModel

_WITH_TWINS: tuple[type[Transform], ...] = (
    StreamingOnnxConversion,
    StreamingOrtTransformersOptimization,
    StreamingOptimumMerging,
    StreamingQuantization,
    StreamingSplitModel,
    StreamingModelBuilder,
)
_KINDS: tuple[type[Transform], ...] = (*_WITH_TWINS, StreamingEmbeddingBuilder)
TRANSFORMS = {kind.__name__.lower(): kind for kind in _KINDS}
TWINS = {kind.twin_of.lower(): kind.__name__ for kind in _WITH_TWINS}
"""By the stock pass's type, in lower case."""


@dataclass(frozen=True)
class Step:
    name: str
    type: str
    options: Mapping[str, Any]
    transform: Transform | None
    """None for a stock pass."""
