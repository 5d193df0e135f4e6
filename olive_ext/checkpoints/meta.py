"""Meta's own Llama format: params.json and the tensor-parallel slices consolidated.NN.pth."""

import re
from typing import Any

from olive_ext.checkpoints.repository import Repository
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.description import EMBEDDING, HEAD
from olive_ext.errors import OliveExtError, some
from olive_ext.weights.layout import RowsInterleaved, joined
from olive_ext.weights.recipe import Recipe

# Each tensor's name in transformers, and the axis along which it is sliced.
_TENSORS = {
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}
_PARAMS = {"dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "rope_theta", "use_scaled_rope", "vocab_size"}
_PARAMS |= {"multiple_of", "ffn_dim_multiplier", "max_seq_len", "max_batch_size"}
_LLAMA3_VOCAB = 128_000


def is_meta(repository: Repository) -> bool:
    return "params.json" in repository.names and bool(_shards(repository))


def _shards(repository: Repository) -> list[str]:
    return [name for name in repository.names if re.fullmatch(r"consolidated\.\d+\.pth", name)]


def _config(params: dict[str, Any], vocab: int) -> dict[str, Any]:
    width, theta = params["dim"], params.get("rope_theta", 10_000.0)
    multiple = params.get("multiple_of", 256)
    inner = int((params.get("ffn_dim_multiplier") or 1) * int(8 * width / 3))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": -(-inner // multiple) * multiple,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads"),
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": theta,
    }
    # params.json does not say which release it is from. Each release has its own mix of vocabulary, theta and epsilon.
    if params.get("use_scaled_rope"):
        context = 131_072
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": 32.0 if width in (2048, 3072) else 8.0,  # Llama 3.2's two small models
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    elif vocab >= _LLAMA3_VOCAB:
        context = 8192
    else:
        context = 16_384 if theta > 10_000 else 2048 if params["norm_eps"] == 1e-6 else 4096
    if vocab >= _LLAMA3_VOCAB:
        config |= {"bos_token_id": 128_000, "eos_token_id": [128_001, 128_008, 128_009]}
    return config | {"max_position_embeddings": params.get("max_seq_len", context)}


def read_meta(repository: Repository) -> tuple[dict[str, Any], dict[str, Recipe]]:
    """The config and the tensors, as transformers would have them."""
    params = repository.json("params.json")
    if unknown := sorted(key for key, value in params.items() if key not in _PARAMS and value):
        raise OliveExtError(f"params.json in {repository.name} sets {some(unknown)}, which is not supported.")
    for key in ("dim", "n_layers", "n_heads", "norm_eps"):
        if not isinstance(params.get(key), int | float) or params[key] <= 0:
            raise OliveExtError(f"params.json in {repository.name} needs a positive number for '{key}'.")
    names = _shards(repository)
    shards = [read_torch_archive(repository.file(name)) for name in names]
    width = params["dim"]

    tensors: dict[str, Recipe] = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        if name.endswith("rope.freqs"):
            continue
        slices = [shard[name] for shard in shards if name in shard]
        if len(slices) < len(shards) or len({(part.shape, part.dtype) for part in slices}) > 1:
            raise OliveExtError(f"The shards in {repository.name} disagree about '{name}'. Download them again.")
        in_layer = re.fullmatch(r"layers\.(\d+)\.(.+)\.weight", name)
        if in_layer and in_layer[2] in _TENSORS:
            new_name, axis = _TENSORS[in_layer[2]]
            whole = slices[0] if axis is None else joined(slices, axis)
            if new_name.endswith("q_proj") and whole.height != width:
                raise OliveExtError(
                    f"{repository.name} has {some(names)}, but the model is cut into "
                    f"{width // slices[0].height} shards. Download the missing ones."
                )
            if new_name.endswith(("q_proj", "k_proj")):  # Meta rotates neighbours; transformers rotates halves
                whole = RowsInterleaved(whole, width // params["n_heads"])
            tensors[f"model.layers.{in_layer[1]}.{new_name}.weight"] = whole
        elif name == "tok_embeddings.weight":
            tensors[EMBEDDING] = joined(slices, 0 if slices[0].width == width else 1)
        elif name == "output.weight":
            tensors[HEAD] = joined(slices, 0)
        else:
            tensors["model.norm.weight" if name == "norm.weight" else name] = slices[0]
    if EMBEDDING not in tensors:
        raise OliveExtError(f"Tensor 'tok_embeddings.weight' is missing from {repository.name}.")
    tied = HEAD not in tensors or width in (2048, 3072)
    return _config(params, tensors[EMBEDDING].height) | {"tie_word_embeddings": tied}, tensors
