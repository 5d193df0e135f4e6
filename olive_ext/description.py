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


@dataclass(frozen=True)
class Layer:
    rope: Rope | None
    window: int | None
    """How many positions a token attends to, itself included."""


@dataclass(frozen=True)
class Decoder:
    genai_type: str
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    layers: tuple[Layer, ...]
    epsilon: float
    activation: Activation
    attention_scale: float
    attention_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    scales_given_embeddings: bool = False
    """Whether that scale also applies to embeddings that the caller gives."""
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    """Added to every norm's weights."""
    head_norms: bool = False
    """Whether queries and keys are normalized, head by head."""
    output_norms: bool = False
    """Whether attention's and the MLP's outputs are normalized too."""
    biased: frozenset[str] = frozenset()
    """The projections that have a bias."""

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each projection of a layer, with its numbers of outputs and inputs."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the graph needs, under the names that transformers gives to Llama's."""
        layer: dict[str, tuple[int, ...]] = {}
        for name, shape in self.projections().items():
            layer[f"{name}.weight"] = shape
            if name in self.biased:
                layer[f"{name}.bias"] = shape[:1]
        norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if self.output_norms else [])]
        layer |= {f"{name}_layernorm.weight": (self.hidden,) for name in norms}
        if self.head_norms:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        shapes = {f"model.layers.{i}.{name}": shape for i in range(len(self.layers)) for name, shape in layer.items()}
        table = (self.vocab, self.hidden)
        return {EMBEDDING: table, **shapes, "model.norm.weight": (self.hidden,), HEAD: table}


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
