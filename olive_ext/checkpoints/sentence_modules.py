"""What sentence-transformers saves around a transformer: pooling, further layers, prompts and the length limit."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.describe import refuse_mismatch
from olive_ext.checkpoints.repository import LocalRepository, Repository, check_header_size
from olive_ext.checkpoints.safetensors import read_safetensors
from olive_ext.checkpoints.tensors import check_tensor
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.common.documents import decode_text, describe_invalid, listed
from olive_ext.encoder_description import Dense, LayerNorm, Normalize, Pooling, PoolingMode, VectorLayer
from olive_ext.errors import OliveExtError
from olive_ext.formats.paths import relative_name
from olive_ext.weights.recipe import Recipe

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
# The transformer's other settings, each with the value at which it changes nothing.
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_OLD_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"}
_ON_VECTORS = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class _Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """A class from elsewhere keeps its whole name, and so is none of ours."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return relative_name(f"{self.path}/{name}" if self.path else name, _MODULES)


@dataclass(frozen=True)
class SentenceModules:
    pooling: Pooling
    layers: tuple[VectorLayer, ...]
    weights: dict[str, Recipe]
    dimensions: int
    """Of the result, which may be only the start of the last layer's vector."""
    normalizes: bool
    max_tokens: int | None
    lowercases: bool
    prompts: dict[str, str]
    default_prompt: str | None


def _has(repository: Repository, name: str) -> bool:
    return (repository.path / name).is_file() if isinstance(repository, LocalRepository) else name in repository.names


def _settings(repository: Repository, name: str, plain: Mapping[str, Any] | None = None) -> Config:
    """Empty if there is no such file. A key of `plain` with another value is refused."""
    values = repository.json(name) if _has(repository, name) else {}
    config = Config(values, {}, f"{name} in {repository.name}")
    for key, usual in (plain or {}).items():
        if values.get(key) not in (None, {}, usual):
            raise config.wrong(f"sets {key} to {json.dumps(values[key]):.80}, which olive-ext cannot honour")
    return config


def _listed_modules(repository: Repository) -> list[_Module]:
    blob = repository.file(_MODULES)
    check_header_size(blob.size, blob.name)
    try:
        modules = TypeAdapter(list[_Module]).validate_json(decode_text(blob.fetch().read_bytes(), blob.name))
    except ValidationError as error:
        raise OliveExtError(f"{blob.name} is not a list of modules: {describe_invalid(error)}.") from None
    modules = [module for module in modules if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "LayerNorm", "Normalize"}.issuperset(kinds[2:]):
        raise OliveExtError(
            f"{repository.name} has the modules {', '.join(kinds) or 'none'}. olive-ext builds sentence-transformers' "
            "own Transformer and Pooling, followed by any of Dense, LayerNorm and Normalize."
        )
    if modules[0].path:
        raise OliveExtError(
            f"{repository.name} keeps its transformer in the folder '{modules[0].path}'. "
            "Load and save it with a current sentence-transformers."
        )
    return modules


def _pooling(repository: Repository, module: _Module) -> Pooling:
    repository.file(name := module.file("config.json"))  # without which its modes would be a guess
    config = _settings(repository, name)
    named = config.get("pooling_mode", PoolingMode | list[PoolingMode])
    modes = listed(named) or [mode for key, mode in _OLD_SWITCHES.items() if config.is_on(key)]
    return Pooling(tuple(modes or ["mean"]), config.is_on("include_prompt", True))


def _layer(repository: Repository, module: _Module, width: int) -> VectorLayer:
    config = _settings(repository, module.file("config.json"), _ON_VECTORS)
    if module.kind == "Normalize":
        return Normalize(module.path, width)
    if module.kind == "LayerNorm":
        return LayerNorm(module.path, width)
    named = config.get("activation_function", str, "torch.nn.Tanh")
    if not named.startswith("torch.") or (activation := named.rpartition(".")[2]) not in _ACTIVATIONS:
        raise config.wrong(f"has the activation '{named}'; olive-ext has torch's {', '.join(_ACTIVATIONS)}")
    switches = config.is_on("bias", True), config.is_on("use_residual")
    return Dense(module.path, config.need("out_features", PositiveInt), width, _ACTIVATIONS[activation], *switches)


def _weights(repository: Repository, module: _Module, layer: VectorLayer) -> dict[str, Recipe]:
    if not (shapes := layer.weight_shapes()):
        return {}
    if _has(repository, older := module.file("pytorch_model.bin")) and not _has(
        repository, module.file("model.safetensors")
    ):
        found = read_torch_archive(repository.file(older))
    else:
        found = read_safetensors(repository.file(module.file("model.safetensors")))
    found = {f"{layer.name}.{name}": recipe for name, recipe in found.items()}
    where = f"{repository.name}/{module.path}"
    refuse_mismatch([name for name in shapes if name not in found], [n for n in found if n not in shapes], where)
    for name, shape in shapes.items():
        check_tensor(name, found[name], shape)
    return found


def _first(prompts: Mapping[str, str | None], names: Iterable[str]) -> str:
    return next(filter(None, map(prompts.get, names)), "")


def refuse_other_kinds(checkpoint: Checkpoint) -> None:
    repository = checkpoint.repository
    kind = _settings(repository, _SETTINGS).get("model_type", str, "SentenceTransformer")
    architecture = (checkpoint.config.get("architectures") or [""])[0]
    if _MODULES not in repository.names and architecture.endswith("ForSequenceClassification"):
        kind = "reranker or a classifier"
    if kind != "SentenceTransformer":
        raise OliveExtError(f"{repository.name} is a {kind}, which gives no single vector for a text.")
    if _MODULES not in repository.names and checkpoint.generates:
        raise OliveExtError(
            f"{repository.name} has no {_MODULES}, so it is a model that generates text. "
            "Build it with llama_v2_cpu, or give a sentence-transformers model."
        )
    if _MODULES in repository.names:
        _listed_modules(repository)


def read_modules(repository: Repository, hidden: int, notes: list[str]) -> SentenceModules:
    """`hidden` is the width of the transformer's result."""
    if _MODULES in repository.names:
        _, pooler, *modules = _listed_modules(repository)
        pooling = _pooling(repository, pooler)
    else:
        notes.append(f"{repository.name} has no {_MODULES}, so it gets mean pooling, as in sentence-transformers.")
        pooling, modules = Pooling(("mean",), includes_prompt=True), []
    layers: list[VectorLayer] = []
    weights: dict[str, Recipe] = {}
    width = hidden * len(pooling.modes)
    for module in modules:
        layers.append(layer := _layer(repository, module, width))
        width, weights = layer.width, weights | _weights(repository, module, layer)

    name = next((name for name in _TRANSFORMER_CONFIGS if name in repository.names), _TRANSFORMER_CONFIGS[0])
    unset = "processing_kwargs", "query_length", "document_length", "query_expansion", "config_args", "config_kwargs"
    transformer = _settings(repository, name, _PLAIN_TRANSFORMER | dict.fromkeys(unset))
    settings = _settings(repository, _SETTINGS)
    named = settings.get("prompts", dict[str, str | None], {})
    prompts = {"query": "", **{name: text or "" for name, text in named.items()}}
    prompts["document"] = _first(named, ("document", "passage", "corpus"))
    if (default := settings.get("default_prompt_name", str)) not in (None, *prompts):
        raise settings.wrong(f"has '{default}' for 'default_prompt_name', which 'prompts' lacks")
    dimensions = min(settings.get("truncate_dim", PositiveInt, width), width)
    return SentenceModules(
        pooling,
        tuple(layers),
        weights,
        dimensions,
        normalizes=bool(layers) and isinstance(layers[-1], Normalize) and dimensions == width,
        max_tokens=transformer.get("max_seq_length", PositiveInt),
        lowercases=transformer.is_on("do_lower_case"),
        prompts=prompts,
        default_prompt=default,
    )
