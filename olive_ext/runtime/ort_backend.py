"""The back end for the CPU and CUDA: ONNX Runtime, with a session for each stage."""

from collections.abc import Sequence

import numpy as np

from olive_ext.errors import OliveExtError, some
from olive_ext.runtime.devices import Device
from olive_ext.runtime.folder import IN_PLACE, INPUTS_EMBEDS, Folder
from olive_ext.runtime.sessions import BufferSession, Session, open_session

_FED = {"input_ids", "attention_mask", "position_ids", "use_cache_branch", INPUTS_EMBEDS}


class OrtBackend:
    def __init__(self, folder: Folder, devices: Sequence[Device], threads: int, *, batches: bool) -> None:
        self._width = folder.width
        self._stages: list[Session] = []
        known = set(_FED)
        for stage, device in zip(folder.stages, devices, strict=True):
            session = open_session(stage.graph, device, threads, alone=len(devices) == 1, batches=batches)
            in_place = IN_PLACE in session.get_modelmeta().custom_metadata_map
            opened = (
                BufferSession(session, folder.head_size, device) if in_place else Session(session, folder.head_size)
            )
            if unknown := sorted(set(opened.inputs) - known):
                raise OliveExtError(f"{stage.graph} has the input {some(unknown)}, which cannot be made from a text.")
            known.update(opened.outputs)
            self._stages.append(opened)
        if "logits" not in known:
            raise OliveExtError(f"The model in {folder.path} has no output named logits, so it cannot generate.")
        self.resumes = all(isinstance(stage, BufferSession) for stage in self._stages)
        self.swaps = all(device.kind == "cpu" for device in devices)
        self._takes_positions = any("position_ids" in stage.inputs for stage in self._stages)
        self.takes_prefix = INPUTS_EMBEDS in self._stages[0].inputs

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        for stage in self._stages:
            stage.resize(rows, length, held)

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        for stage in self._stages:
            stage.swap(rows, held)

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        (rows, count), wanted = tokens.shape, self._stages[0].inputs
        mask = np.ones((1, lengths[0]), np.int64) if rows == 1 else np.arange(lengths.max()) < lengths[:, None]
        values = {"input_ids": tokens, "attention_mask": mask}
        if self._takes_positions:
            values["position_ids"] = lengths[:, None] + np.arange(-count, 0)
        if "use_cache_branch" in wanted:
            values["use_cache_branch"] = lengths[:1] > count
        if INPUTS_EMBEDS in wanted:
            values[INPUTS_EMBEDS] = np.empty((rows, 0, self._width)) if prefix is None else prefix[None]
        for stage in self._stages:
            values |= stage.run(first, values)
        return values["logits"][:, -1]
