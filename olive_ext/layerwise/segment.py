"""A decoder one segment at a time: torch multiplies by the weights, on a GPU if there is one, and ONNX Runtime does the
rest. So any weights can be tried, and every MatMul's input can be seen."""

import warnings
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from olive_ext.errors import OliveExtError
from olive_ext.graph.quantization.sites import Site
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.weights.values import Finite, cast

Values = Mapping[str, np.ndarray]


class Algebra:
    """Where the matrices live, and the type in which the large MatMuls are taken."""

    def __init__(self, device: str, threads: int) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise OliveExtError("'calibration_device' is cuda, but torch has no CUDA GPU here.")
        self.device = torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
        self.threads = threads
        quick = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        self.fast = torch.bfloat16 if quick else torch.float32
        torch.set_num_threads(threads)

    def tensor(self, array: np.ndarray, dtype: Any = torch.float32) -> Any:
        with warnings.catch_warnings(action="ignore"):  # the array may be read-only, and is only read
            return torch.from_numpy(array).to(self.device, dtype)

    def weights(self, site: Site) -> np.ndarray:
        return cast(Finite(site.matrix), np.float32).array()


def input_name(site: Site) -> str:
    source = site.node.inputs[0]
    assert source is not None and source.name
    return source.name


class Segment:
    def __init__(self, segmented: SegmentedGraph, index: int, sites: Collection[Site], algebra: Algebra) -> None:
        nodes, by_node = segmented.segments[index], {site.node: site for site in sites}
        self.sites, self._algebra = [by_node[node] for node in nodes if node in by_node], algebra
        later = segmented.read_from(index + 1)
        self.later = {value.name or "" for value in later}
        rest = segmented.part([node for node in nodes if node not in by_node], later)
        self._rest = rest.load(algebra.threads) if rest.outputs else None

    def run(self, values: Values, weights: Mapping[Site, Any]) -> dict[str, np.ndarray]:
        """What later segments need of this one, given each site's weights in the algebra's fast type."""
        results, algebra = {}, self._algebra
        inputs = {name: algebra.tensor(values[name], algebra.fast) for name in set(map(input_name, self.sites))}
        for site in self.sites:
            matmul = inputs[input_name(site)] @ weights[site].T
            dtype = torch.float16 if site.dtype.bitwidth == 16 else torch.float32
            results[site.node.outputs[0].name or ""] = matmul.to(dtype).cpu().numpy()
        if self._rest:
            results |= self._rest.run(ChainMap(results, values))  # type: ignore[arg-type]
        return {name: value for name, value in results.items() if name in self.later}
