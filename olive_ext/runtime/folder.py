"""What a model's folder says of it, short of opening its graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olive_ext.common.documents import parse_json
from olive_ext.errors import OliveExtError, nearest, some
from olive_ext.formats.manifest import MANIFEST, model_files, read_manifest, relative_name
from olive_ext.formats.memory import Needs, heads_of, setting, width_of

GENAI_CONFIG, STAGES = "genai_config.json", "stages.json"
STAGES_FORMAT = 1
NO_STAGES_ON_DIRECTML = (
    "DirectML cannot run a stage of a split model: onnxruntime-genai drives one device, and ONNX Runtime's "
    "Python API keeps a cache on the first adapter only. Use CUDA or the CPU, or a model that fits one GPU."
)
IN_PLACE = "olive_ext.cache_in_place"
"""Model metadata: past and present may be one buffer, and sequences are padded on the right."""
INPUTS_EMBEDS = "inputs_embeds"
PROVIDER_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "dml": "DmlExecutionProvider"}


@dataclass(frozen=True)
class Stage:
    graph: Path
    needs: Needs


@dataclass(frozen=True)
class Folder:
    path: Path
    stages: tuple[Stage, ...]
    built_for: str | None
    """A key of PROVIDER_NAMES, if the folder says."""
    context: int
    vocab: int
    width: int
    heads: int
    head_size: int
    end_ids: tuple[int, ...]
    rope_limit: int | None
    """The length past which every position's rotation depends on the length of the whole sequence."""
    refills: bool
    """Whether the cache must be computed again on passing that limit, as with LongRoPE."""

    @property
    def needs(self) -> Needs:
        return Needs.together([stage.needs for stage in self.stages])


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    return parse_json((folder / name).read_bytes(), str(folder / name)) if (folder / name).is_file() else {}


def _refuse_damage(path: Path) -> None:
    for name, entry in model_files(path).items():
        if name.endswith((".onnx", ".data")):
            size = (path / name).stat().st_size if (path / name).is_file() else None
            if size != entry["size"]:
                fault = "is missing" if size is None else f"has {size} bytes, and was built with {entry['size']}"
                raise OliveExtError(f"{path / name} {fault}. Copy or build the model again.")


def _graph_in(path: Path, named: str | None) -> Path:
    found = sorted(entry.name for entry in path.glob("*.onnx"))
    for name in (named, "model.onnx", "decoder_model_merged.onnx", *(found if len(found) == 1 else ())):
        if name in found and "encoder_model.onnx" not in found:
            return path / str(name)
    if found:
        raise OliveExtError(
            f"{path} has {some(found)}, and generating needs one decoder without an encoder. "
            "Merge a decoder pair with the workflow optimum_merge."
        )
    raise OliveExtError(f"{path} has no .onnx file. Build one with `olive-ext run llama_v2_cpu -m {path} -o DIR`.")


def _built_for(path: Path, decoder: Mapping[str, Any]) -> str | None:
    provider = read_manifest(path / MANIFEST).get("provider")
    listed = [name for entry in decoder.get("session_options", {}).get("provider_options", ()) for name in entry]
    return next((short for short, name in PROVIDER_NAMES.items() if name == provider or short in listed), None)


def _rope_limit(config: Mapping[str, Any]) -> tuple[int | None, bool]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    longest = config.get("max_position_embeddings")
    if "long_factor" in rope:
        key = "original_max_position_embeddings"
        return config.get(key) or rope.get(key) or longest, True
    return (longest if "dynamic" in (rope.get("rope_type"), rope.get("type")) else None), False


def _read(path: Path) -> Folder:
    split, config = read_config(path, STAGES), read_config(path, "config.json")
    if split and split.get("format") != STAGES_FORMAT:
        raise OliveExtError(f"{path / STAGES} was written by a newer olive-ext. Upgrade to run it.")
    section = (split or read_config(path, GENAI_CONFIG)).get("model") or {}
    decoder = section.get("decoder") or {}
    sizes = {**config, **section, **decoder}
    built_for = _built_for(path, decoder)
    item = 2 if built_for in ("cuda", "dml") else 4
    head_size = setting(sizes, "head_size", "head_dim", default=width_of(sizes) // heads_of(sizes))
    per_layer = 2 * item * head_size * setting(sizes, "num_key_value_heads", default=heads_of(sizes))
    if split:
        parts = [(path / relative_name(s["filename"], STAGES), s["weight_bytes"], s["layers"]) for s in split["stages"]]
    else:
        graph = _graph_in(path, decoder.get("filename"))
        data = [file for file in path.iterdir() if file.name.endswith((".data", "_data")) or file == graph]
        parts = [
            (graph, sum(f.stat().st_size for f in data), setting(sizes, "num_hidden_layers", "n_layer", default=1))
        ]
    stages = tuple(
        Stage(graph, Needs.of(sizes, weights, layers * per_layer, item, flash=built_for == "cuda"))
        for graph, weights, layers in parts
    )
    if "vocab_size" not in sizes:
        raise OliveExtError(f"{path} has no config.json with a 'vocab_size'. Copy it there from the checkpoint.")
    ends = [source.get("eos_token_id") for source in (section, read_config(path, "generation_config.json"), config)]
    flat = (one for value in ends for one in (value if isinstance(value, list) else [value]) if isinstance(one, int))
    context = setting(sizes, "context_length", "max_position_embeddings", "n_positions", default=2048)
    facts = context, int(sizes["vocab_size"]), width_of(sizes), heads_of(sizes), head_size, tuple(dict.fromkeys(flat))
    return Folder(path, stages, built_for, *facts, *_rope_limit(config))


def read_folder(location: str | Path) -> Folder:
    path = Path(location).expanduser()
    if path.is_file() and path.suffix == ".onnx" and len(list(path.parent.glob("*.onnx"))) == 1:
        path = path.parent
    if not path.is_dir():
        siblings = [entry.name for entry in path.parent.iterdir() if entry.is_dir()] if path.parent.is_dir() else []
        raise OliveExtError(
            f"There is no folder '{location}'.{nearest(path.name, siblings)} Give one that `olive-ext run` built."
        )
    _refuse_damage(path)
    try:
        return _read(path)
    except (KeyError, TypeError, AttributeError) as error:
        raise OliveExtError(f"A config in {path} is not laid out as expected ({error!r}). Build it again.") from None
