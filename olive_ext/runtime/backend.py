"""All that generation asks of a runtime."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Backend(Protocol):
    resumes: bool
    """Whether several sequences can be held, each cut back and continued by any number of tokens. Otherwise there is
    one, which is either started afresh or continued by one token."""
    swaps: bool
    """Whether `swap` is cheap."""
    takes_prefix: bool

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        """Make room for `rows` sequences of `length` tokens, keeping the first `held` tokens of each."""

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        """Exchange two rows, which hold that many tokens."""

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        """The next token's logits for the rows from `first` on, once `tokens` have brought them to `lengths`.

        The next step may overwrite them.
        """
