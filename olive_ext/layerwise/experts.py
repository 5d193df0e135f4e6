"""The MoE operator around its two multiplications, so that one expert's weights at a time are enough."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from olive_ext.graph.quantization.sites import Site
from olive_ext.weights import arrays


class Share(NamedTuple):
    """The tokens that go to one expert."""

    expert: int
    tokens: np.ndarray
    weights: np.ndarray
    """A column."""


class Mixture:
    def __init__(self, first: Site, second: Site) -> None:
        self.first, self.second, node = first, second, first.node
        self._settings = node.attributes
        self.features, self.scores = (value.name or "" for value in node.inputs[:2] if value is not None)
        after = (node.inputs[site.slot + 1] if len(node.inputs) > site.slot + 1 else None for site in (first, second))
        self._biases = [
            np.zeros((first.experts, 1), np.float32)
            if value is None or value.const_value is None
            else arrays.to_float32(value.const_value.numpy())
            for value in after
        ]

    def shares(self, scores: np.ndarray) -> list[Share]:
        """Of the experts that get any token."""
        scores = arrays.to_float32(scores).reshape(-1, self.first.experts)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        top = np.argsort(-scores, axis=1, kind="stable")[:, : self._settings.get_int("k", 1)]
        chosen = np.take_along_axis(weights, top, 1)
        chosen /= (chosen if self._settings.get_int("normalize_routing_weights") else weights).sum(1, keepdims=True)
        places = ((expert, np.nonzero(top == expert)) for expert in np.unique(top).tolist())
        return [Share(expert, place[0], chosen[place][:, None]) for expert, place in places]

    def activated(self, expert: int, product: np.ndarray) -> np.ndarray:
        both, limit = product + self._biases[0][expert], self._settings.get_float("swiglu_limit", np.inf)
        gate, up = np.minimum(both[:, 0::2], limit), both[:, 1::2].clip(-limit, limit)
        sigmoid = 0.5 + 0.5 * np.tanh(gate * (self._settings.get_float("activation_alpha", 1.0) / 2))
        return gate * sigmoid * (up + self._settings.get_float("activation_beta", 0.0))

    def run(
        self,
        values: Mapping[str, np.ndarray],
        multiply: Callable[[Site, int, np.ndarray], np.ndarray],
        each: Callable[[Any, Any], Iterable[np.ndarray]] = map,
    ) -> np.ndarray:
        """`each` may be a thread pool's `map`."""
        x = arrays.to_float32(values[self.features])
        rows, shares = x.reshape(-1, x.shape[-1]), self.shares(values[self.scores])

        def answer(share: Share) -> np.ndarray:
            inner = self.activated(share.expert, multiply(self.first, share.expert, rows[share.tokens]))
            product = multiply(self.second, share.expert, inner) * self.second.factor
            return (product + self._biases[1][share.expert]) * share.weights

        total = np.zeros_like(rows)
        for share, found in zip(shares, each(answer, shares), strict=True):
            total[share.tokens] += found
        return total.reshape(x.shape)
