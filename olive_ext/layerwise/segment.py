"""A decoder one segment at a time: the caller multiplies by the weights, and ONNX Runtime does the rest.

So any weights can be tried, every MatMul's input can be seen, and no matrix need be in memory as a whole.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping

import numpy as np

from olive_ext.graph.quantization.sites import Site
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.experts import Mixture
from olive_ext.weights import arrays
from olive_ext.weights.recipe import Recipe

Values = Mapping[str, np.ndarray]


def input_name(site: Site) -> str:
    return site.operand.name or ""


def output_name(site: Site) -> str:
    return site.node.outputs[0].name or ""


def rows_of(values: np.ndarray) -> np.ndarray:
    return arrays.to_float32(values).reshape(-1, values.shape[-1])


def can_run(site: Site) -> bool:
    """Whether a segment can leave this site to its caller."""
    if site.is_embedding:
        return site.operand.is_graph_input()
    return site.is_expert or (site.node.op_type == "MatMul" and site.rank == 2)


def looked_up(table: Recipe, ids: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(ids, return_inverse=True)
    rows = [arrays.to_float32(table.read_rows(range(row, row + 1))) for row in distinct.tolist()]
    return np.concatenate(rows)[places.reshape(ids.shape)]


class Segment:
    def __init__(self, segmented: SegmentedGraph, index: int, sites: Collection[Site], threads: int) -> None:
        nodes = segmented.segments[index]
        own = set(nodes)
        self.sites = [site for site in sites if site.node in own]
        self.mixtures = [Mixture(*pair) for pair in zip(*2 * [filter(lambda s: s.is_expert, self.sites)], strict=True)]
        self.dense = [site for site in self.sites if not site.is_expert]
        later, taken = segmented.read_from(index + 1), {site.node for site in self.sites}
        self.later = {value.name or "" for value in later}
        rest = segmented.part([node for node in nodes if node not in taken], later)
        self._rest = rest.load(threads) if rest.outputs else None
        self.read = {value.name or "" for value in rest.inputs}
        """What ONNX Runtime's share takes."""

    def finish(self, values: Values, products: Values) -> dict[str, np.ndarray]:
        """What later segments need of this one."""
        results = dict(products)
        if self._rest:
            results |= self._rest.run(ChainMap(results, values))  # type: ignore[arg-type]
        return {name: value for name, value in results.items() if name in self.later}


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == arrays.FLOAT16 and arrays.magnitude(values) <= arrays.FLOAT16_MAX:
        return arrays.to_float16(values)
    with np.errstate(over="ignore"):  # whoever reads the infinities reports them
        return np.ascontiguousarray(values, dtype)
