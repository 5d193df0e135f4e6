"""What a family may change about Llama."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.description import Activation, GatedMlp, Mixer, Mlp

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION = (*QKV, "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
BIASES = {"attention_bias": ATTENTION, "mlp_bias": MLP, "conv_bias": ("conv.in_proj", "conv.conv", "conv.out_proj")}
FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}


def read_activation(config: Config, key: str, aliases: Mapping[str, str] | None = None) -> Activation:
    name = config.need(key, str)
    name = (aliases or {}).get(name, name)
    if name not in _ACTIVATIONS:
        raise config.wrong(f"has '{name}' for '{key}'; use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def dense_mlp(config: Config, _layer: int, activation: Activation) -> Mlp:
    return GatedMlp(config.need("intermediate_size", PositiveInt), activation)


@dataclass(frozen=True)
class Recurrence:
    """The mixer that a hybrid has beside attention."""

    layer_type: str
    read: Callable[[Config], Mixer]
    is_in: Callable[[Config, int], bool]
    """Whether a layer has it, where `layer_types` does not say."""


@dataclass(frozen=True)
class Family:
    genai_type: str
    defaults: Mapping[str, Any]
    """What transformers assumes for a key that config.json leaves out."""
    traits: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    """Fields of the `Decoder` that differ from Llama's."""
    attention: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    """Likewise for its `SelfAttention`."""
    mlp: Callable[[Config, int, Activation], Mlp] = dense_mlp
    recurrence: Recurrence | None = None
    layer_attention: Callable[[Config, Sequence[str], int], Mapping[str, Any]] = lambda _config, _types, _layer: {}
    """Fields of one layer's `SelfAttention`, given every layer's type."""
    slides: Callable[[Config, int], bool] | None = None
    """Whether a layer has the sliding window, where `layer_types` does not say."""
    rotates: Callable[[Config, int], bool] = lambda _config, _layer: True
    always_biased: tuple[str, ...] = ()
    bias_keys: tuple[str, ...] = ("attention_bias",)
    """Those of `BIASES` that it heeds."""
    mixes_layers: bool = True
    """Whether it heeds `layer_types`."""
    ends_in_full: bool = False
    """Whether the last layer has no window, whatever `layer_types` says."""
    scales_local_rope: bool = True
    """Whether `rope_scaling` applies to layers with a window too."""
    rotates_partly: bool = False
    covers: Callable[[Mapping[str, Any]], bool] = lambda _: True
    """Whether the builder has every kind of layer that a config calls for."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Its own names for settings, each with the usual one."""
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Parts of Llama's tensor names, each with what stands there in its layouts. The first that occurs is replaced."""
    interleaves_experts: bool = False
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Tensors that hold several projections, one below the other."""
    activation_key: str | None = "hidden_act"
    """None where the activation is always SiLU."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names of activations and RoPE types that mean another one in this family."""
    inert: tuple[str, ...] = ()
    """Keys that its published configs hold and transformers does not use."""

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A config, with its keys under their usual names."""
        usual = {key: value for key, value in values.items() if key not in self.keys}
        return usual | {key: values[own] for own, key in self.keys.items() if own in values}


def defaults(vocab: int, hidden: int, inner: int, layers: int, heads: int, context: int, **more: Any) -> Any:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    common = {"num_attention_heads": heads, "max_position_embeddings": context, "rms_norm_eps": 1e-6}
    return sizes | common | {"rope_theta": 10_000.0, "hidden_act": "silu", "bos_token_id": 1, "eos_token_id": 2} | more
