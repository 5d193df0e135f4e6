"""The families that have a builder, each described by how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION = (*QKV, "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
BIASES = {"attention_bias": ATTENTION, "mlp_bias": MLP}


@dataclass(frozen=True)
class Family:
    genai_type: str
    defaults: Mapping[str, Any]
    """What transformers assumes for a key that config.json leaves out."""
    traits: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    """Fields of the `Decoder` that differ from Llama's."""
    attention: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    """Likewise for its `SelfAttention`."""
    slides: Callable[[Config, int], bool] | None = None
    """Whether a layer has the sliding window, where `layer_types` does not say."""
    rotates: Callable[[Config, int], bool] = lambda _config, _layer: True
    always_biased: tuple[str, ...] = ()
    bias_keys: tuple[str, ...] = ("attention_bias",)
    """Those of `BIASES` that it heeds."""
    mixes_layers: bool = True
    """Whether it heeds `layer_types`."""
    rotates_partly: bool = False
    covers: Callable[[Mapping[str, Any]], bool] = lambda _: True
    """Whether the builder has every kind of layer that a config calls for."""
    intermediate_key: str = "intermediate_size"
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Tensors that hold several projections, one below the other."""
    activation_key: str = "hidden_act"
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names of activations and RoPE types that mean another one in this family."""
    inert: tuple[str, ...] = ()
    """Keys that its published configs hold and transformers does not use."""


def _defaults(vocab: int, hidden: int, inner: int, layers: int, heads: int, context: int, **more: Any) -> Any:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    common = {"num_attention_heads": heads, "max_position_embeddings": context, "rms_norm_eps": 1e-6}
    return sizes | common | {"rope_theta": 10_000.0, "hidden_act": "silu", "bos_token_id": 1, "eos_token_id": 2} | more


def _qwen_slides(config: Config, layer: int) -> bool:
    return layer >= config.need("max_window_layers", int)


def _gemma(config: Config) -> dict[str, Any]:
    return {"norm_offset": 1.0, "embedding_scale": config.need("hidden_size", int) ** 0.5}


def _gemma2(config: Config) -> dict[str, Any]:
    return _gemma(config) | {"output_norms": True, "logit_cap": config.get("final_logit_softcapping", PositiveFloat)}


def _gemma_scale(config: Config) -> float:
    return config.need("query_pre_attn_scalar", PositiveFloat) ** -0.5


def _granite(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": config.get("embedding_multiplier", float, 1.0),
        "scales_given_embeddings": True,
        "residual_scale": config.get("residual_multiplier", float, 1.0),
        "logit_scale": 1 / config.get("logits_scaling", PositiveFloat, 1.0),
    }


def _granite_attention(config: Config) -> dict[str, Any]:
    return {"scale": config.get("attention_multiplier", PositiveFloat, 1.0)}


def _only_attention(values: Mapping[str, Any]) -> bool:
    kinds = values.get("layer_types")
    attends = isinstance(kinds, list) and all(kind in ("attention", "full_attention") for kind in kinds)
    return attends and values.get("num_local_experts") == 0


def _smollm3_rotates(config: Config, layer: int) -> bool:
    interval, listed = config.need("no_rope_layer_interval", PositiveInt), config.get("no_rope_layers", list[int])
    if listed is not None and layer >= len(listed):
        raise config.wrong("has fewer entries in 'no_rope_layers' than layers")
    return bool((layer + 1) % interval if listed is None else listed[layer])


_LLAMA = _defaults(32000, 4096, 11008, 32, 32, 2048)
_QWEN = _defaults(151936, 4096, 22016, 32, 32, 32768, num_key_value_heads=32, bos_token_id=None, eos_token_id=None)
_QWEN |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
_GEMMA2 = _defaults(256000, 2304, 9216, 26, 8, 8192, num_key_value_heads=4, **_GEMMA)
_GEMMA2 |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}

_MISTRAL = Family(
    "mistral",
    _defaults(32000, 4096, 14336, 32, 32, 131072, num_key_value_heads=8, sliding_window=4096),
    slides=lambda _config, _layer: True,
    bias_keys=(),
)

FAMILIES = {
    "llama": Family("llama", _LLAMA, bias_keys=tuple(BIASES)),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family("qwen2", _QWEN, slides=_qwen_slides, always_biased=QKV, bias_keys=()),
    "qwen3": Family(
        "qwen3",
        _QWEN | {"head_dim": 128},
        attention=lambda _: {"head_norms": True},
        slides=_qwen_slides,
    ),
    "phi3": Family(
        "phi3",
        _defaults(32064, 3072, 8192, 32, 32, 4096, rms_norm_eps=1e-5, eos_token_id=32000, pad_token_id=32000)
        | {"original_max_position_embeddings": 4096},
        slides=lambda _config, _layer: True,
        bias_keys=(),
        mixes_layers=False,
        rotates_partly=True,
        fused={"self_attn.qkv_proj": QKV, "mlp.gate_up_proj": MLP[:2]},
        aliases={"su": "longrope", "yarn": "longrope"},
        inert=("full_attn_mod", "interpolate_factor"),
    ),
    "gemma": Family(
        "gemma",
        _defaults(256000, 3072, 24576, 28, 16, 8192, num_key_value_heads=16, hidden_act="gelu_pytorch_tanh", **_GEMMA),
        _gemma,
        aliases={"gelu": "gelu_pytorch_tanh"},  # the first release's config names the wrong one
        inert=("hidden_activation",),
    ),
    "gemma2": Family(
        "gemma2",
        _GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _gemma2,
        lambda config: {"scale": _gemma_scale(config), "cap": config.get("attn_logit_softcapping", PositiveFloat)},
        slides=lambda _config, layer: layer % 2 == 0,
        activation_key="hidden_activation",
        inert=("hidden_act", "sliding_window_size"),
    ),
    "gemma3_text": Family(
        "gemma3_text",
        _GEMMA2
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _gemma2,
        lambda config: {"scale": _gemma_scale(config), "head_norms": True},
        slides=lambda config, layer: bool((layer + 1) % config.need("sliding_window_pattern", PositiveInt)),
        activation_key="hidden_activation",
        inert=("hidden_act", "sliding_window_pattern", "attn_logit_softcapping"),
    ),
    "granite": Family("granite", _LLAMA, _granite, _granite_attention, bias_keys=tuple(BIASES)),
    "granitemoehybrid": Family(
        "granite",
        _LLAMA | {"shared_intermediate_size": 1024},
        _granite,
        _granite_attention,
        rotates=lambda config, _layer: config.get("position_embedding_type", str) == "rope",
        covers=_only_attention,
        intermediate_key="shared_intermediate_size",
        fused={"shared_mlp.input_linear": MLP[:2], "shared_mlp.output_linear": MLP[2:]},
    ),
    "smollm3": Family(
        "smollm3",
        _defaults(128256, 2048, 11008, 36, 16, 32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
        | {"use_sliding_window": False, "no_rope_layer_interval": 4}
        | {"bos_token_id": 128000, "eos_token_id": 128001, "pad_token_id": 128004},
        slides=lambda config, layer: not _smollm3_rotates(config, layer),
        rotates=_smollm3_rotates,
        bias_keys=tuple(BIASES),
    ),
}
