"""A user's defaults for generating in GenAI. The graph carries them until its genai_config.json is written."""

import json
from typing import Any

import onnx_ir as ir
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from olive_ext.errors import OliveExtError
from olive_ext.graph.genai import recorded_decoder
from olive_ext.providers.table import Provider

_KEY = "olive_ext.search"


class GenaiSearch(BaseModel):
    """GenAI refuses a whole config for one key that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    max_length: PositiveInt | None = None
    min_length: NonNegativeInt | None = None
    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_k: NonNegativeInt | None = None
    top_p: NonNegativeFloat | None = None
    repetition_penalty: PositiveFloat | None = None
    length_penalty: float | None = None
    diversity_penalty: float | None = None
    no_repeat_ngram_size: NonNegativeInt | None = None
    num_beams: PositiveInt | None = None
    num_return_sequences: PositiveInt | None = None
    early_stopping: bool | None = None
    past_present_share_buffer: bool | None = None
    random_seed: int | None = None
    batch_size: PositiveInt | None = None
    chunk_size: PositiveInt | None = None


def record_search(model: ir.Model, search: GenaiSearch, provider: Provider) -> None:
    context = (recorded_decoder(model) or {})["context_length"]
    if (search.max_length or 0) > context:
        raise OliveExtError(f"'search' asks for a 'max_length' of {search.max_length}, and the model has {context}.")
    if search.past_present_share_buffer is False and not provider.separate_past:
        raise OliveExtError(f"{provider.title} needs 'past_present_share_buffer'. Remove it from 'search'.")
    if search.chunk_size and not provider.chunked_prefill:
        raise OliveExtError(f"{provider.title} cannot prefill in chunks. Remove 'chunk_size' from 'search'.")
    model.metadata_props[_KEY] = search.model_dump_json(exclude_none=True)


def recorded_search(model: ir.Model) -> dict[str, Any]:
    return json.loads(model.metadata_props.get(_KEY, "{}"))
