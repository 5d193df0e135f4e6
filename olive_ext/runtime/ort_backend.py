"""The backend that drives ONNX Runtime itself, with a session for each stage."""

from collections.abc import Sequence

import numpy as np

from olive_ext.hardware.devices import Device
from olive_ext.runtime.folder import BuiltModel
from olive_ext.runtime.sessions import BufferSession, Session, open_session


class OrtBackend:
    def __init__(self, folder: BuiltModel, devices: Sequence[Device], threads: int, *, batches: bool) -> None:
        spec = folder.spec
        self._stages: list[Session] = []
        for graph, device in zip(spec.graphs, devices, strict=True):
            session = open_session(folder.path / graph.file, device, threads, alone=len(devices) == 1, batches=batches)
            self._stages.append(BufferSession(session, graph, device) if spec.in_place else Session(session, graph))
        self._names = {tensor.role: tensor.name for graph in spec.graphs for tensor in (*graph.inputs, *graph.outputs)}
        self._hidden = spec.hidden
        self.resumes = spec.in_place and all(state.rewindable for graph in spec.graphs for state in graph.states)
        self.swaps = not any(device.provider.is_gpu for device in devices)
        self.takes_prefix = "embeddings" in self._names

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        for stage in self._stages:
            stage.resize(rows, length, held)

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for stage in self._stages:
            stage.swap(rows, held)

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        (rows, count), names = tokens.shape, self._names
        values = {names["tokens"]: tokens}
        if "mask" in names:
            alone = np.ones((1, lengths[0]), np.int64)
            values[names["mask"]] = alone if rows == 1 else np.arange(lengths.max()) < lengths[:, None]
        if "positions" in names:
            values[names["positions"]] = lengths[:, None] + np.arange(-count, 0)
        if "cache_branch" in names:
            values[names["cache_branch"]] = lengths[:1] > count
        if "embeddings" in names:
            values[names["embeddings"]] = np.empty((rows, 0, self._hidden)) if prefix is None else prefix[None]
        for stage in self._stages:
            values |= stage.run(first, values, tokens.shape, continues=lengths[0] > count)
        return values[names["logits"]][:, -1]
