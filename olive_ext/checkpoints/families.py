"""The families that have a builder, each described by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.expert_families import EXPERT_FAMILIES, experts
from olive_ext.checkpoints.family import MLP, QKV, Family, defaults
from olive_ext.checkpoints.gemma4 import GEMMA4, GEMMA4_UNIFIED
from olive_ext.description import EXPERTS, Activation, GatedMlp, Mlp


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
    return isinstance(kinds, list) and all(kind in ("attention", "full_attention") for kind in kinds)


def _granite4_mlp(config: Config, _layer: int, activation: Activation) -> Mlp:
    shared = GatedMlp(config.need("shared_intermediate_size", PositiveInt), activation)
    return experts(config, activation, shared=shared) if config.need("num_experts", NonNegativeInt) else shared


def _ministral3_attention(config: Config) -> dict[str, Any]:
    newer, older = (config.get(key, dict[str, Any]) for key in ("rope_parameters", "rope_scaling"))
    settings = Config(older or newer or {}, {}, f"{config.name}, in its RoPE settings,")
    rate = settings.get("llama_4_scaling_beta", float)
    return {"query_growth": (rate, settings.need("original_max_position_embeddings", PositiveInt))} if rate else {}


def _smollm3_rotates(config: Config, layer: int) -> bool:
    interval, listed = config.need("no_rope_layer_interval", PositiveInt), config.get("no_rope_layers", list[int])
    if listed is not None and layer >= len(listed):
        raise config.wrong("has fewer entries in 'no_rope_layers' than layers")
    return bool((layer + 1) % interval if listed is None else listed[layer])


_ALL_BIASES = ("attention_bias", "mlp_bias")
_LLAMA = defaults(32000, 4096, 11008, 32, 32, 2048)
_QWEN = defaults(151936, 4096, 22016, 32, 32, 32768, num_key_value_heads=32, bos_token_id=None, eos_token_id=None)
_QWEN |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
_GEMMA2 = defaults(256000, 2304, 9216, 26, 8, 8192, num_key_value_heads=4, **_GEMMA)
_GEMMA2 |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}

_MISTRAL = Family(
    "mistral",
    defaults(32000, 4096, 14336, 32, 32, 131072, num_key_value_heads=8, sliding_window=4096),
    slides=lambda _config, _layer: True,
    bias_keys=(),
)

_GRANITE_MOE = Family(
    "granite",
    _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2},
    _granite,
    _granite_attention,
    mlp=lambda config, _layer, activation: experts(config, activation),
    keys={"num_local_experts": "num_experts"},
    spellings={
        "mlp.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        f"{EXPERTS}.gate_up_proj": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        f"{EXPERTS}.down_proj": ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    },
)
_OLMO2 = Family(
    "olmo",
    defaults(
        50304, 4096, 11008, 32, 32, 2048, rms_norm_eps=1e-5, bos_token_id=None, eos_token_id=50279, pad_token_id=1
    ),
    lambda _: {"input_norms": False, "output_norms": True},
    lambda _: {"norms": "whole"},
)

FAMILIES = {
    "llama": Family("llama", _LLAMA, bias_keys=_ALL_BIASES),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": replace(
        _MISTRAL,
        defaults=defaults(131072, 4096, 14336, 34, 32, 262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
        | {"pad_token_id": 11}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
            | {"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
        attention=_ministral3_attention,
        mixes_layers=False,
        inert=("llama_4_scaling_beta", "max_position_embeddings"),
    ),
    "qwen2": Family("qwen2", _QWEN, slides=_qwen_slides, always_biased=QKV, bias_keys=()),
    "qwen3": Family(
        "qwen3",
        _QWEN | {"head_dim": 128},
        attention=lambda _: {"norms": "head"},
        slides=_qwen_slides,
    ),
    "phi3": Family(
        "phi3",
        defaults(32064, 3072, 8192, 32, 32, 4096, rms_norm_eps=1e-5, eos_token_id=32000, pad_token_id=32000)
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
        defaults(256000, 3072, 24576, 28, 16, 8192, num_key_value_heads=16, hidden_act="gelu_pytorch_tanh", **_GEMMA),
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
        lambda config: {"scale": _gemma_scale(config), "norms": "head"},
        slides=lambda config, layer: bool((layer + 1) % config.need("sliding_window_pattern", PositiveInt)),
        scales_local_rope=False,
        activation_key="hidden_activation",
        inert=("hidden_act", "sliding_window_pattern", "attn_logit_softcapping"),
    ),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "olmo2": _OLMO2,
    "olmo3": replace(
        _OLMO2,
        defaults={**_OLMO2.defaults, "rope_theta": 5e5, "sliding_window": 4096},
        slides=lambda _config, layer: bool((layer + 1) % 4),
        scales_local_rope=False,
    ),
    "granitemoe": _GRANITE_MOE,
    "granite": Family("granite", _LLAMA, _granite, _granite_attention, bias_keys=_ALL_BIASES),
    "granitemoehybrid": replace(
        _GRANITE_MOE,
        defaults={**_GRANITE_MOE.defaults, "shared_intermediate_size": 1024},
        mlp=_granite4_mlp,
        rotates=lambda config, _layer: config.get("position_embedding_type", str) == "rope",
        covers=_only_attention,
        fused={"shared_mlp.input_linear": MLP[:2], "shared_mlp.output_linear": MLP[2:]},
    ),
    "smollm3": Family(
        "smollm3",
        defaults(128256, 2048, 11008, 36, 16, 32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
        | {"use_sliding_window": False, "no_rope_layer_interval": 4}
        | {"bos_token_id": 128000, "eos_token_id": 128001, "pad_token_id": 128004},
        slides=lambda config, layer: not _smollm3_rotates(config, layer),
        rotates=_smollm3_rotates,
        bias_keys=_ALL_BIASES,
    ),
    **EXPERT_FAMILIES,
}
