"""Spends a budget of bytes where it takes away the most error."""

import heapq
from collections.abc import Sequence

Option = tuple[int, float]
"""Bytes, and the error that they leave."""


def allocate(choices: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """An option for each tensor. From the smallest, it takes the step with the best gain for its bytes that fits."""
    chosen = [min(range(len(options)), key=options.__getitem__) for options in choices]
    left = budget - sum(options[index][0] for options, index in zip(choices, chosen, strict=True))
    steps: list[tuple[float, int, int]] = []

    def offer(tensor: int) -> None:
        size, error = choices[tensor][chosen[tensor]]
        gains = [
            ((less - error) / (more - size), tensor, index)
            for index, (more, less) in enumerate(choices[tensor])
            if size < more <= size + left and less < error
        ]
        if gains:
            heapq.heappush(steps, min(gains))

    for tensor in range(len(choices)):
        offer(tensor)
    while steps:
        _, tensor, index = heapq.heappop(steps)
        cost = choices[tensor][index][0] - choices[tensor][chosen[tensor]][0]
        if cost <= left:
            chosen[tensor], left = index, left - cost
        offer(tensor)
    return chosen
