"""A small config for every family and feature."""


def rope(kind, **settings):
    return {"rope_scaling": {"rope_type": kind, **settings}}


def long_rope(pairs):
    factors = {"short_factor": [1 + 0.1 * i for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    return {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": 14}


TRAINED = {"original_max_position_embeddings": 16}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 5}
DENSE_GRANITE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
DENSE_GRANITE |= {"shared_intermediate_size": 80, "mamba_n_heads": 8, "attention_multiplier": 0.2}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
SHARED_CACHES = {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
SHARED_CACHES |= {"use_double_wide_mlp": True, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 32}
MINISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 4}
MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
QWEN35 = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN35 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}

CASES = {
    "llama": ("llama", {}),
    "llama-full-heads-tied": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "llama-biases-odd-sizes": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "vocab_size": 323}),
    "llama-narrow-heads": ("llama", {"head_dim": 12, "hidden_act": "gelu"}),
    "llama-linear": ("llama", {"rope_theta": 1e6} | rope("linear", factor=4.0)),
    "llama-dynamic": ("llama", {"max_position_embeddings": 8} | rope("dynamic", factor=4.0)),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=2.0, **TRAINED)),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 32}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "ministral": (
        "ministral",
        {"sliding_window": 5, "head_dim": 32, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2-window-off": ("qwen2", {"sliding_window": 5, "use_sliding_window": False, "max_window_layers": 0}),
    "qwen2-window": ("qwen2", {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=4.0, **TRAINED)),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "phi3": ("phi3", {"sliding_window": 7, "original_max_position_embeddings": 64}),
    "phi3-longrope": ("phi3", long_rope(8)),
    "phi4-partial-longrope": ("phi3", {"partial_rotary_factor": 0.75} | long_rope(6)),
    "phi4-partial": (
        "phi3",
        {"partial_rotary_factor": 0.5, "hidden_size": 128, "original_max_position_embeddings": 64},
    ),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2} | rope("linear", factor=8.0)),
    "granite": (
        "granite",
        {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1, "logits_scaling": 8.0},
    ),
    "granite4": ("granitemoehybrid", DENSE_GRANITE | {"position_embedding_type": "rope", "residual_multiplier": 0.5}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 5}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL3}),
    "olmo2": ("olmo2", {}),
    "olmo3": (
        "olmo3",
        {"sliding_window": 5, "layer_types": GEMMA4["layer_types"]} | rope("yarn", factor=4.0, **TRAINED),
    ),
    "gemma4": ("gemma4_text", GEMMA4 | SHARED_CACHES),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 5}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 32, "mlp_only_layers": [0], "norm_topk_prob": True}),
    "granite-moe": ("granitemoe", EXPERTS | {"residual_multiplier": 0.22, "attention_multiplier": 0.1}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"head_dim": 32, "sliding_window": 5} | rope("yarn", factor=4.0, **TRAINED)),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", QWEN_EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
}
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "lfm2", "lfm2-moe")
