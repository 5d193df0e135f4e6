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
    norms: Literal["head", "whole"] | None = None
    """How queries and keys are normalized."""
    normalizes_values: bool = False
    keys_as_values: bool = False
    """Whether one projection gives both."""
    cache_of: int | None = None
    """The earlier layer whose keys and values it reads, having none of its own."""
    sinks: bool = False
    """Whether each head has a learned score that takes a share of the softmax."""
    gated: bool = False
    """Whether a sigmoid gate multiplies its result."""
    query_growth: tuple[float, int] | None = None
    """Queries are multiplied by 1 + rate * log(1 + position // period), for this rate and period."""

    def weight_shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        widths = {"q": queries * (2 if self.gated else 1)}
        if self.cache_of is None:
            widths |= dict.fromkeys("k" if self.keys_as_values else "kv", keys)
        shapes: Shapes = {f"{name}_proj.weight": (width, hidden) for name, width in widths.items()}
        shapes["o_proj.weight"] = hidden, queries
        for name, width in (("q", queries), ("k", keys)):
            if self.norms and name in widths:
                shapes[f"{name}_norm.weight"] = (self.head_size if self.norms == "head" else width,)
        return _within("self_attn", shapes | ({"sinks": (self.heads,)} if self.sinks else {}))


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net after a short convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def weight_shapes(self, hidden: int) -> Shapes:
        values = self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + values
        widths = {"qkv": channels, "z": values, "b": self.value_heads, "a": self.value_heads}
        shapes: Shapes = {f"in_proj_{name}.weight": (width, hidden) for name, width in widths.items()}
        shapes |= {"conv1d.weight": (channels, 1, self.taps), "A_log": (self.value_heads,)}
        shapes |= {"dt_bias": (self.value_heads,), "norm.weight": (self.value_size,)}
        return _within("linear_attn", shapes | {"out_proj.weight": (hidden, values)})


@dataclass(frozen=True)
class ShortConv:
    """A short convolution between two gates."""

    taps: int

    def weight_shapes(self, hidden: int) -> Shapes:
        matrices: Shapes = {"in_proj.weight": (3 * hidden, hidden), "out_proj.weight": (hidden, hidden)}
        return _within("conv", matrices | {"conv.weight": (hidden, 1, self.taps)})


@dataclass(frozen=True)
class GatedMlp:
    intermediate: int
    activation: Activation

    def weight_shapes(self, hidden: int, module: str = "mlp") -> Shapes:
        wide = self.intermediate, hidden
        return _within(module, {"gate_proj.weight": wide, "up_proj.weight": wide, "down_proj.weight": wide[::-1]})


@dataclass(frozen=True)
class SigmoidRouting:
    """An expert's share is the sigmoid of its score, times `scale`."""

    scale: float
    has_bias: bool
    """Whether a bias sways which experts are chosen, though not their shares."""


@dataclass(frozen=True)
class MixtureOfExperts:
    """Each token goes through the `chosen` experts that a router likes best. Their activation is SwiGLU."""

    count: int
    chosen: int
    intermediate: int
    normalized: bool = True
    """Whether the chosen experts' shares are made to add up to 1."""
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    """An expert computes gate * sigmoid(alpha * gate) * (up + beta), with both clipped to the limit."""
    shared: GatedMlp | None = None
    """An expert for every token."""
    gates_shared: bool = False
    sigmoid: SigmoidRouting | None = None
    """Without it, the shares are the scores' softmax."""

    def weight_shapes(self, hidden: int) -> Shapes:
        one = GatedMlp(self.intermediate, "silu").weight_shapes(hidden, EXPERTS)
        shapes: Shapes = {"mlp.router.weight": (self.count, hidden)}
        shapes |= {name: (self.count, *shape) for name, shape in one.items()}
        shapes |= self.shared.weight_shapes(hidden, "mlp.shared_expert") if self.shared else {}
        shapes |= {"mlp.expert_bias": (self.count,)} if self.sigmoid and self.sigmoid.has_bias else {}
        return shapes | ({"mlp.shared_expert_gate.weight": (1, hidden)} if self.gates_shared else {})


Mixer = SelfAttention | DeltaNet | ShortConv
Mlp = GatedMlp | MixtureOfExperts


@dataclass(frozen=True)
class Layer:
    """Another kind of mixer or MLP is a class here, and a function in graph/mixers.py or graph/mlps.py."""

    mixer: Mixer
    mlp: Mlp


@dataclass(frozen=True)
class LayerEmbeddings:
    """A token has a small embedding for each layer, which that layer gates and adds after its MLP."""

    vocab: int
    width: int
    activation: Activation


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
    """Added to the norms' weights."""
    input_norms: bool = True
    """Whether the mixer's and the MLP's inputs are normalized."""
    output_norms: bool = False
    """Likewise for their outputs."""
    layer_embeddings: LayerEmbeddings | None = None
    layer_scalars: bool = False
    """Whether each layer multiplies the stream by a learned number."""
    biased: frozenset[str] = frozenset()
    """The modules that have a bias."""

    @property
    def attentions(self) -> list[SelfAttention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, SelfAttention)]

    @property
    def norms(self) -> tuple[tuple[str | None, str | None], ...]:
        """The modules before and after the mixer, and before and after the MLP."""
        if not self.output_norms:
            return ("input_layernorm", None), ("post_attention_layernorm", None)
        before = ("input_layernorm", "pre_feedforward_layernorm") if self.input_norms else (None, None)
        return tuple(zip(before, ("post_attention_layernorm", "post_feedforward_layernorm"), strict=True))

    def weight_shapes(self) -> Shapes:
        """Every tensor that the graph needs, under the names that transformers gives to Llama's."""
        shapes: Shapes = {EMBEDDING: (self.vocab, self.hidden)}
        common: Shapes = {f"{name}.weight": (self.hidden,) for pair in self.norms for name in pair if name}
        common |= {"layer_scalar": (1,)} if self.layer_scalars else {}
        if own_table := self.layer_embeddings:
            width, total = own_table.width, own_table.width * len(self.layers)
            shapes["model.embed_tokens_per_layer.weight"] = own_table.vocab, total
            shapes["model.per_layer_model_projection.weight"] = total, self.hidden
            shapes["model.per_layer_projection_norm.weight"] = (width,)
            common["per_layer_input_gate.weight"] = width, self.hidden
            common["per_layer_projection.weight"] = self.hidden, width
            common["post_per_layer_input_norm.weight"] = (self.hidden,)
        for index, layer in enumerate(self.layers):
            own = layer.mixer.weight_shapes(self.hidden) | layer.mlp.weight_shapes(self.hidden)
            for name in sorted(self.biased):
                if shape := own.get(f"{name}.weight"):
                    own[f"{name}.bias"] = shape[: 2 if name.startswith(EXPERTS) else 1]
            shapes |= _within(f"model.layers.{index}", own | common)
        return shapes | {"model.norm.weight": (self.hidden,), HEAD: (self.vocab, self.hidden)}


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXPERTS = "mlp.experts"
"""The module whose tensors hold a matrix or a bias for each expert."""
