"""Gemma 4, whose layers differ from each other in their heads, their caches and their widths."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.family import FULL, SLIDING, Family, defaults, read_activation
from olive_ext.description import Activation, GatedMlp, LayerEmbeddings, Mlp

_SIZES = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}


def _traits(config: Config) -> dict[str, Any]:
    config.get("use_bidirectional_attention", Literal["vision"])  # which leaves text causal
    return {
        "embedding_scale": config.need("hidden_size", int) ** 0.5,
        "output_norms": True,
        "layer_scalars": True,
        "logit_cap": config.get("final_logit_softcapping", PositiveFloat),
    }


def _with_layer_embeddings(config: Config) -> dict[str, Any]:
    if config.is_on("enable_moe_block"):
        raise config.wrong("sets 'enable_moe_block'. Gemma 4's GELU experts are not supported; its dense models are")
    if not (width := config.get("hidden_size_per_layer_input", NonNegativeInt)):
        return _traits(config)
    vocab = config.need("vocab_size_per_layer_input", PositiveInt)
    if vocab < config.need("vocab_size", PositiveInt):
        raise config.wrong("has a 'vocab_size_per_layer_input' below its 'vocab_size'")
    table = LayerEmbeddings(vocab, width, read_activation(config, "hidden_activation"))
    return _traits(config) | {"layer_embeddings": table}


def _own_caches(config: Config) -> int:
    """How many layers, from the first, have a cache."""
    return config.need("num_hidden_layers", PositiveInt) - config.get("num_kv_shared_layers", NonNegativeInt, 0)


def _attention(config: Config, types: Sequence[str], layer: int) -> dict[str, Any]:
    one_projection = config.is_on("attention_k_eq_v") and types[layer] == FULL
    fields: dict[str, Any] = {"keys_as_values": one_projection}
    listed = config.get("per_layer_config", dict[int, dict[Literal["head_dim", "num_key_value_heads"], PositiveInt]])
    if listed is not None:
        fields |= {_SIZES[key]: size for key, size in listed.get(layer, {}).items()}
    elif types[layer] == FULL:
        fields["head_size"] = config.need("global_head_dim", PositiveInt)
        if one_projection and (heads := config.get("num_global_key_value_heads", PositiveInt)):
            fields["kv_heads"] = heads
    if layer >= _own_caches(config):
        lenders = [index for index in range(_own_caches(config)) if types[index] == types[layer]]
        if not lenders:
            raise config.wrong(f"has so many 'num_kv_shared_layers' that no {types[layer]} layer has a cache")
        fields["cache_of"] = lenders[-1]
    return fields


def _mlp(config: Config, layer: int, activation: Activation) -> Mlp:
    doubled = config.is_on("use_double_wide_mlp") and layer >= _own_caches(config)
    return GatedMlp(config.need("intermediate_size", PositiveInt) * (2 if doubled else 1), activation)


_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
GEMMA4 = Family(
    "gemma3_text",  # which GenAI drives alike, and knew first
    defaults(262144, 2304, 9216, 30, 8, 131072, num_key_value_heads=4, head_dim=256, global_head_dim=512)
    | {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512, "rope_parameters": _ROPE}
    | {"tie_word_embeddings": True, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
    | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
    _with_layer_embeddings,
    lambda _: {"scale": 1.0, "norms": "head", "normalizes_values": True},
    mlp=_mlp,
    layer_attention=_attention,
    slides=lambda _config, layer: bool((layer + 1) % 6),
    ends_in_full=True,
    activation_key="hidden_activation",
)
GEMMA4_UNIFIED = replace(
    GEMMA4, defaults={**GEMMA4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024}, traits=_traits
)
