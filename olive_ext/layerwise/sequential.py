"""Calibrates a decoder one segment at a time, with its activations on disk, and resumes after a kill.

Two streams pass through the model: one through the exact weights, and one through those already quantized.
"""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olive_ext.common.console import progress, say
from olive_ext.common.files import files_under
from olive_ext.graph.quantization.sites import Site, added_to, find_heads, sharing_input
from olive_ext.layerwise.algebra import Algebra
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.experts import Mixture
from olive_ext.layerwise.fitting import Batch, Moments, fit, gather_moments, shared_factors
from olive_ext.layerwise.journal import CodesFile, Journal
from olive_ext.layerwise.segment import Segment, input_name, looked_up, narrowed, output_name, rows_of
from olive_ext.layerwise.spill import Spilled
from olive_ext.layerwise.texts import Sample
from olive_ext.quant.blockwise import QuantizedWeight, Rounded
from olive_ext.quant.refinement import Dequantized
from olive_ext.weights import arrays
from olive_ext.weights.recipe import InMemory, Recipe

_BATCH = 4


class _Calibrator:
    def __init__(
        self, chosen: Mapping[Site, Rounded], sample: Sample, methods: Collection[str], algebra: Algebra, folder: Path
    ) -> None:
        self.chosen, self.sample, self.methods, self.algebra = chosen, sample, methods, algebra
        self.files = {site: CodesFile(chosen[site], folder / f"{index}.codes") for index, site in enumerate(chosen)}
        self.exact, self.actual = (
            [Spilled(folder / "streams" / f"{side}{index}") for index in range(len(sample.windows))] for side in "ea"
        )

    def originals(self, site: Site, expert: int = 0) -> Any:
        return self.algebra.tensor(arrays.to_float32(site.matrix.read_rows(site.rows_of(expert))), self.algebra.fast)

    def factors(self, site: Site, expert: int = 0) -> np.ndarray:
        return self.chosen[site].factors(site.rows_of(expert).start)

    def fitted(self, site: Site, expert: int, factors: np.ndarray, moments: Moments) -> Iterator[np.ndarray]:
        """Writes the codes, and yields the weights that they stand for."""
        for band in fit(self.chosen[site], site.rows_of(expert), factors, moments, self.methods, self.algebra):
            self.files[site].write(band.rows, band.tensors)
            yield band.weights

    def matrix(self, pieces: Iterator[np.ndarray]) -> Any:
        return torch.cat([self.algebra.tensor(piece, self.algebra.fast) for piece in pieces])

    def fit_group(self, group: Sequence[Site], *, corrects: bool) -> dict[Site, Iterator[np.ndarray]]:
        name, residual = input_name(group[0]), added_to(group[0]) if len(group) == 1 else None

        def batch(start: int) -> Batch:
            def both(name: str) -> Iterator[np.ndarray]:
                for streams in (self.actual, self.exact):
                    yield np.concatenate([rows_of(stream[name]) for stream in streams[start : start + _BATCH]])

            if not corrects:
                return Batch(next(both(name)))
            (actual, exact), lacking = both(name), None
            if residual and residual[0].name in self.actual[0]:
                lacking = np.subtract(*both(residual[0].name or "")) / -residual[1]
            return Batch(actual, exact, lacking)

        batches = map(batch, range(0, len(self.actual), _BATCH))
        moments = gather_moments(name, batches, self.algebra, self.sample.own_tokens, full="gptq" in self.methods)
        factors = self.factors(group[0])
        if "awq" in self.methods and self.chosen[group[0]].input_scale:
            factors = shared_factors([self.chosen[site] for site in group], moments, group[0].dtype.numpy())
            np.save(self.files[group[0]].path.with_suffix(".npy"), factors)
        return {site: self.fitted(site, 0, factors, moments) for site in group}

    def through_experts(self, mixture: Mixture, streams: Sequence[Spilled], *, fits: bool) -> None:
        """All windows go through each expert together, which is fitted to the tokens that it gets."""
        idle = {(site, expert) for site in (mixture.first, mixture.second) for expert in range(site.experts)}

        def multiply(site: Site, expert: int, x: np.ndarray) -> np.ndarray:
            if not fits:
                return self.algebra.product(x, self.originals(site, expert))
            idle.remove((site, expert))
            tokens = max(len(x) * self.sample.own_tokens // self.sample.windows.size, 1)
            moments = gather_moments(site.name, [Batch(x)], self.algebra, tokens, full="gptq" in self.methods)
            return self.algebra.product(x, self.matrix(self.fitted(site, expert, self.factors(site, expert), moments)))

        names = mixture.features, mixture.scores
        result = mixture.run({name: np.concatenate([stream[name] for stream in streams]) for name in names}, multiply)
        for stream, part in zip(streams, np.split(result, len(streams)), strict=True):
            stream.update({output_name(mixture.first): narrowed(part, mixture.first.dtype.numpy())})
        for site, expert in idle if fits else ():
            self.files[site].write(site.rows_of(expert), self.chosen[site].compute(site.rows_of(expert)))

    def step(self, segment: Segment) -> None:
        matmuls = [site for site in segment.dense if not site.is_embedding]
        rounded: dict[Site, Any] = {}
        for group in sharing_input(matmuls):
            rounded |= {site: self.matrix(pieces) for site, pieces in self.fit_group(group, corrects=True).items()}
        for streams in (self.actual, self.exact):
            fits = streams is self.actual
            weights = rounded if fits else {site: self.originals(site) for site in matmuls}
            for mixture in segment.mixtures:
                self.through_experts(mixture, streams, fits=fits)
            for stream in streams:
                products = {output_name(one.first): stream[output_name(one.first)] for one in segment.mixtures}
                for site in segment.dense:
                    x = stream[input_name(site)]
                    if site.is_embedding:
                        found = looked_up(Dequantized(self.chosen[site]) if fits else site.matrix, x)
                    else:
                        found = self.algebra.product(x, weights[site])
                    products[output_name(site)] = narrowed(found, site.dtype.numpy())
                stream.update(segment.finish(stream, products))

    def results(self) -> dict[Site, QuantizedWeight]:
        results: dict[Site, QuantizedWeight] = {}
        for group in sharing_input(site for site in self.chosen if self.files[site].path.is_file()):
            found = self.files[group[0]].path.with_suffix(".npy")
            scale: Recipe | None = InMemory(np.load(found)) if found.is_file() else self.chosen[group[0]].input_scale
            results |= {site: self.files[site].finished(scale) for site in group}
        by_usual = {self.chosen[site]: result for site, result in results.items()}
        return results | {s: by_usual[q] for s, q in self.chosen.items() if s.is_embedding and q in by_usual}


def calibrate(
    segmented: SegmentedGraph,
    chosen: Mapping[Site, Rounded],
    sample: Sample,
    methods: Collection[str],
    algebra: Algebra,
    journal: Journal,
) -> dict[Site, QuantizedWeight]:
    folder, heads, nodes = journal.folder, find_heads(segmented.model), {site.node for site in chosen}
    work = _Calibrator(chosen, sample, methods, algebra, folder)
    last = max(index for index, segment in enumerate(segmented.segments) if nodes.intersection(segment))
    start, streams = journal.state["segment"], (*work.exact, *work.actual)
    if 0 < start <= last:
        say(f"Resuming the calibration, of which {start / (last + 1):.0%} is done.")
    if not start:
        for stream, ids in zip(streams, (*sample.windows, *sample.windows), strict=True):
            stream.update(segmented.first_step(ids))
    ahead = {node for segment in segmented.segments[start:] for node in segment}
    tables = {chosen[site] for site in chosen if site.is_embedding}
    label = f"Calibrating on the {'GPU' if algebra.device.type == 'cuda' else 'CPU'}"
    with progress(label, sum(site.matrix.size for site in chosen if site.node in ahead), in_bytes=False) as advance:
        for index in range(start, last + 1):
            segment = Segment(segmented, index, chosen, algebra.threads)
            if head := next((site for site in segment.sites if site.node in heads), None):
                # A correction of the head would also change an embedding that is tied to it.
                for _ in work.fit_group([head], corrects=chosen[head] not in tables)[head]:
                    pass
            else:
                work.step(segment)
            later = segment.later if index < last else ()
            kept = [path.relative_to(folder).as_posix() for stream in streams for path in stream.files_of(later)]
            done = [name for name in files_under(folder) if name.endswith((".codes", ".npy")) and "/" not in name]
            journal.record([*done, *kept], segment=index + 1)
            for stream in streams:
                stream.keep_only(later)
            advance(sum(site.matrix.size for site in segment.sites))
    shutil.rmtree(folder / "streams")
    return work.results()
