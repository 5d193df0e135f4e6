"""genai_config.json, which is derived from the finished graph so that the two cannot disagree."""

import json
from typing import Any

import onnx_ir as ir

from olive_ext.description import Decoder, SelfAttention, ShortConv
from olive_ext.formats.derive import is_recurrent, state_output
from olive_ext.formats.memory import USUAL_CONTEXT
from olive_ext.formats.spec import CAPTURABLE, IN_PLACE, INPUTS_EMBEDS, USE_CACHE_BRANCH, WITHOUT_ARENA
from olive_ext.graph.merge import takes_past
from olive_ext.providers import webgpu
from olive_ext.providers.table import CUDA, CUDA_SETTINGS, WEBGPU, Provider
from olive_ext.providers.webgpu import SAFE_STEP

_KEY = "olive_ext.decoder"
_CONV_STATE = "past_key_values.%d.conv_state"


def record_decoder(model: ir.Model, decoder: Decoder, token_ids: dict[str, Any]) -> None:
    attention = decoder.attentions[0]
    sizes: dict[str, Any] = {
        "head_size": attention.head_size,
        "hidden_size": decoder.hidden,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "num_hidden_layers": len(decoder.layers),
    }
    if taps := next((layer.mixer.taps for layer in decoder.layers if isinstance(layer.mixer, ShortConv)), None):
        types = ["full_attention" if isinstance(layer.mixer, SelfAttention) else "conv" for layer in decoder.layers]
        sizes |= {"layer_types": types, "conv_cache_size": taps - 1}
    section = {"type": decoder.genai_type, "context_length": decoder.context, "vocab_size": decoder.vocab}
    model.metadata_props[_KEY] = json.dumps({**section, **token_ids, "decoder": sizes})


def recorded_decoder(model: ir.Model) -> dict[str, Any] | None:
    """The `model` section of genai_config.json, for a graph that the builder made."""
    return json.loads(model.metadata_props[_KEY]) if _KEY in model.metadata_props else None


def genai_config(model: ir.Model, filename: str, provider: Provider) -> dict[str, Any] | None:
    """None for a graph that GenAI cannot drive."""
    section = recorded_decoder(model)
    if section is None or not takes_past(model) or any(value.name == USE_CACHE_BRANCH for value in model.graph.inputs):
        return None
    settings = webgpu.settings(capture=CAPTURABLE in model.metadata_props) if provider is WEBGPU else {}
    settings |= CUDA_SETTINGS if provider is CUDA else {}
    options: dict[str, Any] = {"provider_options": [{provider.kind: settings}] if provider.is_gpu else []}
    caches = [value for value in model.graph.inputs if state_output(value.name) and not is_recurrent(value.name)]
    cache = caches[0].shape
    assert cache is not None
    in_place = IN_PLACE in model.metadata_props
    fused = sum(node.op_type == "GroupQueryAttention" for node in model.graph) == len(caches) // 2
    # Without the arena each generator's decoding buffer is kept. It is small only where attention is one kernel.
    if provider.compiles_steps and fused and cache[3] in provider.fused_head_sizes:
        options |= WITHOUT_ARENA
    section["decoder"] |= {"num_key_value_heads": cache[1], "head_size": cache[3]}  # the fuser may have widened heads
    section["decoder"] |= {"filename": filename, "session_options": options}
    if any(value.name == INPUTS_EMBEDS for value in model.graph.inputs):
        section["decoder"]["inputs"] = {INPUTS_EMBEDS: INPUTS_EMBEDS}
    if "conv_cache_size" in section["decoder"]:
        section["decoder"].setdefault("inputs", {})["past_conv_names"] = _CONV_STATE
        section["decoder"]["outputs"] = {"present_conv_names": state_output(_CONV_STATE)}
    search = {"max_length": min(section["context_length"], USUAL_CONTEXT), "past_present_share_buffer": in_place}
    if provider is WEBGPU:
        search["chunk_size"] = SAFE_STEP
    return {"model": section, "search": search}
