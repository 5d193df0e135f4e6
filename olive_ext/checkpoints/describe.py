"""From a checkpoint's config to a decoder description, and from its tensors to the weights that the graph needs."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.family import BIASES, read_activation
from olive_ext.checkpoints.mixers import read_mixers
from olive_ext.checkpoints.tensors import Tensors
from olive_ext.description import EXPERTS, Decoder, Layer, MixtureOfExperts, SelfAttention
from olive_ext.errors import OliveExtError, some
from olive_ext.weights.recipe import Recipe

MAX_LAYERS = 1024


def describe(values: Mapping[str, Any], name: str, ignored: Collection[str] = ()) -> Decoder:
    """The decoder that the config `values`, of a type in FAMILIES, describe."""
    family = FAMILIES[values["model_type"]]
    config = Config(family.settings(values), family.defaults, name)
    count = config.need("num_hidden_layers", PositiveInt)
    if count > MAX_LAYERS:
        raise config.wrong(f"has {count} layers; the limit is {MAX_LAYERS}")
    activation = read_activation(config, family.activation_key, family.aliases) if family.activation_key else "silu"
    mixers, context = read_mixers(config, family, count, ignored)
    biased = {*family.always_biased, *(name for key in family.bias_keys if config.is_on(key) for name in BIASES[key])}
    decoder = Decoder(
        genai_type=family.genai_type,
        vocab=config.need("vocab_size", PositiveInt),
        hidden=config.need("hidden_size", PositiveInt),
        context=context,
        layers=tuple(Layer(mixer, family.mlp(config, index, activation)) for index, mixer in enumerate(mixers)),
        epsilon=config.need("rms_norm_eps", PositiveFloat),
        biased=frozenset(biased),
        **family.traits(config),
    )
    config.is_on("tie_word_embeddings")
    # transformers ignores a key that it does not know, but the model's own code may not.
    config.refuse_unread({*ignored, *family.inert}, unknown_too=bool(values.get("auto_map")))
    return decoder


def refuse_mismatch(missing: list[str], extra: list[str], where: str) -> None:
    if missing:
        instead = f" It holds {some(map(repr, extra), 3)}, which the conversion cannot place." if extra else ""
        raise OliveExtError(
            f"{where} lacks {some(map(repr, missing))}, which its config calls for.{instead} "
            "Check that the config belongs to these weights."
        )
    if extra:
        raise OliveExtError(
            f"{where} holds {some(map(repr, extra))}, which the conversion does not understand and will not drop. "
            "Check that the config belongs to these weights."
        )


def bind(decoder: Decoder, model_type: str, tensors: Mapping[str, Recipe], where: str) -> dict[str, Recipe]:
    """Exactly the tensors of `decoder.weight_shapes()`. One that is missing, misshapen or left over is refused."""
    stored = {name: recipe for name, recipe in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    family, shapes = FAMILIES[model_type], decoder.weight_shapes()
    bound, grouped = Tensors(stored, family, shapes), set()
    for index, layer in enumerate(decoder.layers):
        prefix, has_experts = f"model.layers.{index}", isinstance(layer.mlp, MixtureOfExperts)
        for fused, modules in family.fused.items():
            own = (module.replace("mlp.", "mlp.shared_expert.") if has_experts else module for module in modules)
            bound.fused(f"{prefix}.{fused}.weight", parts := [f"{prefix}.{module}.weight" for module in own])
            grouped.update(parts)
        if has_experts:
            bound.experts(prefix)
        if isinstance(layer.mixer, SelfAttention) and layer.mixer.cache_of is not None:
            for unused in ("k_proj.weight", "v_proj.weight", "k_proj.bias", "v_proj.bias", "k_norm.weight"):
                bound.rest.pop(f"{prefix}.self_attn.{unused}", None)  # Gemma 4 was published with them
    for name in shapes:
        if name not in grouped and f".{EXPERTS}." not in name:
            bound.plain(name)
    refuse_mismatch(bound.missing, list(bound.rest), where)
    return bound.found
