"""What the replies to completions and chats share: a head, choices that come whole or in spans, and the usage."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from olive_ext.runtime.generation import Generation
from olive_ext.serve.log_probs import LogProbs
from olive_ext.serve.sampling_fields import SamplingFields


class Span(NamedTuple):
    """Some tokens of one of a request's answers."""

    number: int
    start: int
    stop: int
    last: bool


def reasoning_tokens(generation: Generation) -> int:
    return next((count for count in range(len(generation.pieces), 0, -1) if generation.pieces[count - 1].reasoning), 0)


class Reply:
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]
    """Of the whole reply, and of a chunk."""

    def __init__(self, fields: SamplingFields, generations: Sequence[Generation], model: str) -> None:
        self.fields, self.generations = fields, generations
        identity, kind = f"{self.id_prefix}-{secrets.token_hex(12)}", self.kinds[fields.stream]
        self.head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    def content(self, span: Span) -> dict[str, Any]:
        raise NotImplementedError

    def opening(self) -> Iterator[dict[str, Any]]:
        """The choices that a stream begins with."""
        yield from ()

    def log_probs(self, generation: Generation, alternatives: int) -> LogProbs:
        return LogProbs(generation, alternatives, as_ids=self.fields.return_tokens_as_token_ids)

    def choice(self, span: Span) -> dict[str, Any]:
        fields, generation, reason = self.fields, self.generations[span.number], None
        if span.last:
            reason = (
                "length" if generation.finish_reason == "length" else "tool_calls" if generation.tool_calls else "stop"
            )
        choice = {"index": span.number, "logprobs": None, **self.content(span), "finish_reason": reason}
        if fields.return_token_ids:
            choice["token_ids"] = generation.sequence[generation.prompt_tokens :][span.start : span.stop]
            choice |= {} if span.start else {"prompt_token_ids": generation.request.prompt}
        if fields.prompt_logprobs is not None and not span.start:
            choice["prompt_logprobs"] = self.log_probs(generation, fields.prompt_logprobs).for_prompt()
        return choice

    def choices(self) -> Iterator[dict[str, Any]]:
        return (self.choice(Span(number, 0, len(one.pieces), True)) for number, one in enumerate(self.generations))

    def usage(self, *, final: bool = True) -> dict[str, Any]:
        """A prompt counts once, however many answers it gets."""
        prompts = self.generations[:: self.fields.n]
        read, written = sum(one.prompt_tokens for one in prompts), sum(len(one.pieces) for one in self.generations)
        usage: dict[str, Any] = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if final:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(one.reused_tokens for one in prompts)}
            usage["completion_tokens_details"] = {"reasoning_tokens": sum(map(reasoning_tokens, self.generations))}
        return usage
