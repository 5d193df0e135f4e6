"""What a checkpoint or an ONNX model is, from its headers."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.locations import open_repository
from olive_ext.checkpoints.repository import files_used
from olive_ext.checkpoints.safetensors import read_safetensors
from olive_ext.checkpoints.shards import has_weights
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.graph.check import provider_faults
from olive_ext.providers.table import PROVIDERS
from olive_ext.transforms.source import source_at
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.compare import Comparer
from olive_ext.weights.recipe import Recipe

_SIZES = (
    *("model_type", "architectures", "num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "max_position_embeddings"),
)
_READERS = {".safetensors": read_safetensors, ".bin": read_torch_archive, ".pth": read_torch_archive}


def _tensors(recipes: Iterable[Recipe]) -> dict[str, Any]:
    distinct = set(recipes)
    types = Counter(recipe.dtype.name for recipe in distinct)
    return {"tensors": len(distinct), "parameters": sum(recipe.size for recipe in distinct), "types": dict(types)}


def _graph(model: ir.Model) -> dict[str, Any]:
    def signature(values: Iterable[ir.Value]) -> list[str]:
        return [f"{v.name}: {str(v.dtype).lower()}{v.shape or ''}" for v in values if not v.is_initializer()]

    weights: Counter[str] = Counter()
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        weights[str(value.dtype).lower()] += value.const_value.nbytes if value.const_value is not None else 0
    return {
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": signature(model.graph.inputs),
        "outputs": signature(model.graph.outputs),
        "operators": dict(Counter(node.op_type for node in model.graph.all_nodes()).most_common()),
        "weight_bytes": dict(weights.most_common()),
        "provider_faults": {name: provider_faults(model, provider) for name, provider in PROVIDERS.items()},
    }


def summarize(location: str) -> dict[str, Any]:
    path = Path(location).expanduser()
    if path.is_file() and path.suffix in _READERS:
        blob = LocalFile(path)
        return {"kind": "tensors", "size_bytes": blob.size, **_tensors(_READERS[path.suffix](blob).values())}
    on_hub = not path.exists() and path.suffix != ".onnx"
    source = source_at(location, prefer_checkpoint=not on_hub or has_weights(open_repository(location)))
    opened = source.open(Comparer(thorough=False))
    model = opened.model
    size = sum({blob.name: blob.size for blob in files_used(opened.repositories)}.values())  # graphs may share data
    config = model.config if isinstance(model, Checkpoint) else model.attributes
    facts = {"size_bytes": size, **{key: config[key] for key in _SIZES if config.get(key)}}
    if not isinstance(model, Checkpoint):
        return {"kind": "onnx", **facts, "graphs": {name: _graph(graph) for name, graph in model.graphs.items()}}
    route = "builder" if model.has_builder else "torch's exporter"
    return {"kind": "checkpoint", **facts, **_tensors(model.tensors.values()), "converted_by": route}
