"""The fields that completions and chats share, in OpenAI's, vLLM's and llama.cpp's spellings."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from olive_ext.common.documents import parse_json
from olive_ext.runtime import options
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model, Prompt
from olive_ext.serve.fields import BadField, OpenAiFields

MAX_ANSWERS = 128
"""In one request: its prompts times `n`."""
_USUAL_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
_SAME = {
    *("top_p", "top_k", "min_p", "typical_p", "seed", "logit_bias", "bad_words", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


def _unless(unset: Any, meaning: Any = None) -> BeforeValidator:
    return BeforeValidator(lambda value: meaning if value == unset else value)


def _biases(given: Any) -> Any:
    """llama.cpp also takes pairs, and false for a ban."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = {str(token): bias for token, bias in given}
    return (
        {token: -100 if bias is False else bias for token, bias in given.items()} if isinstance(given, dict) else given
    )


def _schema(given: Any) -> Any:
    return parse_json(given.encode(errors="replace"), "The schema") if isinstance(given, str) else given


Schema = Annotated[dict[str, Any], BeforeValidator(_schema)]


class _StreamOptions(BaseModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(BaseModel):
    content: Schema = Field(alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: Schema | None = Field(None, alias="schema")

    def form(self) -> dict[str, Any] | None:
        schema = self.json_schema.content if self.json_schema else self.content
        if self.type == "json_schema" and schema is None:
            raise BadField("A 'response_format' of the type json_schema needs 'json_schema.schema'.", "response_format")
        if self.type == "json_object":
            return schema or {"type": "object"}
        return None if self.type == "text" else schema


class _StructuredOutputs(OpenAiFields):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {"structural_tag": (), "whitespace_pattern": ()}
    aliases: ClassVar[dict[str, str]] = {"json": "json_schema"}

    json_schema: Schema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class SamplingFields(OpenAiFields):
    aliases: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("max_completion_tokens", "n_predict"), "max_tokens"),
        **{"n_cmpl": "n", "typ_p": "typical_p", "repeat_penalty": "repetition_penalty"},
        **{"guided_json": "json_schema", "guided_grammar": "grammar"},
    }
    inert: ClassVar[frozenset[str]] = OpenAiFields.inert | {
        *("cache_prompt", "id_slot", "n_keep", "n_cache_reuse", "timings_per_token", "return_progress", "prediction"),
        *("guided_decoding_backend", "spaces_between_special_tokens", "sse_ping_interval"),
        # These only tune what `idle` leaves off.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "length_penalty", "early_stopping"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(
            ("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "n_probs", "n_indent"), (0,)
        ),
        **dict.fromkeys(("use_beam_search", "post_sampling_probs", "grammar_lazy"), (False,)),
        **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
        **dict.fromkeys(("lora", "logits_processors"), ([],)),
        "samplers": (_USUAL_ORDER, [name for name in _USUAL_ORDER if name not in ("penalties", "top_n_sigma")], []),
        **{"min_keep": (0, 1), "best_of": (1,), "prompt_embeds": (), "structural_tag": ()},
    }

    max_tokens: Annotated[Annotated[int, Field(ge=0)] | None, _unless(-1, 2**62)] = None
    min_tokens: options.TokenId = 0
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    temperature: options.Temperature | None = None
    top_p: options.Share | None = None
    top_k: Annotated[options.TopK | None, _unless(-1, 0)] = None
    min_p: options.Share | None = None
    typical_p: options.Share | None = None
    repetition_penalty: options.Repetition | None = None
    repeat_last_n: Annotated[options.TokenId | None, _unless(-1)] = None
    presence_penalty: options.Penalty = 0
    frequency_penalty: options.Penalty = 0
    logit_bias: Annotated[options.Biases, BeforeValidator(_biases)] = {}
    allowed_token_ids: options.TokenIds = []
    bad_words: options.Words = []
    seed: Annotated[options.Seed | None, _unless(-1)] = None
    stop: options.Words = []
    stop_token_ids: options.TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: options.Count | Literal[-1] | None = None

    response_format: _ResponseFormat = _ResponseFormat.model_construct(type="text")
    structured_outputs: dict[str, Any] = {}
    json_schema: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    grammar: str = ""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    echo: bool = False
    prompt_logprobs: options.Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def alternatives(self) -> int | None:
        """How many are wanted beside each token's log-probability, if that is."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        return self.n

    def _forms(self) -> dict[str, Any]:
        nested = _StructuredOutputs.of(self.structured_outputs)
        schemas = self.response_format.form(), self.json_schema, nested.json_schema
        any_object = {"type": "object"} if nested.json_object else None
        return {
            "json_schema": next((schema for schema in schemas if schema is not None), any_object),
            "regex": self.guided_regex or nested.regex,
            "choices": self.guided_choice or nested.choice,
            "grammar": self.grammar or nested.grammar,
        }

    def answers(self, model: Model, prompt: Prompt, usual_tokens: int, **more: Any) -> list[Generation]:
        """`n` of them. Each gets as many of the tokens that are asked for as fit."""
        keep = model.context - 1 if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        more["prompt_log_probs"] = more.get("prompt_log_probs") or self.prompt_logprobs is not None
        first = model.prepare(
            prompt,
            usual_tokens=self.max_tokens or usual_tokens,
            max_tokens=0 if self.max_tokens == 0 else None,
            temperature=model.defaults.get("temperature", 1) if self.temperature is None else self.temperature,
            repetition_window=self.repeat_last_n,
            allowed_ids=self.allowed_token_ids,
            stop_words=self.stop,
            stop_ids=self.stop_token_ids,
            keep_stop_word=self.include_stop_str_in_output,
            end_ids=[] if self.ignore_eos else None,
            keep_special_tokens=not self.skip_special_tokens,
            keep_last=keep,
            log_probs=self.alternatives is not None,
            top_log_probs=max(self.alternatives or 0, self.prompt_logprobs or 0),
            **self.model_dump(include=_SAME),
            **self._forms(),
            **more,
        )
        return [first, *map(first.sibling, range(1, self.n))]
