"""An embedding model as data: an encoder of BERT's kind, and the layers that make one vector of a text's tokens."""

from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def _affine(module: str, *shape: int) -> Shapes:
    return {f"{module}.weight": shape, f"{module}.bias": shape[:1]}


@dataclass(frozen=True)
class Encoder:
    vocab: int
    hidden: int
    heads: int
    intermediate: int
    depth: int
    activation: str
    epsilon: float
    positions: int
    segments: int
    padding_id: int | None
    """If positions are counted on from this id, and skip that token, as in RoBERTa."""
    buckets: int
    """Of the distances between tokens, if attention has a bias for each, as in MPNet."""

    @property
    def context(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def weight_shapes(self) -> Shapes:
        """Every tensor that the graph needs, under the names that transformers gives to BERT's."""
        hidden, inner = self.hidden, self.intermediate
        tables = {"word": self.vocab, "position": self.positions, "token_type": self.segments}
        shapes: Shapes = {f"embeddings.{name}_embeddings.weight": (n, hidden) for name, n in tables.items() if n}
        shapes |= _affine("embeddings.LayerNorm", hidden)
        shapes |= {RELATIVE_BIAS: (self.buckets, self.heads)} if self.buckets else {}
        modules = {
            **{f"attention.{name}": (hidden, hidden) for name in ("self.query", "self.key", "self.value")},
            "attention.output.dense": (hidden, hidden),
            "attention.output.LayerNorm": (hidden,),
            "intermediate.dense": (inner, hidden),
            "output.dense": (hidden, inner),
            "output.LayerNorm": (hidden,),
        }
        for index in range(self.depth):
            for module, shape in modules.items():
                shapes |= _affine(f"encoder.layer.{index}.{module}", *shape)
        return shapes


@dataclass(frozen=True)
class Pooling:
    modes: tuple[PoolingMode, ...]
    """Their results are joined."""
    includes_prompt: bool


@dataclass(frozen=True)
class VectorLayer:
    """One that follows the pooling."""

    name: str
    width: int
    """Of its result."""

    def weight_shapes(self) -> Shapes:
        return {}


@dataclass(frozen=True)
class Normalize(VectorLayer):
    pass


@dataclass(frozen=True)
class LayerNorm(VectorLayer):
    def weight_shapes(self) -> Shapes:
        return _affine(f"{self.name}.norm", self.width)


@dataclass(frozen=True)
class Dense(VectorLayer):
    inputs: int
    activation: str | None
    biased: bool
    residual: bool

    def weight_shapes(self) -> Shapes:
        matrices = ["linear", *(["residual"] if self.residual and self.inputs != self.width else [])]
        shapes: Shapes = {f"{self.name}.{name}.weight": (self.width, self.inputs) for name in matrices}
        return shapes | ({f"{self.name}.linear.bias": (self.width,)} if self.biased else {})


RELATIVE_BIAS = "encoder.relative_attention_bias.weight"
