"""Checkpoints of real shapes with random weights, written in little memory."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from olive_ext.checkpoints.describe import describe

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float16", "hidden_act": "silu"}
_LLAMA |= {"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "bos_token_id": 1, "eos_token_id": 2}
_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings"),
)
SHAPES = {
    "1.7B-8-layers": (2048, 8192, 8, 32, 32, 49152, 8192),  # SmolLM2
    "7B": (4096, 11008, 32, 32, 32, 32000, 4096),  # Llama 2
    "70B-3-layers": (8192, 28672, 3, 64, 8, 128256, 8192),  # Llama 3
    "70B-empty": (8192, 28672, 80, 64, 8, 128256, 8192),  # a sparse file, for the preflight
}
_SHARD_BYTES = 5 * 10**9


def _write_shard(path: Path, shapes: dict, noise: bytes | None) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * int(np.prod(shape))]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)) if noise else ():
            file.write(noise[: end - start])
        file.truncate(8 + len(text) + end)


def _write_tokenizer(folder: Path, vocab: int) -> None:
    """SmolLM2's, cut to the vocabulary. llama.cpp's converter knows a tokenizer by how it splits a test text."""
    source = Path(snapshot_download(REAL["135M"], allow_patterns=["tokenizer*"]))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    if vocab < 49152:
        from sentencepiece import sentencepiece_model_pb2 as spm

        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        model = tokenizer["model"]
        model["vocab"] = {token: index for token, index in model["vocab"].items() if index < vocab}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= model["vocab"].keys()]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        pieces = spm.ModelProto()
        for index, token in enumerate(model["vocab"]):
            pieces.pieces.add(piece=token, score=-index, type=2 if index == 0 else 1)
        (folder / "tokenizer.model").write_bytes(pieces.SerializeToString())


def checkpoint(name: str, work: Path) -> Path:
    """The local folder of a real or a synthetic model, made on first use."""
    if name in REAL:
        return Path(snapshot_download(REAL[name], allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    folder = work / name
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = _LLAMA | dict(zip(_KEYS, SHAPES[name], strict=True))
    shards, size = [{}], 0
    for tensor, shape in describe(config, name).weight_shapes().items():
        if size > _SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1][tensor], size = shape, size + 2 * np.prod(shape)
    noise = (0.02 * np.random.default_rng(0).standard_normal(2**24 + 43)).astype(np.float16).tobytes()
    homes = {}
    for index, shapes in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / file, shapes, None if name.endswith("empty") else noise)
        homes |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    _write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder
