"""The families whose layers are mixtures of experts, or recurrent."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.family import MLP, Family, Recurrence, defaults, dense_mlp, read_activation
from olive_ext.description import (
    EXPERTS,
    Activation,
    DeltaNet,
    GatedMlp,
    MixtureOfExperts,
    Mlp,
    ShortConv,
    SigmoidRouting,
)

MAX_EXPERTS = 4096
_EXPERT_KEYS = {"num_local_experts": "num_experts"}


def experts(config: Config, activation: Activation, width_key: str = "intermediate_size", **more: Any) -> Mlp:
    count, chosen = (config.need(key, PositiveInt) for key in ("num_experts", "num_experts_per_tok"))
    if count > MAX_EXPERTS:
        raise config.wrong(f"has {count} experts in a layer; the limit is {MAX_EXPERTS}")
    if chosen > count:
        raise config.wrong(f"has {chosen} for 'num_experts_per_tok', and only {count} experts")
    if activation != "silu":
        raise config.wrong("has experts with a 'hidden_act' other than 'silu', which ONNX Runtime cannot run")
    return MixtureOfExperts(count, chosen, config.need(width_key, PositiveInt), **more)


def _qwen3_mlp(config: Config, layer: int, activation: Activation) -> Mlp:
    dense, step = config.get("mlp_only_layers", list[int], []), config.need("decoder_sparse_step", PositiveInt)
    if layer in dense or (layer + 1) % step or not config.need("num_experts", NonNegativeInt):
        return dense_mlp(config, layer, activation)
    return experts(config, activation, "moe_intermediate_size", normalized=config.is_on("norm_topk_prob"))


def _gpt_oss_mlp(config: Config, _layer: int, activation: Activation) -> Mlp:
    alpha, limit = (config.need(f"swiglu_{key}", PositiveFloat) for key in ("alpha", "limit"))
    return experts(config, activation, alpha=alpha, beta=1.0, limit=limit)


def _qwen35_mlp(config: Config, _layer: int, activation: Activation) -> Mlp:
    shared = GatedMlp(config.need("shared_expert_intermediate_size", PositiveInt), activation)
    return experts(config, activation, "moe_intermediate_size", shared=shared, gates_shared=True)


def _taps(config: Config, key: str) -> int:
    if (taps := config.need(key, PositiveInt)) < 2:
        raise config.wrong(f"has 1 for '{key}'; a convolution needs at least 2")
    return taps


def _delta_net(config: Config) -> DeltaNet:
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    key_heads, value_heads, key_size, value_size = (config.need(f"linear_{key}", PositiveInt) for key in keys)
    if value_heads % key_heads:
        raise config.wrong(f"has {value_heads} 'linear_num_value_heads', which its {key_heads} key heads do not divide")
    if read_activation(config, "hidden_act") != "silu":
        raise config.wrong("has delta nets with a 'hidden_act' other than 'silu', which ONNX Runtime cannot run")
    return DeltaNet(key_heads, value_heads, key_size, value_size, _taps(config, "linear_conv_kernel_dim"))


def _lfm2_convolves(config: Config, layer: int) -> bool:
    return layer not in config.get("full_attn_idxs", list[int], [layer])


def _lfm2_mlp(config: Config, _layer: int, activation: Activation) -> Mlp:
    width = config.need("intermediate_size", PositiveInt)
    if config.is_on("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if factor := config.get("block_ffn_dim_multiplier", PositiveFloat):
            multiple = config.need("block_multiple_of", PositiveInt)
            width = -(-int(factor * width) // multiple) * multiple
    return GatedMlp(width, activation)


def _lfm2_moe_mlp(config: Config, layer: int, activation: Activation) -> Mlp:
    if layer < config.need("num_dense_layers", NonNegativeInt):
        return dense_mlp(config, layer, activation)
    routing = SigmoidRouting(config.get("routed_scaling_factor", PositiveFloat, 1.0), config.is_on("use_expert_bias"))
    normalized = config.is_on("norm_topk_prob")
    return experts(config, activation, "moe_intermediate_size", normalized=normalized, sigmoid=routing)


_NO_ENDS = {"bos_token_id": None, "eos_token_id": None}
_QWEN35 = Family(
    "qwen3_5_text",
    defaults(248320, 4096, 12288, 32, 16, 32768, num_key_value_heads=4, head_dim=256, **_NO_ENDS)
    | {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"full_attention_interval": 4, "partial_rotary_factor": 0.25},
    lambda _: {"norm_offset": 1.0},
    lambda _: {"norms": "head", "gated": True},
    recurrence=Recurrence(
        "linear_attention",
        _delta_net,
        lambda config, layer: bool((layer + 1) % config.need("full_attention_interval", PositiveInt)),
    ),
    rotates_partly=True,
    # Text has the same position on each of the three axes that images use.
    inert=("mrope_section", "mrope_interleaved"),
)
_LFM2 = Family(
    "lfm2",
    defaults(65536, 2560, 12288, 32, 32, 128000, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
    | {"tie_word_embeddings": True, "pad_token_id": 0, "conv_L_cache": 3}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    attention=lambda _: {"norms": "head"},
    mlp=_lfm2_mlp,
    recurrence=Recurrence("conv", lambda config: ShortConv(_taps(config, "conv_L_cache")), _lfm2_convolves),
    bias_keys=("conv_bias",),
    keys={"norm_eps": "rms_norm_eps", "block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    spellings={
        "model.norm": ("model.embedding_norm",),
        "input_layernorm": ("operator_norm",),
        "post_attention_layernorm": ("ffn_norm",),
        "o_proj": ("out_proj",),
        "q_norm": ("q_layernorm",),
        "k_norm": ("k_layernorm",),
        **{ours: (f"feed_forward.{own}",) for ours, own in zip(MLP, ("w1", "w3", "w2"), strict=True)},
    },
    activation_key=None,
)

EXPERT_FAMILIES = {
    "mixtral": Family(
        "mistral",
        defaults(32000, 4096, 14336, 32, 32, 131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
        | {"num_experts": 8, "num_experts_per_tok": 2},
        mlp=lambda config, _layer, activation: experts(config, activation),
        slides=lambda _config, _layer: True,
        bias_keys=(),
        mixes_layers=False,
        keys=_EXPERT_KEYS,
        spellings={
            "mlp.router": ("block_sparse_moe.gate", "mlp.gate"),
            EXPERTS: ("block_sparse_moe.experts", EXPERTS),
        },
    ),
    "qwen3_moe": Family(
        "qwen3",
        defaults(151936, 2048, 6144, 24, 32, 32768, num_key_value_heads=4, **_NO_ENDS)
        | {"use_sliding_window": False, "sliding_window": 4096, "decoder_sparse_step": 1}
        | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
        attention=lambda _: {"norms": "head"},
        mlp=_qwen3_mlp,
        slides=lambda _config, _layer: True,
        mixes_layers=False,
        keys=_EXPERT_KEYS,
        spellings={"mlp.router": ("mlp.gate",)},
    ),
    "gpt_oss": Family(
        "gptoss",
        defaults(201088, 2880, 2880, 36, 64, 131072, num_key_value_heads=8, head_dim=64, **_NO_ENDS)
        | {"rms_norm_eps": 1e-5, "rope_theta": 150_000.0, "sliding_window": 128, "attention_bias": True}
        | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"original_max_position_embeddings": 4096}
        },
        attention=lambda _: {"sinks": True},
        mlp=_gpt_oss_mlp,
        slides=lambda _config, layer: layer % 2 == 0,
        always_biased=("mlp.router", *(name.replace("mlp", EXPERTS) for name in MLP)),
        keys=_EXPERT_KEYS,
        interleaves_experts=True,
        activation_key=None,
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(
        _QWEN35,
        genai_type="qwen3_5_moe_text",
        defaults={**_QWEN35.defaults, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"num_experts": 256, "num_experts_per_tok": 8},
        mlp=_qwen35_mlp,
        spellings={"mlp.router": ("mlp.gate",)},
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        defaults={**_LFM2.defaults, "hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792}
        | {"num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4}
        | {"use_expert_bias": True, "norm_topk_prob": True},
        mlp=_lfm2_moe_mlp,
        keys={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
        spellings={**_LFM2.spellings, "mlp.router": ("feed_forward.gate",), "mlp.expert": ("feed_forward.expert",)},
    ),
}
