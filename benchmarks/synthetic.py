"""Checkpoints of real shapes with random weights, written in little memory."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from olive_ext.checkpoints.describe import describe

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
REAL["granite-moe"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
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
_QWEN = {"model_type": "qwen3_moe", "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 128}
_QWEN |= {"moe_intermediate_size": 1536, "norm_topk_prob": True, "max_position_embeddings": 40960, "rope_theta": 1e6}
_GPT_OSS = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
EXPERTS = {  # the keys that are left out have the family's defaults
    "qwen3-235B-2-layers": _QWEN | {"num_hidden_layers": 2},
    "qwen3-235B-empty": _QWEN | {"num_hidden_layers": 94},
    "gpt-oss-120b-2-layers": _GPT_OSS | {"num_hidden_layers": 2},
    "gpt-oss-120b-empty": _GPT_OSS,
}
_SHARD_BYTES = 5 * 10**9


def _as_published(shapes: dict, packed: bool) -> Iterator[tuple[str, tuple]]:
    """Qwen has a tensor for each expert. gpt-oss has them together, in MXFP4."""
    for name, shape in shapes.items():
        module, _, leaf = name.rpartition(".experts.")
        if not module:
            yield name if packed else name.replace("mlp.router", "mlp.gate"), shape
        elif not packed:
            yield from ((f"{module}.experts.{index}.{leaf}", shape[1:]) for index in range(shape[0]))
        elif not leaf.startswith("up_"):
            stem, rows = ("gate_up", 2 * shape[1]) if leaf.startswith("gate_") else ("down", shape[1])
            stem = f"{module}.experts.{stem}_proj"
            if leaf.endswith("bias"):
                yield f"{stem}_bias", (shape[0], rows)
            else:
                yield f"{stem}_blocks", (shape[0], rows, shape[2] // 32, 16)
                yield f"{stem}_scales", (shape[0], rows, shape[2] // 32)


def _nbytes(name: str, shape: tuple) -> int:
    return math.prod(shape) * (1 if name.endswith(("_blocks", "_scales")) else 2)


def _write_shard(path: Path, shapes: dict, noise: bytes | None) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        size = _nbytes(name, shape)
        dtype = "F16" if size > math.prod(shape) else "U8"
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)) if noise else ():
            file.write(noise[: end - start])
        file.truncate(8 + len(text) + end)
        for name, entry in header.items():
            if noise and name.endswith("_scales"):
                file.seek(8 + len(text) + entry["data_offsets"][0])
                file.write(bytes([120]) * math.prod(entry["shape"]))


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
    config = EXPERTS.get(name) or _LLAMA | dict(zip(_KEYS, SHAPES[name], strict=True))
    decoder = describe(config, name)
    shards, size = [{}], 0
    for tensor, shape in _as_published(decoder.weight_shapes(), "quantization_config" in config):
        if size > _SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1][tensor], size = shape, size + _nbytes(tensor, shape)
    noise = (0.02 * np.random.default_rng(0).standard_normal(2**24 + 43)).astype(np.float16).tobytes()
    homes = {}
    for index, shapes in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / file, shapes, None if name.endswith("empty") else noise)
        homes |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    _write_tokenizer(folder, decoder.vocab)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
