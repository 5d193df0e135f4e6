"""BERT's relatives: from a config to an encoder description, and from its tensors to BERT's names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.describe import MAX_LAYERS, refuse_mismatch
from olive_ext.checkpoints.tensors import check_tensor
from olive_ext.encoder_description import Encoder
from olive_ext.errors import OliveExtError
from olive_ext.weights.recipe import Recipe

_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
_USUAL = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "vocab_size": 30522,
    "pad_token_id": 1,
}
_BODY = re.compile(r"(?:(?:bert|roberta|mpnet|distilbert)\.)?((?:embeddings|encoder|transformer)\..*)")
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_COMPUTED = ("embeddings.position_ids", "embeddings.token_type_ids")


@dataclass(frozen=True)
class _Family:
    keys: Mapping[str, str] = field(default_factory=dict)
    """Its own names for the keys of BERT's config."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What transformers does not read from its config."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Parts of its tensors' names, each with BERT's."""
    counts_from_padding: bool = False
    buckets: int = 0


_ROBERTA = _Family(counts_from_padding=True)
ENCODERS = {
    "bert": _Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": _Family(
        fixed={"type_vocab_size": 0, "pad_token_id": 1},
        renames={
            **{f".attn.{name[0]}.": f".self.{name}." for name in ("query", "key", "value")},
            ".attn.o.": ".output.dense.",
            ".attention.LayerNorm.": ".attention.output.LayerNorm.",
        },
        counts_from_padding=True,
        buckets=32,
    ),
    "distilbert": _Family(
        keys={
            "hidden_size": "dim",
            "num_attention_heads": "n_heads",
            "intermediate_size": "hidden_dim",
            "num_hidden_layers": "n_layers",
            "hidden_act": "activation",
        },
        defaults={"n_layers": 6},
        fixed={"type_vocab_size": 0, "layer_norm_eps": 1e-12},
        renames={
            "transformer.": "encoder.",
            **{f".{name[0]}_lin.": f".self.{name}." for name in ("query", "key", "value")},
            ".out_lin.": ".output.dense.",
            ".sa_layer_norm.": ".attention.output.LayerNorm.",
            ".ffn.lin1.": ".intermediate.dense.",
            ".ffn.lin2.": ".output.dense.",
            ".output_layer_norm.": ".output.LayerNorm.",
        },
    ),
}


def describe_encoder(values: Mapping[str, Any], name: str, ignored: Collection[str]) -> Encoder:
    """The encoder that the config `values`, of a type in ENCODERS, describe."""
    family = ENCODERS[values["model_type"]]
    defaults = {family.keys.get(key, key): value for key, value in _USUAL.items()} | dict(family.defaults)
    config = Config(values, defaults, name)

    def setting(key: str, kind: Any = PositiveInt) -> Any:
        return family.fixed[key] if key in family.fixed else config.need(family.keys.get(key, key), kind)

    if config.is_on("is_decoder") or config.is_on("is_causal"):
        raise config.wrong("makes a decoder of it, with 'is_decoder' or 'is_causal'")
    if (kind := config.get("position_embedding_type", str, "absolute")) != "absolute":
        raise config.wrong(f"has '{kind}' for 'position_embedding_type', and only absolute positions are built")
    if (activation := setting("hidden_act", str)) not in _ACTIVATIONS:
        raise config.wrong(f"has the activation '{activation}'; use one of {', '.join(_ACTIVATIONS)}")
    encoder = Encoder(
        vocab=setting("vocab_size"),
        hidden=setting("hidden_size"),
        heads=setting("num_attention_heads"),
        intermediate=setting("intermediate_size"),
        depth=setting("num_hidden_layers"),
        activation=_ACTIVATIONS[activation],
        epsilon=setting("layer_norm_eps", PositiveFloat),
        positions=setting("max_position_embeddings"),
        segments=setting("type_vocab_size"),
        padding_id=setting("pad_token_id", NonNegativeInt) if family.counts_from_padding else None,
        buckets=family.buckets,
    )
    if encoder.hidden % encoder.heads:
        raise config.wrong(f"has {encoder.heads} attention heads, which do not divide its width of {encoder.hidden}")
    if encoder.depth > MAX_LAYERS:
        raise config.wrong(f"has {encoder.depth} layers; the limit is {MAX_LAYERS}")
    config.refuse_unread(ignored, unknown_too=False)
    return encoder


def bind_encoder(encoder: Encoder, model_type: str, tensors: Mapping[str, Recipe], where: str) -> dict[str, Recipe]:
    """Exactly the tensors of `encoder.weight_shapes()`. Those of a pooler or a head are left out."""
    found, shapes = {}, encoder.weight_shapes()
    for saved, recipe in tensors.items():
        if (body := _BODY.fullmatch(saved)) and (name := body[1]) not in _COMPUTED:
            for own, usual in {**_OLD_NAMES, **ENCODERS[model_type].renames}.items():
                name = name.replace(own, usual)
            found[name] = recipe
    refuse_mismatch([name for name in shapes if name not in found], [n for n in found if n not in shapes], where)
    for name, shape in shapes.items():
        check_tensor(name, found[name], shape)
        if "float" not in found[name].dtype.name:
            raise OliveExtError(f"Tensor '{name}' in {where} has the type {found[name].dtype}, and must hold floats.")
    return found
