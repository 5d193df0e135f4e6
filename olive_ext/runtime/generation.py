"""One answer in the making: sampling, stopping and streaming, whichever backend gives the logits."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import count
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from olive_ext.runtime.answer_parser import Layout, Piece, parser_for
from olive_ext.runtime.bad_words import BadWords
from olive_ext.runtime.call_formats import ToolCall
from olive_ext.runtime.detokenizer import Detokenizer
from olive_ext.runtime.options import Options
from olive_ext.runtime.sampling import Sampler, Scored, score
from olive_ext.runtime.stop_matcher import StopMatcher
from olive_ext.runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from olive_ext.runtime.constraint import Constraint

Finish = Literal["end", "stop", "length", "cancelled", "error"]
_SINGLE_BANS = 8


class Request(NamedTuple):
    prompt: Sequence[int]
    options: Options
    max_tokens: int
    end_ids: frozenset[int]
    prefix: np.ndarray | None
    """The embeddings of the prompt's first positions."""
    layout: Layout | None
    """None where a text is continued without the chat template."""
    constrain: Callable[[], "Constraint"] | None
    repeatable: bool
    """False lets it build on any cached tokens, whose last digits depend on how they came to be there."""


class Generation:
    """Iterate over it for the text as it comes, or over `parts` for reasoning and calls too, or call `wait`."""

    def __init__(self, request: Request, tokenizer: Tokenizer, advance: Callable[["Generation"], object]) -> None:
        self.request, self.tokenizer, self._advance = request, tokenizer, advance
        options, layout, embedded = (
            request.options,
            request.layout,
            0 if request.prefix is None else len(request.prefix),
        )
        # A graph gives only the last token's logits, so a prompt that is scored goes in token by token.
        self.sequence = list(request.prompt[: embedded or 1] if options.prompt_log_probs else request.prompt)
        self.prefill_tokens = len(self.sequence)
        self.pieces: list[Piece] = []
        """One for each token."""
        self.scores: list[Scored] = []
        self.prompt_scores: list[Scored] = []
        """From the second token on, or from the first after a prefix."""
        self.finish_reason: Finish | None = None
        self.error: Exception | None = None
        self.reused_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.on_change: Callable[[], None] = lambda: None
        self._sampler = Sampler(options, request.prompt[embedded:])
        self._detokenizer = Detokenizer(
            tokenizer, () if layout and not options.continue_final_message else request.prompt
        )
        self._shown = {token: name for name, token in tokenizer.specials.items()} if options.keep_special_tokens else {}
        self._shown |= layout.markers if layout else {}
        self._parser = parser_for(layout) if layout else None
        self._stop_matcher = StopMatcher(() if options.is_fixed else options.stop_words, options.keep_stop_word)
        self._bad = BadWords(options.bad_words, tokenizer) if options.bad_words else None
        self._constraint: Constraint | None = None
        self._made = self._first = self._last = time.perf_counter()

    def sibling(self, number: int) -> "Generation":
        """Another answer to the same prompt, whose seed is that much higher. Neither may have started."""
        options = self.request.options
        options = options if options.seed is None else options.model_copy(update={"seed": options.seed + number})
        return Generation(self.request._replace(options=options), self.tokenizer, self._advance)

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.prompt)

    @property
    def room(self) -> int:
        """The longest that the sequence may get."""
        return self.prompt_tokens + self.request.max_tokens

    @property
    def tokens(self) -> list[int]:
        """The generated ids, with the end token if there was one."""
        return self.sequence[self.prompt_tokens :]

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for piece in self.pieces for call in piece.calls]

    @property
    def log_probs(self) -> list[float]:
        return [one.log_prob for one in self.scores]

    @property
    def prompt_log_probs(self) -> list[float]:
        return [one.log_prob for one in self.prompt_scores]

    @property
    def first_token_seconds(self) -> float:
        return self._first - self._made

    @property
    def seconds(self) -> float:
        return self._last - self._made

    @property
    def tokens_per_second(self) -> float | None:
        """After the first token."""
        return (len(self.pieces) - 1) / (self._last - self._first) if self._last > self._first else None

    def __iter__(self) -> Iterator[str]:
        with closing(self.parts()) as parts:
            yield from (piece.text for piece in parts if piece.text)

    def parts(self) -> Generator[Piece, None, None]:
        shown = 0
        try:
            while True:
                finished = self.finish_reason is not None
                fresh = self.pieces[shown:]
                shown += len(fresh)
                yield from filter(any, fresh)
                if finished:
                    break
                self._advance(self)
        finally:
            self.cancel()
        if self.error:
            raise self.error

    def wait(self) -> "Generation":
        for _ in self:
            pass
        return self

    def cancel(self) -> None:
        """Its place is freed before the next step."""
        self.finish("cancelled")

    def finish(self, reason: Finish, error: Exception | None = None) -> None:
        if self.finish_reason is None:
            self.error, self.finish_reason = error, reason
            self._advance = lambda _: None  # so that a model that is dropped closes its files at once
            self._constraint = None
            self.on_change()

    def _choose(self, logits: np.ndarray, constraint: "Constraint | None") -> int:
        scores, bad = self._sampler.scores(logits), self._bad
        if bad and bad.specials:
            scores[bad.specials] = -np.inf
        if len(self.pieces) < self.request.options.min_tokens:
            scores[list(self.request.end_ids)] = -np.inf
        if constraint:
            constraint.mask(scores)
        for attempt in count():
            token = self._sampler.choose(scores)
            if bad is None or not bad.completed_by(self._detokenizer.peek(token)):
                break
            scores[token] = -np.inf
            if attempt == _SINGLE_BANS:
                others = bad.completing_tokens()
                scores[others[others < len(scores)]] = -np.inf
        return token

    def _piece(self, token: int, reason: Finish | None) -> tuple[Piece, Finish | None]:
        """What the token releases, and why the answer ends with it."""
        if token in self.request.end_ids:
            reason, text = "end", ""
        else:
            text = self._shown.get(token) or self._detokenizer.add(token)
        if self._bad:
            self._bad.add(text)
        piece = self._parser.add(text, last=reason is not None) if self._parser else Piece(text)
        reason = "end" if self._parser and self._parser.done else reason
        text = self._stop_matcher.add(piece.text)
        reason = "stop" if self._stop_matcher.stopped else reason
        return piece._replace(text=text + (self._stop_matcher.held if reason else "")), reason

    def _score_prompt(self, logits: np.ndarray) -> None:
        if len(self.sequence) < self.prompt_tokens:
            token = self.request.prompt[len(self.sequence)]
            self.prompt_scores.append(score(logits, token, self.request.options.top_log_probs))
            self.sequence.append(token)
        if len(self.sequence) == self.room:
            self._first = self._last = time.perf_counter()
            self.finish("length")

    def take(self, logits: np.ndarray) -> None:
        """Add the next token. The logits may be changed."""
        request, options = self.request, self.request.options
        if len(self.sequence) < self.prompt_tokens or not request.max_tokens:
            return self._score_prompt(logits)
        constraint = self._constraint = self._constraint or (request.constrain() if request.constrain else None)
        scored = options.log_probs or options.top_log_probs
        token = self._choose(logits.copy() if scored else logits, constraint)
        complete = constraint is not None and token not in request.end_ids and constraint.add(token)
        if scored:
            self.scores.append(score(logits, token, options.top_log_probs))
        self._sampler.note(token)
        self.sequence.append(token)
        piece, reason = self._piece(token, "end" if complete else "length" if len(self.sequence) == self.room else None)
        self._last = time.perf_counter()
        self._first = self._first if self.pieces else self._last
        self.pieces.append(piece)
        if reason:
            self.finish(reason)
        else:
            self.on_change()
