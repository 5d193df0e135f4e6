"""config.json, read so that each setting is honoured, refused, or ignored as transformers ignores it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from olive_ext.errors import OliveExtError, some

# Settings with no effect on the logits: records, training, generation and other runtimes' hints.
_INERT = re.compile(
    r"_.*|.*_version|.*_token_ids?|.*dropout.*|.*_pdrop|unsloth.*|.*_config_path|initializer_.*|is_\w+_config"
    r"|architectures|auto_map|model_type|model_name|name_or_path|(torch_)?dtype|use_bfloat16|use_cache|return_dict.*"
    r"|pretraining_tp|gradient_checkpointing|cache_implementation|attn_implementation|use_flash_attn.*|flash_attn.*"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params|tokenizer_.*|prefix|is_decoder"
    r"|output_(attentions|hidden_states|scores|past)|torchscript|chunk_size_feed_forward|tf_legacy_loss"
    r"|transformers\.js_config|quantization_config|compression_config|(base_model_)?[tpe]p_plan"
    r"|max_(sequence_length|seq_len|length|new_tokens)|min_length|model_max_length|seq_length|do_sample|temperature"
    r"|top_[kp]|typical_p|num_beams|num_beam_groups|num_return_sequences|\w+_penalty|.*no_repeat_ngram_size"
    r"|early_stopping|bad_words_ids|(begin_)?suppress_tokens|remove_invalid_values|pad_vocab_size_multiple"
    r"|(attention|mlp|lm_head)_bias|use_sliding_window|max_window_layers"
)
# Settings that transformers acts on in every family, with the values at which they change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "transformers_weights": (None, "model.safetensors", "model.safetensors.index.json"),
    **dict.fromkeys(("attention_chunk_size", "kv_sharing_modes"), (None,)),
    **dict.fromkeys(("per_layer_config", "pruned_heads"), (None, {})),
    **dict.fromkeys(("use_bidirectional_attention", "num_kv_shared_layers"), (None, False)),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), (None, False)),
}


class Config:
    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any], name: str) -> None:
        self._values, self._defaults, self.name = values, defaults, name
        self._seen: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The setting as type `kind`. An absent one is the family's default, and then `default`; null is `default`."""
        self._seen.add(key)
        value = self._values.get(key, self._defaults.get(key))
        if value is None:
            return default
        try:
            return TypeAdapter(kind).validate_python(value, strict=isinstance(value, str))
        except ValidationError as error:
            raise self.wrong(f"has {value!r:.60} for '{key}': {error.errors()[0]['msg'].lower()}") from None

    def is_on(self, key: str, default: bool = False) -> bool:
        """A switch, which null turns off."""
        return bool(self.get(key, bool, default and key not in self._values))

    def need(self, key: str, kind: Any) -> Any:
        value = self.get(key, kind)
        if value is None:
            raise self.wrong(f"lacks '{key}'")
        return value

    def wrong(self, complaint: str) -> OliveExtError:
        return OliveExtError(f"{self.name} {complaint}.")

    def refuse_unread(self, ignored: Collection[str], *, unknown_too: bool) -> None:
        """Refuse the settings that were not looked at, though transformers acts on them."""

        def matters(key: str, value: Any) -> bool:
            if key in NEUTRAL:
                return value not in NEUTRAL[key]
            return unknown_too and value is not None and not _INERT.fullmatch(key)

        unread = [
            f"{key} to {json.dumps(value):.40}"
            for key, value in self._values.items()
            if key not in self._seen and key not in ignored and matters(key, value)
        ]
        if unread:
            raise self.wrong(
                f"sets {some(unread, 10)}, which the conversion cannot honour. If that has no effect on the "
                "model, list it in the pass's 'ignore_config_keys'"
            )


def with_floats(value: Any) -> Any:
    """transformers 5 writes the numbers that JSON lacks as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
            return float(value["__float__"])
        return {key: with_floats(inner) for key, inner in value.items()}
    return list(map(with_floats, value)) if isinstance(value, list) else value
