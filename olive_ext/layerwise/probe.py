"""Streams a few tokens through a decoder, to find its large activations and its sensitive matrices.

The size of a matrix's rounding error follows from its columns and its input. Noise of that size is put on its result,
and followed through one segment, to the values that the next ones read. Errors that go different ways add up, so one
sweep back over these local gains gives each matrix's share of the KL divergence, in time linear in the depth.

That sum alone would grow exponentially towards the first layer, since it misses how trained layers damp an error in
the residual stream. So the same relative noise in that stream is taken to cost the same at every depth.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import onnx

from olive_ext.errors import Unscorable
from olive_ext.graph.quantization.sites import Site, find_heads, find_sites
from olive_ext.layerwise.cut import PartSession, SegmentedGraph
from olive_ext.layerwise.experts import Mixture
from olive_ext.layerwise.segment import Segment, can_run, input_name, looked_up, narrowed, output_name, rows_of
from olive_ext.quant.balance import Observation, column_energy, feature_energy, input_scale, sampled_columns
from olive_ext.weights import arrays
from olive_ext.weights.recipe import PIECE, bands

PROBE_TOKENS = 64
MOST_THREADS = 8
_ROUNDING = 0.006
"""The squared error of 4-bit weights in blocks of 32, as a share of their own squares."""
_HEAD = 3.0
"""Tokens that compete have similar rows, so the head's own error counts for more than its input's."""
_TINY = np.float32(1e-30)


class _Multiplier:
    """Each band of rows has a fixed size and one thread, so the result is the same for any number of threads."""

    def __init__(self) -> None:
        values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "wxy"]
        graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", "wx", "y")], "band", values[:2], values[2:])
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
        self._session = PartSession(model.SerializeToString(), {}, 1)

    def __call__(self, site: Site, expert: int, x: np.ndarray, each: Callable = map) -> tuple[np.ndarray, np.ndarray]:
        """The product, and the matrix's column energies."""
        matrix, features = site.matrix, np.ascontiguousarray(x.T)

        def band(rows: range) -> tuple[np.ndarray, np.ndarray]:
            weights = arrays.to_float32(matrix.read_rows(rows))
            return self._session.run({"w": weights, "x": features})["y"], column_energy(weights[::7])

        height = max((16 if matrix.strided else 2) * PIECE // matrix.width, 128)
        products, columns = zip(*each(band, bands(site.rows_of(expert), height)), strict=True)
        return np.ascontiguousarray(np.concatenate(products).T), np.mean(columns, 0)


def _noise_level(x: np.ndarray, columns: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """For each token, the variance that rounding adds to an output."""
    squares = np.square(input_scale(columns, energy, arrays.FLOAT32))
    return _ROUNDING * np.mean(columns / squares) * np.einsum("ij,ij,j->i", x, x, squares) + _TINY


class _Probe:
    """A source of noise is a site, or a value where it enters a segment."""

    def __init__(self, segmented: SegmentedGraph, ids: np.ndarray, pool: Executor) -> None:
        self.values, self.tokens, self.pool = segmented.first_step(ids), ids.size, pool
        self.multiply, self.heads = _Multiplier(), find_heads(segmented.model)
        self.signs = np.random.default_rng(0).integers(0, 2, PIECE).astype(np.float32) * 2 - 1
        self.seen: dict[Site, tuple[np.ndarray, np.ndarray]] = {}
        self.changes: dict[str, list[tuple[Hashable, np.ndarray]]] = defaultdict(list)
        """For each value, the squared changes that sources of noise made in it."""
        self.gains: dict[Hashable, list[tuple[Hashable, float]]] = defaultdict(list)
        """For each source, how many times their own noise it causes at later ones."""
        self.sources_in_order: list[Hashable] = []
        self.costs: dict[Hashable, float] = defaultdict(float)

    def by_token(self, values: np.ndarray) -> np.ndarray:
        return arrays.to_float32(values).reshape(self.tokens if values.shape[:2] == (1, self.tokens) else 1, -1)

    def reaches(self, name: str, target: Hashable, columns: np.ndarray | None, level: np.ndarray) -> None:
        for source, change in self.changes[name]:
            felt = change.mean(1) if columns is None else np.einsum("ij,j->i", change.reshape(len(level), -1), columns)
            self.gains[source].append((target, float(np.mean(felt / level))))

    def dense(self, site: Site) -> tuple[np.ndarray | None, np.ndarray]:
        """The site's result, unless it is the head, and its noise level."""
        given = self.values[input_name(site)]
        if site.is_embedding:
            found = looked_up(site.matrix, given)
            alike = np.ones((1, site.matrix.width), np.float32)
            self.seen[site] = alike, alike
            return found, _ROUNDING * np.square(rows_of(found)).mean(1) + _TINY
        x, product = rows_of(given), None
        if site.node in self.heads:
            columns = sampled_columns(site.matrix)
        else:
            product, columns = self.multiply(site, 0, x, self.pool.map)
        energy = feature_energy(x)
        self.seen[site], level = (columns[None], energy[None]), _noise_level(x, columns, energy)
        self.reaches(input_name(site), site, columns / (_HEAD if product is None else 1), level)
        if product is None:
            self.costs[site] = float(np.median(level))
        return product if product is None else product.reshape(*given.shape[:-1], -1), level

    def experts(self, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        """An expert's first matrix is taken to pass its error on as a dense gated MLP's does."""
        first, second, x = mixture.first, mixture.second, rows_of(self.values[mixture.features])
        columns = {site: np.ones((site.experts, site.matrix.width), np.float32) for site in (first, second)}
        energy, levels = np.ones_like(columns[second]), {}

        def multiply(site: Site, expert: int, rows: np.ndarray) -> np.ndarray:
            product, columns[site][expert] = self.multiply(site, expert, rows)
            if site is second:
                energy[expert] = feature_energy(rows)
                levels[expert] = _noise_level(rows, columns[site][expert], energy[expert])
            return product

        result = mixture.run(self.values, multiply, self.pool.map)
        level = np.full(len(x), _TINY)
        for share in mixture.shares(self.values[mixture.scores]):
            level[share.tokens] += levels[share.expert] * np.square(share.weights[:, 0] * second.factor)
        pooled, shared = columns[first][sorted(levels)].mean(0), feature_energy(x)
        self.seen[first] = pooled[None], shared[None]
        self.seen[second] = columns[second].astype(arrays.BFLOAT16), energy.astype(arrays.BFLOAT16)  # they are many
        self.reaches(mixture.features, first, pooled, _noise_level(x, pooled, shared))
        self.gains[first].append((second, 1.5))
        self.sources_in_order.append(first)
        return result, level

    def noisy(self, values: np.ndarray, level: np.ndarray) -> np.ndarray:
        rows = self.by_token(values)
        level = level if len(level) == len(rows) else level.mean(keepdims=True)
        noise = np.resize(self.signs, rows.shape) if rows.size > PIECE else self.signs[: rows.size].reshape(rows.shape)
        return narrowed(rows + noise * np.sqrt(level, dtype=np.float32)[:, None], values.dtype).reshape(values.shape)

    def sources(self, segment: Segment, products: dict[str, np.ndarray]) -> Iterator[tuple[Hashable, str, np.ndarray]]:
        """Fills `products`."""
        found = [(site, *self.dense(site)) for site in segment.dense]
        found += [(mixture.second, *self.experts(mixture)) for mixture in segment.mixtures]
        for site, product, level in found:
            if product is not None:
                products[output_name(site)] = narrowed(product, site.dtype.numpy())
                yield site, output_name(site), level
        for name in sorted(segment.read.intersection(self.changes)):
            level = np.square(np.abs(self.by_token(self.values[name])).mean(1)) * 1e-3 + _TINY
            self.reaches(name, source := object(), None, level)
            yield source, name, level

    def step(self, segment: Segment) -> None:
        products: dict[str, np.ndarray] = {}
        sources = list(self.sources(segment, products))
        self.sources_in_order += [source for source, _, _ in sources]
        if any(site.node in self.heads for site in segment.sites):
            return
        exact, given = segment.finish(self.values, products), ChainMap(products, self.values)
        floats = {name: self.by_token(value) for name, value in exact.items() if value.dtype.kind == "f"}

        def follow(entry: tuple[Hashable, str, np.ndarray]) -> dict[str, np.ndarray]:
            changed = {entry[1]: self.noisy(given[entry[1]], entry[2])}
            found = segment.finish(self.values | changed, products | changed if entry[1] in products else products)
            return {name: np.square(self.by_token(found[name]) - true) for name, true in floats.items()}

        for (source, _, _), changes in zip(sources, self.pool.map(follow, sources), strict=True):
            for name in (name for name, change in changes.items() if change.any()):
                self.changes[name].append((source, changes[name]))
        self.values = {name: value for name, value in (self.values | exact).items() if name in segment.later}
        self.changes = defaultdict(list, {name: c for name, c in self.changes.items() if c and name in segment.later})

    def sweep_back(self) -> None:
        streams: set[Hashable] = set()
        usual = 0.0
        for source in reversed(self.sources_in_order):
            gains = self.gains[source]
            onward = [gain for target, gain in gains if target in streams]
            self.costs[source] = usual * sum(onward) if onward else sum(gain * self.costs[t] for t, gain in gains)
            is_read = any(isinstance(target, Site) for target, _ in gains)
            if not isinstance(source, Site) and is_read and (onward or not streams):
                usual = usual if streams else self.costs[source]
                streams.add(source)


def probe(
    segmented: SegmentedGraph, ids: np.ndarray, threads: int, advance: Callable[[int], None]
) -> dict[Site, Observation]:
    sites: Collection[Site] = list(filter(can_run, find_sites(segmented.model)))
    with ThreadPoolExecutor(min(threads, MOST_THREADS), initializer=np.seterr, initargs=("ignore",)) as pool:
        run = _Probe(segmented, ids, pool)
        for index in range(len(segmented.segments)):
            segment = Segment(segmented, index, sites, 1)
            with np.errstate(all="ignore"):
                run.step(segment)
            advance(1)
            if run.costs:
                break
    if not run.costs:
        raise Unscorable("No MatMul with a weight gives its logits.")
    run.sweep_back()
    if not np.isfinite(list(run.costs.values())).all():
        raise Unscorable("Its activations overflow.")
    return {site: Observation(*seen, run.costs[site]) for site, seen in run.seen.items()}
