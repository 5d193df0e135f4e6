"""The fields and the reply of /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt

from olive_ext.runtime import options
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model
from olive_ext.serve.choices import Reply, Span
from olive_ext.serve.sampling_fields import MAX_ANSWERS, SamplingFields

_USUAL_TOKENS = 16
Text = str | Annotated[list[StrictInt], Field(fail_fast=True)]


def as_batch(value: Any) -> Any:
    """A text or a list of ids is a batch of one."""
    return value if isinstance(value, list) and (not value or isinstance(value[0], str | list)) else [value]


class Completion(SamplingFields):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = SamplingFields.idle | {"suffix": ("",)}

    prompt: Annotated[
        list[Text], Field(min_length=1, max_length=MAX_ANSWERS, fail_fast=True), BeforeValidator(as_batch)
    ]
    logprobs: Annotated[options.Alternatives | None, BeforeValidator(lambda n: None if n is False else n)] = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def count(self) -> int:
        return len(self.prompt) * self.n

    def prepare(self, model: Model) -> list[Generation]:
        scored = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        more = {"raw": True, "start_token": self.add_special_tokens, "prompt_log_probs": scored}
        return [one for prompt in self.prompt for one in self.answers(model, prompt, _USUAL_TOKENS, **more)]


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    fields: Completion

    def __init__(self, fields: Completion, generations: Sequence[Generation], model: str) -> None:
        super().__init__(fields, generations, model)
        self._offsets = [0] * len(generations)

    def content(self, span: Span) -> dict[str, Any]:
        fields, generation = self.fields, self.generations[span.number]
        text, scores = "".join(piece.text for piece in generation.pieces[span.start : span.stop]), generation.scores
        scores, first = scores[span.start : span.stop], None
        if fields.echo and not span.start:
            prompt = fields.prompt[span.number // fields.n]
            text = (prompt if isinstance(prompt, str) else generation.tokenizer.decode(prompt)) + text
            scores, first = generation.prompt_scores + scores, generation.request.prompt[0]
        if fields.logprobs is None:
            return {"text": text}
        found = self.log_probs(generation, fields.logprobs).for_completion(scores, self._offsets[span.number], first)
        self._offsets[span.number] += sum(map(len, found["tokens"]))
        return {"text": text, "logprobs": found}
