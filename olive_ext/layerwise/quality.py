"""KL divergence, perplexity and top-token agreement, from a decoder that is never in memory as a whole.

As in llama-perplexity, the second half of each window is scored.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from olive_ext.common.console import progress
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError, Unscorable
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.spill import Spilled

_PART_BYTES = 200 * MIB


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """The standard error, with runs of 32 tokens as the samples, since neighbouring tokens go together."""

    @classmethod
    def mean_of(cls, values: np.ndarray) -> Estimate:
        runs = [run.mean() for run in np.array_split(values, max(values.size // 32, 2))]
        return cls(float(values.mean()), float(np.std(runs, ddof=1) / math.sqrt(len(runs))))

    def exp(self) -> Estimate:
        return Estimate(math.exp(self.value), math.exp(self.value) * self.error)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float32)
    shifted -= shifted.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def predictions(model: ir.Model, windows: np.ndarray, scratch: Path, threads: int, label: str) -> Iterator[np.ndarray]:
    """For each window, the log-probabilities at its scored positions."""
    segmented = SegmentedGraph(model)
    streams = [Spilled(scratch / str(index)) for index in range(len(windows))]
    for stream, ids in zip(streams, windows, strict=True):
        stream.update(segmented.first_step(ids))
    parts = list(segmented.parts(_PART_BYTES))
    with progress(label, len(parts) * len(windows), in_bytes=False) as advance:
        for part, later in parts:
            loaded = part.load(threads)
            for stream in streams:
                results = loaded.run(stream)
                if "logits" not in results:
                    stream.update(results)
                elif results["logits"].shape[1] != windows.shape[1]:
                    raise Unscorable("The model gives logits for its last position only, so it cannot be scored.")
                else:
                    yield log_softmax(results.pop("logits")[0, windows.shape[1] // 2 : -1])
                stream.keep_only(later)
                advance(1)
            del loaded


def score(
    found: Iterator[np.ndarray], expected: Iterator[np.ndarray] | None, windows: np.ndarray
) -> dict[str, Estimate]:
    columns: dict[str, list[np.ndarray]] = {}
    for ours, ids in zip(found, windows, strict=True):
        targets = np.arange(len(ours)), ids[len(ids) // 2 + 1 :]
        if np.isnan(ours).any():
            raise OliveExtError("The model's logits hold NaN on this text.")
        row = {"perplexity": -ours[targets]}
        if expected is not None:
            true = next(expected)
            if true.shape != ours.shape:
                raise OliveExtError(f"The model has {ours.shape[1]} tokens and the reference {true.shape[1]}.")
            row["reference_perplexity"], row["top_agreement"] = -true[targets], true.argmax(-1) == ours.argmax(-1)
            row["kl"] = np.einsum("ij,ij->i", np.exp(true), true - ours)
        for name, values in row.items():
            columns.setdefault(name, []).append(values.astype(np.float64))
    figures = {name: Estimate.mean_of(np.concatenate(values)) for name, values in columns.items()}
    return {name: figure.exp() if "perplexity" in name else figure for name, figure in figures.items()}
