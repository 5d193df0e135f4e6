"""PEFT's LoRA adapters, merged into the base model's recipes."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from olive_ext.checkpoints.repository import Repository
from olive_ext.checkpoints.safetensors import read_safetensors
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.description import EMBEDDING, HEAD
from olive_ext.errors import OliveExtError, some
from olive_ext.weights import arrays
from olive_ext.weights.layout import transposed
from olive_ext.weights.low_rank import LowRankSum
from olive_ext.weights.recipe import Derived, Recipe

# Settings that are honoured here, that the adapter's tensors already show, or that matter only in training.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "runtime_config", "megatron_core"),
    *("qalora_group_size", "trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
_FORMATS = {"adapter_model.safetensors": read_safetensors, "adapter_model.bin": read_torch_archive}
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class RowsReplaced(Derived):
    """The source in float32, with `values` in place of its rows `indices`."""

    source: Recipe
    values: Recipe
    indices: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self.source, self.values

    def read(self, rows: range, columns: range) -> np.ndarray:
        out = np.require(arrays.to_float32(self.source.read(rows, columns)), requirements=("C", "W", "O"))
        for place, index in enumerate(self.indices):
            if index in rows:
                out[index - rows.start] = arrays.to_float32(self.values.read(range(place, place + 1), columns))[0]
        return out


def _settings(adapter: Repository) -> dict[str, Any]:
    if "adapter_config.json" not in adapter.names:
        raise OliveExtError(f"{adapter.name} has no adapter_config.json, so it is not a PEFT adapter.")
    settings = adapter.json("adapter_config.json")
    refused = sorted(key for key, value in settings.items() if value and key not in _UNDERSTOOD)
    if settings.get("peft_type") != "LORA":
        refused = [f"peft_type {settings.get('peft_type')}"]
    # The other initializations, such as PiSSA, train against a base model that they have changed.
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        refused.append(f"init_lora_weights {settings['init_lora_weights']}")
    if refused:
        raise OliveExtError(
            f"The adapter in {adapter.name} uses {some(refused)}, which is not supported. "
            "Merge it with PEFT's merge_and_unload, and convert the result."
        )
    return settings


def _merged(module: str, base: Recipe, parts: dict[str, Recipe], settings: dict[str, Any]) -> Recipe:
    embedding = "embedding_A" in parts
    down, up = (parts.get(f"embedding_{side}" if embedding else side) for side in "AB")
    flipped = embedding or bool(settings.get("fan_in_fan_out"))
    outputs, inputs = base.shape[::-1] if flipped else base.shape
    if down is None or up is None or (up.shape, down.width) != ((outputs, down.height), inputs):
        raise OliveExtError(f"The adapter's tensors for '{module}' do not fit this model. Use its own base model.")
    patterns = (settings.get("alpha_pattern") or {}).items()
    alpha = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    alpha = settings.get("lora_alpha", 8) if alpha is None else alpha
    scale = alpha / (math.sqrt(down.height) if settings.get("use_rslora") else down.height)
    lengths = parts.get("magnitude_vector")
    if bool(settings.get("use_dora")) != (lengths is not None) or (lengths and lengths.shape != (outputs,)):
        raise OliveExtError(f"The adapter's DoRA magnitudes for '{module}' contradict adapter_config.json.")
    if not flipped:
        return LowRankSum(base, up, down, scale, lengths)
    if lengths is None:
        return LowRankSum(base, transposed(down), transposed(up), scale)
    return transposed(LowRankSum(transposed(base), up, down, scale, lengths))


def _with_tokens(module: str, base: Recipe, values: Recipe, settings: dict[str, Any]) -> Recipe:
    """Despite their name, PEFT's deltas are the trained rows themselves."""
    indices = settings.get("trainable_token_indices")
    if isinstance(indices, dict):
        indices = next((listed for name, listed in indices.items() if module.endswith(name)), None)
    if (
        not isinstance(indices, list)
        or values.shape != (len(indices), base.width)
        or not all(isinstance(index, int) and 0 <= index < base.height for index in indices)
    ):
        raise OliveExtError(
            f"The adapter's 'trainable_token_indices' for '{module}' do not fit this model. Use its own base model."
        )
    return RowsReplaced(base, values, tuple(indices))


def with_adapter(tensors: dict[str, Recipe], adapter: Repository) -> dict[str, Recipe]:
    settings = _settings(adapter)
    name = next((name for name in _FORMATS if name in adapter.names), None)
    if name is None:
        raise OliveExtError(f"{adapter.name} has no adapter_model.safetensors.")
    result = dict(tensors)
    updates: dict[str, dict[str, Recipe]] = {}
    tokens: dict[str, Recipe] = {}

    def own_name(tensor: str) -> str:
        # A checkpoint may have been saved without the outermost module, and multimodal ones nest the decoder.
        for spelling in (tensor, tensor.partition(".")[2], re.sub(r"^.*language_model\.(model\.)?", "model.", tensor)):
            if spelling in tensors:
                return spelling
        raise OliveExtError(f"The adapter changes '{tensor}', which this model lacks. Use its own base model.")

    for key, recipe in _FORMATS[name](adapter.file(name)).items():
        key = key.removeprefix("base_model.model.")
        if part := _PART.fullmatch(key):
            updates.setdefault(part[1], {})[part[2]] = recipe
        elif key.endswith(_TOKENS):
            tokens[key.removesuffix(_TOKENS)] = recipe
        else:  # modules_to_save, trained biases, and embeddings saved whole
            result[own_name(re.sub(r"(\.token_adapter)?\.base_layer\.", ".", key))] = recipe
    for module, parts in updates.items():
        weight = own_name(f"{module}.weight")
        result[weight] = _merged(module, result[weight], parts, settings)
    trained = {own_name(f"{module}.weight"): module for module in tokens}
    for weight, module in trained.items():
        result[weight] = _with_tokens(module, result[weight], tokens[module], settings)
    if EMBEDDING in tensors and tensors[EMBEDDING] is tensors.get(HEAD):
        # PEFT saves once what it keeps tied.
        shares_tokens = EMBEDDING in trained and HEAD not in trained
        if shares_tokens or (settings.get("ensure_weight_tying") and result[HEAD] is tensors[HEAD]):
            result[HEAD] = result[EMBEDDING]
    return result
