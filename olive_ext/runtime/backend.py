"""All that generation asks of a runtime."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

IDLE = -1
"""The token of a row that only fills a batch. What the row holds stays as it is."""


class Backend(Protocol):
    resumes: bool
    """Whether several sequences can be held, each cut back and continued by any number of tokens. Otherwise there is
    one, which is either started afresh or continued by one token."""
    rewinds: bool
    """Whether it can be cut back to any token. A recurrent state goes back only to its checkpoint, or to the start."""
    verifies: bool
    """Whether it can verify a draft."""
    takes_prefix: bool
    chunk: int
    """The tokens of a prompt that one step takes."""
    row_overhead: int
    """What a row takes whatever its length, counted in tokens of cache."""
    trial_sizes: Sequence[range]
    """If batches cannot be padded to make them agree, the runs of sizes that may agree as they are."""
    sizes: range
    """The batches that the model is given. A smaller one is padded, and a larger one is run in parts."""

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        """Make room for `rows` sequences of `length` tokens, keeping the first `held` tokens of each."""

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        """Exchange two rows, which hold that many tokens."""

    def checkpoint(self, row: int, *, restore: bool) -> None:
        """Keep a copy of the row's recurrent states in place of the last one, or go back to it."""

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        """The next token's logits for the rows from `first` on, once `tokens` have brought them to `lengths`.

        The next step may overwrite them.
        """

    def verify(self, row: int, tokens: Sequence[int], length: int) -> np.ndarray:
        """The logits after each of these few tokens, which bring the row to `length`. They last as `run`'s do."""
