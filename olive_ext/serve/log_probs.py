"""Log-probabilities in the shapes of OpenAI's and vLLM's replies."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from olive_ext.runtime.generation import Generation
from olive_ext.runtime.sampling import Scored

_LEAST = -9999.0
"""JSON has no infinity."""


class LogProbs:
    def __init__(self, generation: Generation, alternatives: int, *, as_ids: bool = False) -> None:
        self._generation, self._alternatives, self._as_ids = generation, alternatives, as_ids
        self._bytes = cache(generation.tokenizer.bytes_of)

    def name(self, token: int) -> str:
        try:
            return f"token_id:{token}" if self._as_ids else self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def _top(self, scored: Scored) -> Iterator[tuple[int, float]]:
        count = self._alternatives
        return zip(scored.top_tokens[:count].tolist(), scored.top_log_probs[:count].clip(_LEAST).tolist(), strict=True)

    def _entry(self, token: int, log_prob: float) -> dict[str, Any]:
        return {"token": self.name(token), "logprob": max(log_prob, _LEAST), "bytes": list(self._bytes(token))}

    def for_chat(self, start: int, stop: int) -> list[dict[str, Any]]:
        """The end token is no part of the content."""
        return [
            self._entry(one.token, one.log_prob) | {"top_logprobs": [self._entry(*other) for other in self._top(one)]}
            for one in self._generation.scores[start:stop]
            if one.token not in self._generation.request.end_ids
        ]

    def for_completion(self, scores: Sequence[Scored], offset: int, first: int | None) -> dict[str, list[Any]]:
        """`first` is the first token of an echoed prompt, which nothing predicts."""
        unscored = [] if first is None else [None]
        names = list(map(self.name, [*([] if first is None else [first]), *(one.token for one in scores)]))
        chosen = [max(one.log_prob, _LEAST) for one in scores]
        # Of two tokens with the same text, the likelier counts.
        ranked = (
            [(one.token, value), *reversed(list(self._top(one)))] for one, value in zip(scores, chosen, strict=True)
        )
        top = [dict(reversed({self.name(token): value for token, value in pairs}.items())) for pairs in ranked]
        return {
            "tokens": names,
            "token_logprobs": [*unscored, *chosen],
            "top_logprobs": [*unscored, *top],
            "text_offset": list(accumulate(map(len, names), initial=offset))[:-1],
        }

    def for_prompt(self) -> list[dict[int, Any] | None]:
        def ranked(one: Scored) -> dict[int, Any]:
            own = one.rank, (one.token, max(one.log_prob, _LEAST))
            return {
                token: {"logprob": value, "rank": rank, "decoded_token": self.name(token)}
                for rank, (token, value) in (own, *enumerate(self._top(one), 1))
            }

        return [None, *map(ranked, self._generation.prompt_scores)]
