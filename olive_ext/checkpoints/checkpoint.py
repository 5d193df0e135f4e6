"""A checkpoint in any supported source format, as one config and one set of float recipes."""

import re
from dataclasses import dataclass
from typing import Any

from olive_ext.checkpoints import meta, quantized, shards
from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.locations import refuse_gguf
from olive_ext.checkpoints.lora import with_adapter
from olive_ext.checkpoints.repository import Repository
from olive_ext.description import EMBEDDING, HEAD
from olive_ext.errors import OliveExtError
from olive_ext.formats.configs import end_ids_in
from olive_ext.weights.compare import Comparer
from olive_ext.weights.recipe import Recipe

_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""With the usual type of their text decoder."""
_OTHER_SENSES = re.compile(
    r"(model\.)?((vision|audio)_tower|multi_modal_projector|visual|embed_(vision|audio)|vision_embedder)\."
)
_TEXT = re.compile(r"^(language_model\.model|model\.language_model)\.")
_BODY = re.compile(r"^(model\.language_model\.|(?=embed_tokens|per_layer_|(layers|(embedding_)?norm)\.))")
# What is read before a family is known.
_KINDS = {"architectures": list[str], "vocab_size": int} | dict.fromkeys(
    ("text_config", "quantization_config", "compression_config"), dict
)


@dataclass
class Checkpoint:
    repository: Repository
    adapter: Repository | None
    config: dict[str, Any]
    tensors: dict[str, Recipe]
    notes: list[str]
    task: str | None

    @property
    def generates(self) -> bool:
        classes = self.config.get("architectures") or ["ForCausalLM"]
        return self.task.startswith("text-generation") if self.task else classes[0].endswith("ForCausalLM")

    @property
    def has_builder(self) -> bool:
        family = FAMILIES.get(self.config["model_type"])
        return self.generates and family is not None and family.covers(self.config)


def _text_only(config: dict[str, Any], tensors: dict[str, Recipe]) -> tuple[dict[str, Any], dict[str, Recipe]]:
    """The decoder of a multimodal checkpoint."""
    shared = ["bos_token_id", "eos_token_id", "tie_word_embeddings"]
    outer = {key: config[key] for key in shared if key in config}
    inner = config.get("text_config") or {}
    own_type = inner.get("model_type") if config["model_type"] == "mistral3" else None
    model_type = own_type if isinstance(own_type, str) else _MULTIMODAL[config["model_type"]]
    text = {**inner, **{key: value for key, value in outer.items() if value is not None}, "model_type": model_type}
    if inner.get("tie_word_embeddings") is True or (config["model_type"] == "mistral3" and shared[-1] not in text):
        text["tie_word_embeddings"] = True
    if len(ends := end_ids_in([outer, inner])) > 1:
        text["eos_token_id"] = list(ends)
    words = model_type.removesuffix("_text").title()
    return text | {"architectures": [re.sub(r"_(?=[A-Z])", "", words) + "ForCausalLM"]}, {
        _TEXT.sub("model.", name).removeprefix("language_model."): recipe
        for name, recipe in tensors.items()
        if not _OTHER_SENSES.match(name)
    }


def _tie(config: dict[str, Any], tensors: dict[str, Recipe], comparer: Comparer) -> None:
    """Give a tied embedding and head one recipe, whichever of them was saved. As in transformers, two that were
    both saved and differ stay apart."""
    family = FAMILIES[config["model_type"]]
    if not {**family.defaults, **family.settings(config)}.get("tie_word_embeddings"):
        return
    saved = [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors]
    if saved and comparer.same(saved[0], saved[-1]):
        tensors[EMBEDDING] = tensors[HEAD] = saved[0]


def read_checkpoint(
    repository: Repository, comparer: Comparer, adapter: Repository | None = None, task: str | None = None
) -> Checkpoint:
    """Reads configs and tensor headers, and no weights but those that `comparer` asks for."""
    notes = []
    if meta.is_meta(repository) and not shards.has_weights(repository):
        config, tensors = meta.read_meta(repository)
    elif "config.json" in repository.names:
        config = repository.json("config.json")
        if not isinstance(config.get("model_type"), str):
            raise OliveExtError(f"config.json in {repository.name} has no 'model_type'.")
        for key, kind in _KINDS.items():
            Config(config, {}, f"The config of {repository.name}").get(key, kind)
        settings = quantized.quantization_of(repository, config)
        if settings:
            quantized.check_supported(settings)
        tensors = shards.read_tensors(repository)
        if settings:
            tensors = quantized.with_plain_weights(tensors, settings)
        config = {key: config[key] for key in config if key not in ("quantization_config", "compression_config")}
    elif "adapter_config.json" in repository.names:
        raise OliveExtError(f"{repository.name} is an adapter. Give its base model with -m, and the adapter with -a.")
    else:
        refuse_gguf(repository)
        raise OliveExtError(f"{repository.name} has no config.json or params.json, so it is not a checkpoint.")
    if config["model_type"] in _MULTIMODAL:
        config, tensors = _text_only(config, tensors)
        notes.append("Only the text decoder is converted; the vision tower is left out, as is any for sound.")

    checkpoint = Checkpoint(repository, adapter, config, tensors, notes, task)
    if checkpoint.has_builder:
        # One that was saved without its head lacks the prefix. Qwen3.5's extra layer only drafts tokens.
        tensors = checkpoint.tensors = {
            _BODY.sub("model.", name): recipe for name, recipe in tensors.items() if not name.startswith("mtp.")
        }
        _tie(config, tensors, comparer)
    if adapter:
        checkpoint.tensors = with_adapter(tensors, adapter)
        notes.append(f"The adapter {adapter.name} is merged in.")
        if checkpoint.has_builder and EMBEDDING in tensors and HEAD in tensors:
            if checkpoint.tensors[EMBEDDING].shape != tensors[EMBEDDING].shape:  # it was trained with added tokens
                config["vocab_size"] = checkpoint.tensors[EMBEDDING].height
            _tie(config, checkpoint.tensors, comparer)
    return checkpoint
