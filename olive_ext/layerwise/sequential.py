"""Calibrates a decoder one segment at a time, with its activations on disk, and resumes after a kill.

Two streams pass through the model: one through the exact weights, and one through those already quantized.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from olive_ext.common.console import progress, say
from olive_ext.common.files import content_digest, files_under, write_atomically
from olive_ext.graph.quantization.sites import Site
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.fitting import fit, gather_moments
from olive_ext.layerwise.segment import Algebra, Segment, input_name
from olive_ext.layerwise.spill import Spilled
from olive_ext.layerwise.texts import Sample
from olive_ext.quant.blockwise import Finished, QuantizedWeight, Rounded
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.recipe import Stored


class Journal:
    """What is finished in a work folder. Every file has its digest here, so one that a crash damaged is noticed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "journal.json"
        self.state: dict[str, Any] = {"segment": 0, "files": {}}
        if self._path.is_file():
            try:
                state = json.loads(self._path.read_bytes())
                if all(content_digest(folder / name) == digest for name, digest in state["files"].items()):
                    self.state = state
            except (OSError, ValueError):
                pass

    def record(self, files: Collection[str] = (), **changes: Any) -> None:
        known = self.state["files"]
        digests = {name: known.get(name) or content_digest(self.folder / name) for name in files}
        self.state |= changes | {"files": digests}
        write_atomically(self._path, json.dumps(self.state).encode())


def _finished(quantized: Rounded, path: Path) -> Finished:
    blob, offset, parts = LocalFile(path), 0, []
    for output in quantized.outputs:
        parts.append(Stored(blob, offset, output.dtype, (output.shape[0], output.size // output.shape[0]), path.name))
        offset += output.nbytes
    factors = Stored(blob, offset, quantized.spec.scale_dtype, (quantized.source.width,), path.name)
    return Finished(
        quantized.source, quantized.spec, tuple(parts), input_scale=factors if quantized.input_scale else None
    )


def calibrate(
    segmented: SegmentedGraph,
    quantized_weights: Mapping[Site, Rounded],
    sample: Sample,
    methods: Collection[str],
    algebra: Algebra,
    journal: Journal,
) -> dict[Site, QuantizedWeight]:
    folder, results = (
        journal.folder,
        {site: journal.folder / f"{index}.codes" for index, site in enumerate(quantized_weights)},
    )
    windows = sample.windows
    nodes = {site.node: site for site in quantized_weights}
    last = max(index for index, segment in enumerate(segmented.segments) if any(node in nodes for node in segment))
    start = journal.state["segment"]
    if 0 < start <= last:
        say(f"Resuming the calibration, of which {start / (last + 1):.0%} is done.")
    exact, actual = ([Spilled(folder / "streams" / f"{side}{i}") for i in range(len(windows))] for side in "ea")
    if not start:
        for stream, ids in zip((*exact, *actual), (*windows, *windows), strict=True):
            stream.update(segmented.first_step(ids))
    remaining = [nodes[node].matrix.size for segment in segmented.segments[start:] for node in segment if node in nodes]
    with progress(
        f"Calibrating on the {'GPU' if algebra.device.type == 'cuda' else 'CPU'}", sum(remaining), in_bytes=False
    ) as advance:
        for index in range(start, last + 1):
            segment = Segment(segmented, index, quantized_weights, algebra)
            originals, rounded = {}, {}
            for name in dict.fromkeys(map(input_name, segment.sites)):
                moments = gather_moments(name, exact, actual, algebra, sample.own_tokens, full="gptq" in methods)
                for site in (site for site in segment.sites if input_name(site) == name):
                    weights = algebra.weights(site)
                    fitted = fit(weights, quantized_weights[site], moments, methods, algebra)
                    with results[site].open("wb") as file:
                        file.writelines(np.ascontiguousarray(tensor).data for tensor in fitted.tensors)
                    originals[site], rounded[site] = (
                        algebra.tensor(w, algebra.fast) for w in (weights, fitted.weights)
                    )
                    del weights, fitted
                del moments
            for streams, chosen in ((exact, originals), (actual, rounded)) if index < last else ():
                for stream in streams:
                    stream.update(segment.run(stream, chosen))
            later = segment.later if index < last else ()
            kept = [path for stream in (*exact, *actual) for path in stream.files_of(later)]
            done = [name for name in files_under(folder) if name.endswith(".codes")]
            journal.record([*done, *(path.relative_to(folder).as_posix() for path in kept)], segment=index + 1)
            for stream in (*exact, *actual):
                stream.keep_only(later)
            advance(sum(site.matrix.size for site in segment.sites))
    shutil.rmtree(folder / "streams")
    return {site: _finished(quantized, results[site]) for site, quantized in quantized_weights.items()}
