"""Makes a spec for a folder that has none: another tool's, or one with a manifest of format 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from olive_ext.common.documents import read_json
from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError
from olive_ext.formats import wire
from olive_ext.formats.configs import CONFIG, GENERATION_CONFIG
from olive_ext.formats.derive import derive_spec, subgraphs
from olive_ext.formats.paths import relative_name
from olive_ext.formats.spec import GENAI_CONFIG, STAGES, STAGES_FORMAT, ModelSpec
from olive_ext.providers.table import find_provider


def _read_graph(path: Path) -> onnx.ModelProto:
    """Without its large tensors' bytes."""
    try:
        with path.open("rb") as file:
            return onnx.ModelProto.FromString(wire.without_large_data(file, path.stat().st_size, KIB, lambda *_: b""))
    except (ValueError, DecodeError) as error:
        raise OliveExtError(f"{path} is not a whole ONNX model: {error}. Copy or build it again.") from None


def _graph_files(path: Path, named: str | None) -> list[str]:
    found = sorted(entry.name for entry in path.glob("*.onnx"))
    if not found:
        raise OliveExtError(f"{path} has no .onnx file. Build one with `olive-ext run llama_v2_cpu -m {path} -o DIR`.")
    usual = (name for name in (named, "model.onnx", "decoder_model_merged.onnx") if name in found and name)
    return found if "encoder_model.onnx" in found else [*usual][:1] or found


def _built_for(provider: str | None, decoder: Mapping[str, Any]) -> str | None:
    listed = (name for entry in decoder.get("session_options", {}).get("provider_options", ()) for name in entry)
    return next((one.kind for one in map(find_provider, (provider, *listed)) if one), None)


def _adapted(path: Path, provider: str | None, outdated: bool) -> ModelSpec:
    split = read_json(path / STAGES)
    if split and split.get("format") != STAGES_FORMAT:
        raise OliveExtError(f"{path / STAGES} was written by a newer olive-ext. Upgrade to run it.")
    section = (split or read_json(path / GENAI_CONFIG)).get("model") or {}
    decoder = section.get("decoder") or {}
    files = [relative_name(stage["filename"], STAGES) for stage in split.get("stages", ())]
    models = {name: _read_graph(path / name) for name in files or _graph_files(path, decoder.get("filename"))}
    configs = [read_json(path / name) for name in (CONFIG, GENERATION_CONFIG)]
    spec = derive_spec(models, section, configs, _built_for(provider, decoder), staged=bool(split))
    tensors = (tensor for model in models.values() for graph in subgraphs(model.graph) for tensor in graph.initializer)
    data = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    weight_files = (*models, *sorted(relative_name(name, f"A graph in {path}") for name in data))
    return spec.model_copy(update={"weight_files": weight_files, "outdated": outdated})


def adapted_spec(path: Path, provider: str | None, *, outdated: bool) -> ModelSpec:
    """`provider` is the one that a manifest names."""
    try:
        return _adapted(path, provider, outdated)
    except (KeyError, TypeError, AttributeError) as error:
        raise OliveExtError(f"A config in {path} is not laid out as expected ({error!r}). Build it again.") from None
