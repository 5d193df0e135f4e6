"""From a checkpoint's config to a decoder description, and from its tensors to the weights that the graph needs."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.checkpoints.config import Config
from olive_ext.checkpoints.families import BIASES, FAMILIES, Family
from olive_ext.checkpoints.rope import read_rope
from olive_ext.description import Activation, Decoder, GatedMlp, Layer, Rope, SelfAttention
from olive_ext.errors import OliveExtError, some
from olive_ext.quant.prequantized import group_coded
from olive_ext.weights.layout import row_range
from olive_ext.weights.recipe import Recipe

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _attentions(
    config: Config, family: Family, plain: SelfAttention, ignored: Collection[str]
) -> tuple[list[SelfAttention], int]:
    """Each layer's, which is `plain` with its RoPE and its window, and the context."""
    count = config.need("num_hidden_layers", PositiveInt)
    if count > MAX_LAYERS:
        raise config.wrong(f"has {count} layers; the limit is {MAX_LAYERS}")
    kinds = config.get("layer_types", list[Literal["full_attention", "attention", "sliding_attention"]])
    if kinds is not None and len(kinds) != count:
        raise config.wrong(f"has {len(kinds)} entries in 'layer_types' for {count} layers")
    window = config.get("sliding_window", NonNegativeInt)
    # Qwen's switch removes the window. SmolLM3's only fills in `layer_types`.
    switched_off = "use_sliding_window" in family.defaults and not config.is_on("use_sliding_window")
    if switched_off and (kinds is None or "max_window_layers" in family.defaults):
        window = None
    if kinds and "sliding_attention" in kinds and not family.slides:
        raise config.wrong("has sliding layers in 'layer_types', which this family does not support")
    if kinds and window and not family.mixes_layers and set(kinds) != {"sliding_attention"}:
        raise config.wrong("has full layers in 'layer_types', though this family's window is for every layer")
    newer, older = (config.get(key, dict[str, Any]) for key in ("rope_parameters", "rope_scaling"))
    parameters, theta = older or newer or {}, config.need("rope_theta", PositiveFloat)
    two_bases = "rope_local_base_freq" in family.defaults
    local_theta = config.need("rope_local_base_freq", PositiveFloat) if two_bases else theta

    @functools.cache
    def rope_for(kind: str) -> tuple[Rope, int]:
        local = two_bases and kind == "sliding_attention"
        own = parameters.get(kind, {} if local else parameters)
        return read_rope(config, own, local_theta if local else theta, plain.head_size, family, ignored)

    stray_window = kinds is None and not family.slides and "sliding_window" not in ignored
    if kinds is None:
        sliding = [bool(window and family.slides and family.slides(config, i)) for i in range(count)]
        kinds = ["sliding_attention" if slides else "full_attention" for slides in sliding]
    context = max(rope_for(kind)[1] for kind in kinds)
    if context > MAX_CONTEXT:
        raise config.wrong(f"has a context of {context} tokens; the limit is {MAX_CONTEXT}")
    window = window if window and window < context else None
    if window and stray_window:  # transformers heeds it in the cache, and not in a prompt
        raise config.wrong(
            f"sets sliding_window to {window}, but its family has none. If that has no effect on the model, list it "
            "in StreamingOnnxConversion's 'ignore_config_keys'"
        )
    return [
        replace(
            plain,
            rope=rope_for(kind)[0] if family.rotates(config, i) else None,
            window=window if kind == "sliding_attention" else None,
        )
        for i, kind in enumerate(kinds)
    ], context


def describe(values: Mapping[str, Any], name: str, ignored: Collection[str] = ()) -> Decoder:
    """The decoder that the config `values`, of a type in FAMILIES, describe."""
    family = FAMILIES[values["model_type"]]
    config = Config(values, family.defaults, name)
    hidden, heads = config.need("hidden_size", PositiveInt), config.need("num_attention_heads", PositiveInt)
    kv_heads = config.get("num_key_value_heads", PositiveInt, heads)
    if heads % kv_heads:
        raise config.wrong(f"has {heads} attention heads, which {kv_heads} 'num_key_value_heads' do not divide")
    head_size = config.get("head_dim", PositiveInt, hidden // heads)
    activation = config.need(family.activation_key, str)
    activation = family.aliases.get(activation, activation)
    if activation not in _ACTIVATIONS:
        raise config.wrong(f"has '{activation}' for '{family.activation_key}'; use one of {', '.join(_ACTIVATIONS)}")
    plain = SelfAttention(heads, kv_heads, head_size, head_size**-0.5, rope=None, window=None)
    mixers, context = _attentions(config, family, replace(plain, **family.attention(config)), ignored)
    mlp = GatedMlp(config.need(family.intermediate_key, PositiveInt), _ACTIVATIONS[activation])
    biased = {*family.always_biased, *(name for key in family.bias_keys if config.is_on(key) for name in BIASES[key])}
    decoder = Decoder(
        genai_type=family.genai_type,
        vocab=config.need("vocab_size", PositiveInt),
        hidden=hidden,
        context=context,
        layers=tuple(Layer(mixer, mlp) for mixer in mixers),
        epsilon=config.need("rms_norm_eps", PositiveFloat),
        biased=frozenset(biased),
        **family.traits(config),
    )
    config.is_on("tie_word_embeddings")
    # transformers ignores a key that it does not know, but the model's own code may not.
    config.refuse_unread({*ignored, *family.inert}, unknown_too=bool(values.get("auto_map")))
    return decoder


def check_tensor(name: str, recipe: Recipe, shape: tuple[int, ...]) -> None:
    if recipe.shape != shape:
        raise OliveExtError(
            f"Tensor '{name}' has the shape {list(recipe.shape)}, but the config calls for {list(shape)}. "
            "Use the config that came with the weights."
        )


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
    found = {name: recipe for name, recipe in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    shapes = decoder.weight_shapes()
    for fused, parts in FAMILIES[model_type].fused.items():
        for prefix in (f"model.layers.{index}" for index in range(len(decoder.layers))):
            name = f"{prefix}.{fused}.weight"
            if name not in found:
                refuse_mismatch([name], [], where)
            whole, start = found.pop(name), 0
            heights = {part: shapes[part][0] for part in (f"{prefix}.{part}.weight" for part in parts)}
            check_tensor(name, whole, (sum(heights.values()), shapes[next(iter(heights))][1]))
            for part, height in heights.items():
                found[part] = row_range(whole, start, start := start + height)
    for name in found:
        # AutoGPTQ gives every module a bias, of zeros where the model has none. Adding it is right either way.
        weight = found.get(name.removesuffix("bias") + "weight") if name.endswith("_proj.bias") else None
        if name not in shapes and weight is not None and group_coded(weight):
            shapes[name] = weight.shape[:1]
    refuse_mismatch([name for name in shapes if name not in found], [n for n in found if n not in shapes], where)
    for name, shape in shapes.items():
        check_tensor(name, found[name], shape)
        if found[name].dtype.name not in _FLOATS:
            raise OliveExtError(
                f"Tensor '{name}' has the type {found[name].dtype}, and no supported quantization_config explains it."
            )
    return found
