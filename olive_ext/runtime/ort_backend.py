"""The backend that drives ONNX Runtime itself, with a session for each stage."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.spec import LOGIT_OFFSETS, GraphSpec, ModelSpec
from olive_ext.hardware.devices import CannotStart, Device
from olive_ext.providers.releases import EXPERTS, release_of
from olive_ext.runtime.backend import IDLE
from olive_ext.runtime.device_session import DeviceSession
from olive_ext.runtime.folder import BuiltModel
from olive_ext.runtime.host_session import HostSession
from olive_ext.runtime.sessions import Session, Step, Tuning, open_session, runtime_version
from olive_ext.runtime.webgpu_faults import longest_right_step

_FUSED_BATCHES = range(2, 9)
_LARGEST_IN_MEMORY = 64 * MIB
_LAST = np.zeros((1, 1, 1), np.int32)


def _stage(path: Path, spec: ModelSpec, graph: GraphSpec, device: Device, threads: int, tuning: Tuning) -> Session:
    opened = partial(open_session, path / graph.file, device, threads, offsets=graph.has_offsets, **tuning._asdict())
    if not spec.in_place:
        return Session(opened(), graph)
    if not device.provider.is_gpu:
        return HostSession(opened(), graph)
    if graph.capturable and device.provider.recorded:
        with suppress(CannotStart):  # another release may place a node otherwise
            return DeviceSession(opened(capture=True), graph, device, capture=True)
    return DeviceSession(opened(), graph, device, capture=False)


def _as_loaded(folder: BuiltModel) -> ModelSpec:
    """Offsets need the graph to be loaded from memory. ONNX Runtime then follows no link to its weights, and would
    hold those that are inside it twice."""
    spec, last = folder.spec, folder.spec.graphs[-1]
    linked = any((folder.path / name).is_symlink() for name in spec.weight_files)
    if not last.has_offsets or not (linked or (folder.path / last.file).stat().st_size > _LARGEST_IN_MEMORY):
        return spec
    return spec.model_copy(update={"graphs": (*spec.graphs[:-1], last.model_copy(update={"has_offsets": False}))})


def _has_experts(spec: ModelSpec) -> bool:
    return any(EXPERTS in graph.needs for graph in spec.graphs)


def _verifies(spec: ModelSpec) -> bool:
    """With experts each token reads weights of its own, so a draft would save little."""
    last = spec.graphs[-1]
    return spec.in_place and spec.rewindable and (last.has_offsets or last.memory.logits > 0) and not _has_experts(spec)


def _trial_sizes(spec: ModelSpec, devices: Sequence[Device]) -> list[range]:
    on_gpu = [device.provider for device in devices if device.provider.is_gpu]
    # An expert's kernel depends on how many tokens choose it, which no trial can cover.
    if _has_experts(spec):
        return [range(1, 2)]
    if not (on_gpu and spec.profile.expanded):
        return []
    if len(on_gpu) < len(devices):  # the CPU has another kernel from two rows on
        return [range(1, 2)]
    release = release_of(runtime_version())
    batched = all(one.fused_batches_since and release >= one.fused_batches_since for one in on_gpu)
    return [range(1, min(one.fused_rows for one in on_gpu) + 1), *[_FUSED_BATCHES] * batched]


class OrtBackend:
    def __init__(self, folder: BuiltModel, devices: Sequence[Device], threads: int, tuning: Tuning) -> None:
        spec, profile = _as_loaded(folder), folder.spec.profile
        pairs = zip(spec.graphs, devices, strict=True)
        tuning = tuning._replace(alone=tuning.alone and not spec.staged)
        self._stages = [_stage(folder.path, spec, graph, device, threads, tuning) for graph, device in pairs]
        self._names = {tensor.role: tensor.name for graph in spec.graphs for tensor in (*graph.inputs, *graph.outputs)}
        self._hidden, self._rope_limit = spec.hidden, spec.rope_limit or sys.maxsize
        self._longest = min(longest_right_step(device) or sys.maxsize for device in devices)
        self.resumes, self.rewinds, self.takes_prefix = spec.in_place, spec.rewindable, "embeddings" in self._names
        self.verifies = _verifies(spec)
        self.chunk = min(device.provider.prefill_chunk for device in devices)
        self.row_overhead = -(-profile.fixed_states // max(profile.cache, 1))
        self.trial_sizes: Sequence[range] = _trial_sizes(spec, devices)
        self.sizes = range(1, sys.maxsize)

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        for stage in self._stages:
            stage.resize(rows, length, held)

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for stage in self._stages:
            stage.swap(rows, held)

    def checkpoint(self, row: int, *, restore: bool) -> None:
        for stage in self._stages:
            stage.checkpoint(row, restore=restore)

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        (rows, count), most = tokens.shape, self.sizes[-1]
        if rows > most:
            parts = (slice(start, start + most) for start in range(0, rows, most))
            return np.concatenate([self.run(first + p.start, tokens[p], lengths[p], prefix).copy() for p in parts])
        if count > self._longest:
            return self._in_pieces(first, tokens, lengths, prefix)
        if count == 1 and (more := self.sizes[0] - rows) > 0:
            tokens, lengths = np.vstack([tokens, np.full((more, 1), IDLE)]), np.append(lengths, [1] * more)
        return self._step(first, tokens, lengths, prefix)[:rows, -1]

    def verify(self, row: int, tokens: Sequence[int], length: int) -> np.ndarray:
        offsets = np.arange(len(tokens))[None, ::-1, None]
        return self._step(row, np.array([tokens]), np.array([length]), None, offsets)[0]

    def _in_pieces(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        if lengths[0] > self._rope_limit:
            raise OliveExtError(
                f"Past {self._rope_limit} tokens this model must read a prompt in one step, which the WebGPU plug-in "
                "miscomputes on this adapter. Use a shorter prompt, a newer plug-in, or another provider."
            )
        held = lengths - tokens.shape[1]
        for piece in np.array_split(tokens, -(-tokens.shape[1] // self._longest), axis=1):
            logits = self._step(first, piece, held := held + piece.shape[1], prefix)
        return logits[:, -1]

    def _step(
        self,
        first: int,
        tokens: np.ndarray,
        lengths: np.ndarray,
        prefix: np.ndarray | None,
        offsets: np.ndarray = _LAST,
    ) -> np.ndarray:
        (rows, count), names = tokens.shape, self._names
        idle = [row for row, token in enumerate(tokens[:, 0].tolist()) if token == IDLE]
        holding = [row for row in idle if lengths[row] > 1]
        if holding:  # attending to them would take as long as for a real row
            lengths = np.where(tokens[:, 0] == IDLE, 1, lengths)
        fresh = [row for row, length in enumerate(lengths.tolist()) if length == count and row not in idle]
        values = {names["tokens"]: np.maximum(tokens, 0) if idle else tokens, LOGIT_OFFSETS: offsets}
        if "mask" in names:
            alone = np.ones((1, lengths[0]), np.int64)
            values[names["mask"]] = alone if rows == 1 else np.arange(lengths.max()) < lengths[:, None]
        if "positions" in names:
            values[names["positions"]] = lengths[:, None] + np.arange(-count, 0)
        if "cache_branch" in names:
            values[names["cache_branch"]] = lengths[:1] > count
        if "embeddings" in names:
            given = np.empty((0, self._hidden)) if prefix is None else prefix
            values[names["embeddings"]] = np.broadcast_to(given, (rows, *given.shape))
        for stage in self._stages:
            values |= stage.run(Step(first, rows, count, fresh, idle, holding), values)
        return values[names["logits"]]
