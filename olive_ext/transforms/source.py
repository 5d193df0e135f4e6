"""A workflow's input: Olive's description of a model, and opening it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from olive_ext.checkpoints import meta, shards
from olive_ext.checkpoints.checkpoint import Checkpoint, read_checkpoint
from olive_ext.checkpoints.locations import open_repository
from olive_ext.checkpoints.repository import LocalRepository, Repository, check_header_size
from olive_ext.checkpoints.tokenizer import TOKENIZER, add_ends, tokenizer_of
from olive_ext.errors import OliveExtError, nearest, some
from olive_ext.formats.companions import Companion
from olive_ext.formats.configs import GENERATION_CONFIG, SETTINGS, scrubbed, scrubbed_file
from olive_ext.formats.spec import GENAI_CONFIG, STAGES
from olive_ext.transforms.base import SINGLE, LazyModel
from olive_ext.weights.compare import Comparer
from olive_ext.weights.onnx_reader import read_model

HF, ONNX, COMPOSITE = "hfmodel", "onnxmodel", "compositemodel"

_SETTINGS = {
    HF: ("model_path", "adapter_path", "task", "load_kwargs", "model_attributes"),
    ONNX: ("model_path", "onnx_file_name", "model_attributes", "inference_settings"),
    COMPOSITE: ("model_path", "model_components", "model_component_names", "model_attributes"),
}
_HONOURED: dict[str, Any] = {"revision": str, "subfolder": str, "token": str | bool}
# These steer how transformers would hold or run the model, and not what it computes.
_HARMLESS = (
    *("trust_remote_code", "attn_implementation", "torch_dtype", "dtype", "device_map", "max_memory"),
    *("low_cpu_mem_usage", "use_cache", "use_safetensors"),
)
_HARMLESS_WHEN_OFF = ("force_download", "local_files_only", "load_in_4bit", "load_in_8bit", "use_auth_token")
_COMPANIONS = (
    *("config.json", "generation_config.json", "genai_config.json", "preprocessor_config.json", "normalizer.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "chat_template.jinja"),
    STAGES,
)
_PARTS = ("encoder_model", "decoder_model", "decoder_with_past_model")


@dataclass
class Opened:
    model: Checkpoint | LazyModel
    repositories: list[Repository]


@dataclass(frozen=True)
class Source:
    type: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Source:
        """From Olive's JSON for a model, with its settings nested under `config` or not."""
        settings = {**(entry.get("config") or {}), **entry}
        kind = str(settings.pop("type", ""))
        settings = {key: value for key, value in settings.items() if key != "config" and value is not None}
        for key in ("model_path", "adapter_path"):
            if isinstance(path := settings.get(key), dict) and "azureml" not in str(path.get("type")):
                inner = path.get("config") or path
                settings[key] = inner.get("path") or inner.get("name")
            elif isinstance(path, Path):
                settings[key] = str(path)
        return cls(kind.lower(), settings)

    @property
    def location(self) -> str:
        return str(self.settings.get("model_path", ""))

    def with_settings(self, **changes: str | None) -> Source:
        return Source(self.type, {**self.settings, **{key: value for key, value in changes.items() if value}})

    def to_json(self) -> dict[str, Any]:
        return {"type": self.type, "config": dict(self.settings)}

    def to_record(self) -> dict[str, Any]:
        """As `to_json`, for a file that others may read: without a token for the Hub."""
        load = {"load_kwargs": scrubbed(self.settings["load_kwargs"])} if "load_kwargs" in self.settings else {}
        return Source(self.type, {**self.settings, **load}).to_json()

    @property
    def _load_kwargs(self) -> dict[str, Any]:
        load = self.settings.get("load_kwargs") or {}
        load = {**load, **(load.get("extra_args") or {}), "extra_args": None}
        return {key: value for key, value in load.items() if value not in (None, {})}

    def check(self) -> None:
        if self.type not in _SETTINGS:
            raise OliveExtError(
                f"The streaming passes take an HfModel, an OnnxModel or a CompositeModel, not '{self.type}'."
                f"{nearest(self.type, ('HfModel', 'OnnxModel', 'CompositeModel'))}"
            )
        if not all(isinstance(self.settings.get(key) or {}, dict) for key in ("load_kwargs", "model_attributes")):
            raise OliveExtError("The input model's 'load_kwargs' and 'model_attributes' must be objects, in braces.")
        # transformers takes a key of the config here, so false is a choice like any other.
        load = [key for key, value in self._load_kwargs.items() if value or key not in _HARMLESS_WHEN_OFF]
        settings = [key for key, value in self.settings.items() if value]
        for given, known in ((settings, _SETTINGS[self.type]), (load, (*_HONOURED, *_HARMLESS))):
            for key in given:
                if key not in known:
                    remedy = nearest(key, known) or " Remove it."
                    raise OliveExtError(f"The streaming passes cannot honour the input model's '{key}'.{remedy}")
        for key, kind in _HONOURED.items():
            if not isinstance(self._load_kwargs.get(key, ""), kind):
                raise OliveExtError(f"The input model's '{key}' must be a text, in quotes.")
        if self.type != COMPOSITE and not isinstance(self.settings.get("model_path"), str):
            raise OliveExtError("The input model needs a 'model_path': a folder, a file or a Hub id.")

    def open(self, comparer: Comparer) -> Opened:
        """Reads configs, graphs and tensor headers."""
        self.check()
        if self.type == HF:
            load, path = self._load_kwargs, self.settings.get("adapter_path")
            repository = open_repository(self.location, **{key: load.get(key) for key in _HONOURED})
            adapter = open_repository(path, token=load.get("token")) if path else None
            checkpoint = read_checkpoint(repository, comparer, adapter, self.settings.get("task"))
            return Opened(checkpoint, [repository, *([adapter] if adapter else [])])
        opened = self._open_onnx() if self.type == ONNX else self._open_components()
        lazy_model, attributes = opened.model, dict(self.settings.get("model_attributes") or {})
        assert isinstance(lazy_model, LazyModel)
        if self.type == ONNX and TOKENIZER in lazy_model.companions:
            proved, ends = tokenizer_of(opened.repositories[-1], lazy_model.attributes)
            lazy_model.companions |= {name: file for name, file in proved.items() if name in lazy_model.companions}
            if lazy_model.companions.keys() & {GENERATION_CONFIG, GENAI_CONFIG}:
                add_ends(lazy_model.companions, ends)
        for path in map(Path, attributes.pop("additional_files", None) or ()):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if not file.is_dir() and file.suffix != ".onnx":
                    opened.repositories.append(holder := LocalRepository(path.parent))
                    name = file.relative_to(path.parent).as_posix()
                    lazy_model.companions[name] = _companion(holder, name)
        lazy_model.attributes |= attributes
        return opened

    def _open_components(self) -> Opened:
        names, parts = self.settings.get("model_component_names"), self.settings.get("model_components")
        if not isinstance(names, list) or not isinstance(parts, list) or len(names) != len(parts) or not names:
            raise OliveExtError("A CompositeModel needs one of 'model_component_names' for each of 'model_components'.")
        whole, repositories = LazyModel({}, {}, {}), []
        for name, part in zip(names, parts, strict=True):
            opened = Source.of(part).open(Comparer(thorough=False))
            stem = Path(str(name)).name.removesuffix(".onnx")
            if not isinstance(opened.model, LazyModel) or len(opened.model.graphs) != 1 or stem in whole.graphs:
                raise OliveExtError(f"The component '{name}' must be one ONNX model with a name of its own.")
            (whole.graphs[stem],) = opened.model.graphs.values()
            whole.companions |= opened.model.companions
            whole.attributes |= opened.model.attributes
            repositories += opened.repositories
        return Opened(whole, repositories)

    def graph_files(self) -> tuple[Repository, list[str]]:
        path = Path(self.location).expanduser()
        if path.is_file():
            return LocalRepository(path.parent), [path.name]
        if path.suffix == ".onnx" and not path.is_dir():
            siblings = [entry.name for entry in path.parent.glob("*.onnx")]
            raise OliveExtError(f"There is no file '{self.location}'.{nearest(path.name, siblings)}")
        repository = open_repository(self.location)
        if named := self.settings.get("onnx_file_name"):
            return repository, [named]
        return repository, _usual_graphs(repository)

    def spelled_out(self) -> Source:
        """An ONNX input as a stock pass needs it: local files by name, with their companions and their config."""
        if self.type != ONNX or "model_attributes" in self.settings or set(self.settings) - set(_SETTINGS[ONNX]):
            return self
        opened = self._open_onnx()
        assert isinstance(opened.model, LazyModel)
        paths = {name: blob.fetch() for holder in opened.repositories for name, blob in holder.used.items()}
        graphs = [path for name, path in paths.items() if name.endswith(".onnx")]
        files = [str(paths[name]) for name in opened.model.companions]
        return described(graphs, opened.model.attributes, files)

    def _open_onnx(self) -> Opened:
        repository, names = self.graph_files()
        graphs = {
            posixpath.basename(name).removesuffix(".onnx") if len(names) > 1 else SINGLE: read_model(
                repository.file(name), partial(repository.file, referrer=name)
            )
            for name in names
        }
        holders = [repository]
        if (
            isinstance(repository, LocalRepository)
            and repository.path.name == "onnx"
            and "config.json" not in repository.names
        ):
            holders.append(LocalRepository(repository.path.parent))  # the Hub's layout
        files = holders[-1]
        companions = {name: _companion(files, name) for name in _COMPANIONS if name in files.names}
        config = files.json("config.json") if "config.json" in companions else {}
        return Opened(LazyModel(graphs, companions, config), holders)


def _companion(holder: Repository, name: str) -> Companion:
    blob = holder.file(name)
    if name not in (*SETTINGS, GENAI_CONFIG):
        return Companion.copy_of(blob)
    check_header_size(blob.size, blob.name)
    return Companion.of_bytes(scrubbed_file(blob.fetch().read_bytes(), blob.name))


def described(graphs: list[Path], config: Mapping[str, Any], companions: list[str]) -> Source:
    """Olive's description of one graph, or of several components in a folder."""
    parts = [Source(ONNX, {"model_path": str(path.parent), "onnx_file_name": path.name}) for path in graphs]
    attributes = {**config, **({"additional_files": companions} if companions else {})}
    if len(parts) == 1:
        return Source(ONNX, {**parts[0].settings, "model_attributes": attributes})
    components = {"model_components": [part.to_json() for part in parts]}
    names = {"model_component_names": [path.stem for path in graphs]}
    return Source(COMPOSITE, {"model_path": parts[0].location, **components, **names, "model_attributes": attributes})


def _graphs_in(repository: Repository) -> list[str]:
    nested = sorted(repository.path.glob("onnx/*.onnx")) if isinstance(repository, LocalRepository) else []
    names = [name for name in repository.names if name.endswith(".onnx")]
    return [name for name in names if "/" not in name] or names or [f"onnx/{path.name}" for path in nested]


def _usual_graphs(repository: Repository) -> list[str]:
    """The one graph of a folder, or the parts of an Optimum export."""
    found = _graphs_in(repository)
    if STAGES in repository.names:
        return [stage["filename"] for stage in repository.json(STAGES)["stages"]]
    by_stem = {posixpath.basename(name).removesuffix(".onnx"): name for name in found}
    for stems in (_PARTS, _PARTS[1:], ("encoder_model", "decoder_model_merged"), _PARTS[:2], ("model",)):
        if all(stem in by_stem for stem in stems):
            return [by_stem[stem] for stem in stems]
    if len(found) == 1:
        return found
    if found:
        raise OliveExtError(f"{repository.name} has several models ({some(found)}). Name the file that you want.")
    raise OliveExtError(
        f"{repository.name} has no .onnx file. For a checkpoint, use a workflow that starts with a conversion."
    )


def source_at(location: str, *, prefer_checkpoint: bool) -> Source:
    """What `-m` names. A repository may hold a checkpoint and an ONNX model side by side."""
    path = Path(location).expanduser()
    is_onnx = path.suffix == ".onnx" and not path.is_dir()
    if path.is_dir():
        folder = LocalRepository(path)
        is_checkpoint = shards.has_weights(folder) or meta.is_meta(folder)
        is_onnx = bool(_graphs_in(folder)) and not (is_checkpoint and prefer_checkpoint)
    elif not path.exists():
        is_onnx = is_onnx or not prefer_checkpoint
    return Source(ONNX if is_onnx else HF, {"model_path": location})
