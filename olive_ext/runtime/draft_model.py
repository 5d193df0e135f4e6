"""A small model that drafts for a large one. Its cache has the same slots, and may lag behind in each."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.hardware.devices import Device
from olive_ext.providers.table import CPU
from olive_ext.runtime.devices import placements
from olive_ext.runtime.folder import BuiltModel, read_folder
from olive_ext.runtime.kv_cache import Slot
from olive_ext.runtime.loading import load
from olive_ext.runtime.sessions import Tuning
from olive_ext.runtime.tokenizer import Tokenizer

_SLOWER = 1.4
"""How much longer a small model takes for each byte of its weights."""


def read_draft(location: str | Path, target: BuiltModel, tokenizer: Tokenizer) -> BuiltModel:
    folder = read_folder(location)
    if Tokenizer(folder).vocabulary() != tokenizer.vocabulary():
        raise OliveExtError(
            f"{folder.path} has another vocabulary than {target.path}, so it cannot draft for it. "
            "Use a small model of the same family."
        )
    return folder


class DraftModel:
    def __init__(self, folder: BuiltModel, target: BuiltModel, beside: Device, threads: int) -> None:
        spec = folder.spec
        shares = beside.provider in (CPU, spec.provider)
        ways = [[beside] * len(spec.graphs)] if shares else placements(folder, None, None, None)
        with folder.verified():
            self.backend = load(folder, ways, None, threads, Tuning(alone=False), genai=False).backend
        if not (self.backend.resumes and self.backend.rewinds):
            raise OliveExtError(
                f"{folder.path} cannot draft, since it cannot take tokens back: it has recurrent layers or a cache "
                "that is not in place, or it runs on DirectML. Use another small model, built by a shipped workflow."
            )
        self.profile = spec.profile
        self.limit = min(spec.context, spec.rope_limit or spec.context)
        self.cost = _SLOWER * spec.profile.weights / target.spec.profile.weights
        """Of a step, in the large model's."""
        self._vocab = min(folder.vocab, target.vocab)  # either may pad its matrices

    def _step(self, row: int, slot: Slot, tokens: Sequence[int]) -> np.ndarray:
        ids, length = np.minimum([tokens], self._vocab - 1), slot.drafted + len(tokens)
        logits = self.backend.run(row, ids, np.array([length]), None)[0, : self._vocab]
        slot.drafted = length
        return logits

    def read(self, row: int, slot: Slot, tokens: Sequence[int], chunk: int) -> np.ndarray:
        """Catches up with the tokens, in the chunks of a prompt, and returns the logits after them."""
        while True:
            logits = self._step(row, slot, tokens[slot.drafted : slot.drafted - slot.drafted % chunk + chunk])
            if slot.drafted == len(tokens):
                return logits

    def continuations(self, row: int, slot: Slot, sequence: Sequence[int], chunk: int) -> Iterator[np.ndarray]:
        """The logits after the sequence, and then after each likeliest token."""
        logits = self.read(row, slot, sequence, chunk)
        while True:
            yield logits
            logits = self._step(row, slot, [int(logits.argmax())])
