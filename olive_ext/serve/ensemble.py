"""The inputs and outputs of TensorRT-LLM's ensemble, for our server and for the packages."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from olive_ext.common.documents import parse_json
from olive_ext.runtime import options
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve.fields import BadField, Fields

NAME, VERSION = "ensemble", "1"
REQUIRED, LISTS = ("text_input", "max_tokens"), ("stop_words", "bad_words", "output_log_probs")
INPUTS = {
    **dict.fromkeys(("text_input", "stop_words", "bad_words"), "BYTES"),
    **dict.fromkeys(("max_tokens", "end_id", "pad_id", "top_k", "min_length", "min_tokens", "beam_width"), "INT32"),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"), "FP32"),
    **dict.fromkeys(("stream", "return_log_probs", "exclude_input_in_output"), "BOOL"),
    **{"length_penalty": "FP32", "random_seed": "UINT64", "seed": "UINT64", "min_p": "FP32"},
    **dict.fromkeys(("guided_decoding_guide_type", "guided_decoding_guide"), "BYTES"),
}
OUTPUTS = {"text_output": "BYTES", "cum_log_probs": "FP32", "output_log_probs": "FP32"}


class Ensemble(Fields):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("beam_width", "num_return_sequences"), (1,)),
        **dict.fromkeys(("return_context_logits", "return_generation_logits"), (False,)),
        "length_penalty": (1, 0),
    }

    id: str | None = None
    text_input: str
    max_tokens: options.Count
    stop_words: options.Words = []
    bad_words: options.Words = []
    end_id: Annotated[int, Field(ge=-1)] | None = None
    pad_id: int | None = None
    """No sequence is ever padded with a token, so any will do."""
    stream: bool = False
    temperature: options.Temperature | None = None
    top_k: options.TopK = 0
    top_p: Annotated[float, Field(le=1)] = 0
    min_p: options.Share = 0
    random_seed: options.Seed | None = None
    seed: options.Seed | None = None
    min_length: options.TokenId = 0
    min_tokens: options.TokenId = 0
    repetition_penalty: options.Repetition = 1
    presence_penalty: options.Penalty = 0
    frequency_penalty: options.Penalty = 0
    return_log_probs: bool = False
    exclude_input_in_output: bool = False
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: str = ""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Inputs may stand inside `parameters`, and a single value may come as a list of one."""
        nested = given.get("parameters") or {}
        if not isinstance(nested, dict):
            raise BadField("'parameters' must be an object, in braces.", "parameters")
        if twice := next((name for name in nested if name in given and given[name] != nested[name]), None):
            raise BadField(f"'{twice}' is given twice, with different values.", twice)
        flat = {name: value for name, value in {**given, **nested}.items() if name != "parameters"}
        return super().of({name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in flat.items()})

    def whole(self) -> Self:
        if self.stream:
            raise BadField("This route cannot honour 'stream'; only generate_stream can.", "stream")
        return self

    def _form(self) -> dict[str, Any]:
        kind, guide = self.guided_decoding_guide_type, self.guided_decoding_guide
        if guide and not kind:
            raise BadField("A guide needs a 'guided_decoding_guide_type'.", "guided_decoding_guide_type")
        if kind == "json_schema":
            return {"json_schema": parse_json(guide.encode(errors="replace"), "'guided_decoding_guide'")}
        forms: dict[str, dict[str, Any]] = {
            "json": {"json_schema": {"type": "object"}},
            "regex": {"regex": guide},
            "ebnf_grammar": {"grammar": guide},
        }
        return forms.get(kind, {})

    def prepare(self, model: Model) -> Generation:
        same = {"max_tokens", "stop_words", "bad_words", "temperature", "top_k", "min_p"}
        return model.prepare(
            self.text_input,
            raw=True,
            model_defaults=False,
            **self._form(),
            **self.model_dump(include={*same, "repetition_penalty", "presence_penalty", "frequency_penalty"}),
            top_p=self.top_p if self.top_p > 0 else None,
            seed=self.random_seed if self.seed is None else self.seed,
            min_tokens=max(self.min_length, self.min_tokens),
            end_ids=None if self.end_id is None else [self.end_id] if self.end_id >= 0 else [],
            keep_stop_word=True,
            log_probs=self.return_log_probs,
        )

    def outputs(self, generation: Generation, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        """For some of the tokens when streaming, and otherwise for all, after the prompt."""
        prompt = "" if self.stream or self.exclude_input_in_output else self.text_input
        found: dict[str, Any] = {"text_output": prompt + "".join(piece.text for piece in generation.pieces[start:stop])}
        if self.return_log_probs:
            log_probs = generation.log_probs[:stop]
            found |= {"cum_log_probs": sum(log_probs), "output_log_probs": log_probs[start:]}
        return found

    def reply(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {**({"id": self.id} if self.id else {}), "model_name": NAME, "model_version": VERSION, **outputs}
