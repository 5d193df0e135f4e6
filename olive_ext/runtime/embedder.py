"""The Python API for a model that turns each text into a vector."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.memory import EMBEDDING_BATCH
from olive_ext.hardware.devices import CannotStart, Device
from olive_ext.hardware.machine import physical_cores
from olive_ext.runtime.devices import placements
from olive_ext.runtime.embedding_tokenizer import EmbeddingTokenizer, Encoded, Text
from olive_ext.runtime.folder import BuiltModel, read_folder
from olive_ext.runtime.loading import start_on_first
from olive_ext.runtime.model import TooLong
from olive_ext.runtime.sessions import open_session

MAX_TEXTS = 2048
"""For one request to a server, as with OpenAI."""
_TOKENIZED_AT_ONCE = 64
_SORTED_TOKENS = 1 << 20
"""Texts are sorted by length in groups of about this many tokens."""
_WORTH_A_RUN = 24
"""On the CPU, one more run costs about as much as this many tokens of padding."""


@dataclass(frozen=True)
class Embeddings:
    vectors: np.ndarray
    """A float32 row for each text."""
    token_counts: list[int]
    truncated: list[int]
    """The indices of the texts that were cut to the model's limit."""


def batches_of(lengths: Sequence[int], most_padding: int) -> Iterator[list[int]]:
    """Indices of texts of similar length, the longest first. Only a lone text may exceed EMBEDDING_BATCH."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            width = max(lengths[batch[0]], 1)
            padding += width - lengths[index]
            if width * (len(batch) + 1) > EMBEDDING_BATCH or padding > most_padding:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch


class Embedder:
    """A built embedding model. Calls from several threads take turns, a batch at a time."""

    def __init__(
        self,
        path: str | Path | BuiltModel,
        *,
        provider: str | None = None,
        device_id: int | None = None,
        devices: str | Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        folder = self.folder = path if isinstance(path, BuiltModel) else read_folder(path, embeds=True)
        assert folder.spec.embedding is not None
        if threads is not None and threads < 1:
            raise OliveExtError("'threads' must be at least 1.")
        self._settings, self.threads = folder.spec.embedding, threads or physical_cores()
        self.dimensions, self.context = self._settings.dimensions, self._settings.max_tokens
        self.prompts = dict(self._settings.prompts)
        with folder.verified():
            self._tokenizer = EmbeddingTokenizer(folder, self._settings)
            ways = placements(folder, provider, device_id, devices)
            self._session, self.passed_over = start_on_first(folder, ways, self._start)
        self._queue = ThreadPoolExecutor(1, "embedder")  # unlike a lock, it serves in order

    def _need(self, tokens: int) -> int:
        return self.folder.spec.memory(self.devices[0].provider, tokens).total

    def _start(self, devices: list[Device]) -> Any:
        self.devices, (device,) = devices, devices
        supply = device.supply()
        self._longest = bisect_right(range(1, self.context + 1), supply.bytes, key=self._need)
        if not self._longest:
            raise CannotStart(
                f"Running {self.folder.path} on {device} takes {format_size(self._need(1))}, and "
                f"{supply.name} has {format_size(supply.bytes)}. Close other programs."
            )
        graph = self.folder.path / self.folder.spec.graphs[0].file
        return open_session(graph, device, self.threads, alone=True, batches=False)

    @property
    def place(self) -> str:
        """Where it runs, in words."""
        return str(self.devices[0])

    def _prompt(self, name: str | None, text: str | None) -> str:
        if name is not None and text is not None:
            raise OliveExtError("Give either a prompt or a prompt's name.")
        name = self._settings.default_prompt if name is None else name
        if name is not None and name not in self.prompts:
            known = ", ".join(self.prompts)
            raise OliveExtError(f"The model has no prompt '{name}'; it has {known}.{nearest(name, self.prompts)}")
        return self.prompts.get(name or "", "") if text is None else text

    def _check_length(self, index: int, text: Encoded, *, truncate: bool) -> None:
        if text.truncated and not truncate:
            raise TooLong(f"Text {index + 1} has more than the {self.context} tokens that the model reads.")
        if (count := len(text.ids)) > self._longest:
            raise TooLong(
                f"Text {index + 1} has {count} tokens, which take {format_size(self._need(count))}, and the free "
                f"memory holds {self._longest}. Split the text, or build the model with a lower 'max_seq_length'."
            )

    def _groups(self, texts: Sequence[Text], prompt: str, *, truncate: bool) -> Iterator[list[Encoded]]:
        group: list[Encoded] = []
        tokens = 0
        for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
            part = texts[start : start + _TOKENIZED_AT_ONCE]
            for index, text in enumerate(self._tokenizer.encode(part, prompt), start):
                self._check_length(index, text, truncate=truncate)
                group.append(text)
                tokens += len(text.ids)
            if tokens >= _SORTED_TOKENS:
                yield group
                group, tokens = [], 0
        yield group

    def _run(self, texts: Sequence[Encoded]) -> np.ndarray:
        counts = np.array([len(text.ids) for text in texts])
        places = np.arange(max(counts.max(), 1))
        mask = places < counts[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate([text.ids for text in texts])
        pooled = mask & (places >= np.array([text.prompt_length for text in texts])[:, None])
        by_role: dict[str, np.ndarray] = {"tokens": tokens, "mask": mask, "pooling_mask": pooled}
        feed = {one.name: by_role[one.role].astype(one.dtype) for one in self.folder.spec.graphs[0].inputs}
        try:
            (vectors,) = self._session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise OliveExtError(f"ONNX Runtime failed on {self.place}: {error}") from None
        if not np.isfinite(vectors).all():
            raise OliveExtError(f'The model overflowed on {self.place}. Build it with "precision": "float32".')
        return vectors

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        cancelled: Event | None = None,
    ) -> Embeddings:
        """A vector for each text or list of token ids. `dimensions` keeps its start; `cancelled` ends the call."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        if not listed:
            raise OliveExtError("There is no text to embed.")
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            raise OliveExtError(f"'dimensions' is {dimensions}; this model allows 1 to {self.dimensions}.")
        vectors = np.empty((len(listed), dimensions or self.dimensions), np.float32)
        most_padding = EMBEDDING_BATCH if self.devices[0].provider.is_gpu else _WORTH_A_RUN
        counts: list[int] = []
        truncated: list[int] = []
        for group in self._groups(listed, self._prompt(prompt_name, prompt), truncate=truncate):
            start, lengths = len(counts), [len(text.ids) for text in group]
            for batch in batches_of(lengths, most_padding):
                if cancelled and cancelled.is_set():
                    raise OliveExtError("The call was cancelled.")
                found = self._queue.submit(self._run, [group[index] for index in batch]).result()
                vectors[start:][batch] = found[:, :dimensions]
            counts += lengths
            truncated += [index for index, text in enumerate(group, start) if text.truncated]
        if dimensions and self._settings.normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        return Embeddings(vectors, counts, truncated)
