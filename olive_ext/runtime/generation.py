"""One answer in the making: sampling, stopping and streaming, whichever backend gives the logits."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from olive_ext.runtime.detokenizer import Detokenizer
from olive_ext.runtime.options import Options
from olive_ext.runtime.sampling import Sampler
from olive_ext.runtime.stop_matcher import StopMatcher, any_of
from olive_ext.runtime.tokenizer import Tokenizer

Finish = Literal["end", "stop", "length", "cancelled", "error"]
_SINGLE_BANS = 8


class Request(NamedTuple):
    prompt: Sequence[int]
    options: Options
    max_tokens: int
    end_ids: frozenset[int]
    prefix: np.ndarray | None
    """The embeddings of the prompt's first positions."""
    continues_text: bool
    """False for a chat's answer, which starts without a space."""
    repeatable: bool
    """False lets it build on any cached tokens, whose last digits depend on how they came to be there."""


class Generation:
    """Iterate over it for the text as it comes, or call `wait`."""

    def __init__(self, request: Request, tokenizer: Tokenizer, advance: Callable[["Generation"], object]) -> None:
        self.request, self._tokenizer, self._advance = request, tokenizer, advance
        options = request.options
        self.sequence = list(request.prompt)
        self.prefill_tokens = len(self.sequence)
        self.pieces: list[str] = []
        """The text that each token released, which may be none."""
        self.log_probs: list[float] = []
        self.finish_reason: Finish | None = None
        self.error: Exception | None = None
        self.reused_tokens = 0
        self.on_change: Callable[[], None] = lambda: None
        self._sampler = Sampler(options, request.prompt[0 if request.prefix is None else len(request.prefix) :])
        self._detokenizer = Detokenizer(tokenizer, request.prompt if request.continues_text else ())
        self._stop_matcher = StopMatcher(options.stop_words, options.keep_stop_word)
        self._bad, self._reach, self._tail = any_of(options.bad_words), max(map(len, options.bad_words), default=0), ""
        self._banned = [tokenizer.specials[word] for word in options.bad_words if word in tokenizer.specials]
        self._made = self._first = self._last = time.perf_counter()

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
        return "".join(self.pieces)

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
        shown = 0
        try:
            while True:
                finished = self.finish_reason is not None
                fresh = self.pieces[shown:]
                shown += len(fresh)
                yield from filter(None, fresh)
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
            self.on_change()

    def _choose(self, logits: np.ndarray) -> int:
        scores, bad = self._sampler.scores(logits), self._bad
        if self._banned:
            scores[self._banned] = -np.inf
        if len(self.pieces) < self.request.options.min_tokens:
            scores[list(self.request.end_ids)] = -np.inf
        for attempt in count():
            token = self._sampler.choose(scores)
            if bad is None or not bad.search(self._tail + self._detokenizer.peek(token)):
                break
            scores[token] = -np.inf
            if attempt == _SINGLE_BANS:
                spellings = enumerate(self._tokenizer.spellings[: len(scores)])
                scores[[other for other, text in spellings if bad.search(self._tail + text)]] = -np.inf
        return token

    def take(self, logits: np.ndarray) -> None:
        """Add the next token. The logits may be changed."""
        token = self._choose(logits.copy() if self.request.options.log_probs else logits)
        if self.request.options.log_probs:
            shifted = logits.astype(np.float64) - logits.max()
            self.log_probs.append(float(shifted[token] - np.log(np.exp(shifted).sum())))
        self._sampler.note(token)
        self.sequence.append(token)
        reason: Finish | None = "length" if len(self.sequence) == self.room else None
        reason, text = ("end", "") if token in self.request.end_ids else (reason, self._detokenizer.add(token))
        self._tail = (self._tail + text)[-self._reach :] if self._bad else ""
        text = self._stop_matcher.add(text)
        reason = "stop" if self._stop_matcher.stopped else reason
        self._last = time.perf_counter()
        self._first = self._first if self.pieces else self._last
        self.pieces.append(text + (self._stop_matcher.held if reason else ""))
        if reason:
            self.finish(reason)
        else:
            self.on_change()
