"""A decoder as data: all that the graph builder needs to know of a family."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of rotated features."""
    gain: float = 1.0
    limit: int | None = None
    """The length past which the frequencies change, to `long_frequencies` or by `dynamic_factor`."""
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float | None = None


Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class SelfAttention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None
    """How many positions a token attends to, itself included."""
    cap: float | None = None
    head_norms: bool = False
    """Whether queries and keys are normalized, head by head."""

    def weight_shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        norms: Shapes = {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk" if self.head_norms}
        return {**{f"self_attn.{name}_proj.weight": shape for name, shape in matrices.items()}, **norms}


@dataclass(frozen=True)
class GatedMlp:
    intermediate: int
    activation: Activation

    def weight_shapes(self, hidden: int) -> Shapes:
        wide = self.intermediate, hidden
        return {"mlp.gate_proj.weight": wide, "mlp.up_proj.weight": wide, "mlp.down_proj.weight": wide[::-1]}


@dataclass(frozen=True)
class Layer:
    """Another kind of mixer or MLP is a class of its own, with a method of the graph builder."""

    mixer: SelfAttention
    mlp: GatedMlp


@dataclass(frozen=True)
class Decoder:
    genai_type: str
    vocab: int
    hidden: int
    context: int
    layers: tuple[Layer, ...]
    epsilon: float
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    scales_given_embeddings: bool = False
    """Whether that scale also applies to embeddings that the caller gives."""
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    """Added to every norm's weights."""
    output_norms: bool = False
    """Whether the mixer's and the MLP's outputs are normalized too."""
    biased: frozenset[str] = frozenset()
    """The projections that have a bias."""

    def weight_shapes(self) -> Shapes:
        """Every tensor that the graph needs, under the names that transformers gives to Llama's."""
        norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if self.output_norms else [])]
        shapes: Shapes = {EMBEDDING: (self.vocab, self.hidden)}
        for index, layer in enumerate(self.layers):
            own = layer.mixer.weight_shapes(self.hidden) | layer.mlp.weight_shapes(self.hidden)
            own |= {f"{name}.bias": own[f"{name}.weight"][:1] for name in sorted(self.biased)}
            own |= {f"{name}_layernorm.weight": (self.hidden,) for name in norms}
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
        return shapes | {"model.norm.weight": (self.hidden,), HEAD: (self.vocab, self.hidden)}


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
