"""Constrained decoding: llguidance says which tokens keep an answer inside its grammar."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.runtime.answer_parser import Layout
from olive_ext.runtime.grammar import grammar_of
from olive_ext.runtime.options import Options
from olive_ext.runtime.tokenizer import Tokenizer

_STACK = 128 * MIB
"""llguidance recurses along a chain of references, and would end the process on an ordinary thread's stack."""
_LIMITS = LLParserLimits(max_items_in_row=10_000, max_lexer_states=50_000, verbose_errors=False)
_KEPT = 8
_starting = threading.Lock()


def _cause(matcher: Any) -> str:
    return matcher.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2][:300]


def _compiled(vocabulary: Any, grammar: str) -> Any:
    with ThreadPoolExecutor(1) as pool:
        with _starting:
            usual = threading.stack_size(_STACK)
            try:
                compiling = pool.submit(LLMatcher, vocabulary, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        matcher = compiling.result()
    matcher.compute_bitmask()
    if matcher.is_error():
        raise OliveExtError(f"The answer cannot be held to this schema or grammar: {_cause(matcher)}")
    return matcher


class Constraint:
    """One answer's way through a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OliveExtError(f"The answer could not be held to its schema or grammar: {_cause(self._matcher)}")

    def mask(self, scores: np.ndarray) -> None:
        bits = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(scores, np.unpackbits(bits, count=len(scores), bitorder="little").view(bool), -np.inf)

    def add(self, token: int) -> bool:
        """Returns whether nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()


class Grammars:
    """Compiles grammars for one model. Only the last few are kept, so a request that waits holds just its text."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_ids: Collection[int]) -> None:
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_json(), max(vocab, tokenizer.size), sorted(end_ids) or None)
        except ValueError as error:
            raise OliveExtError(f"llguidance cannot use this model's tokenizer: {error!s:.300}") from None
        self.end_ids = frozenset(self._vocabulary.eos_tokens)
        self._specials = {name: id for name, id in tokenizer.added.items() if self._vocabulary.is_special_token(id)}
        self._compiled = lru_cache(_KEPT)(partial(_compiled, self._vocabulary))

    def starter(self, options: Options, layout: Layout | None) -> Callable[[], Constraint]:
        """Raises now if the grammar cannot be used."""
        grammar = grammar_of(options, layout, self._specials)
        self._compiled(grammar)
        return lambda: Constraint(self._compiled(grammar).deep_copy())
