"""What a probe or a calibration has finished, as files in its work folder."""

import json
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from olive_ext.common.files import content_digest, write_atomically
from olive_ext.graph.quantization.sites import Site
from olive_ext.quant.balance import Observation
from olive_ext.quant.blockwise import Finished, QuantizedWeight
from olive_ext.weights import arrays
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.recipe import Recipe, Stored


class Journal:
    """Every file has its digest here, so one that a crash damaged is noticed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "journal.json"
        self.state: dict[str, Any] = {"segment": 0, "files": {}}
        if self._path.is_file():
            try:
                state = json.loads(self._path.read_bytes())
                if all(content_digest(folder / name) == digest for name, digest in state["files"].items()):
                    self.state = state
            except OSError, ValueError:
                pass

    def record(self, files: Collection[str] = (), **changes: Any) -> None:
        known = self.state["files"]
        digests = {name: known.get(name) or content_digest(self.folder / name) for name in files}
        self.state |= changes | {"files": digests}
        write_atomically(self._path, json.dumps(self.state).encode())


class SavedProbe:
    """It spares a resumed build the first of its two reads, which may be a download."""

    def __init__(self, folder: Path, sites: Sequence[Site]) -> None:
        names = xxhash.xxh3_64_hexdigest(json.dumps([site.name for site in sites]).encode())
        self._sites, self._path = sites, folder / f"probe-{names}.npz"

    def save(self, seen: Mapping[Site, Observation]) -> None:
        entries: dict[str, Any] = {}
        for index, found in ((index, seen[site]) for index, site in enumerate(self._sites) if site in seen):
            entries[f"vectors{index}"] = arrays.bits_of(np.stack([found.columns, found.energy]))
            entries[f"cost{index}"] = found.cost
        np.savez(partial := self._path.with_name("partial.npz"), **entries)
        partial.replace(self._path)

    def load(self) -> dict[Site, Observation] | None:
        """None unless it is whole, which the archive's checksums tell."""
        seen = {}
        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file) as entries:
                for index, site in enumerate(self._sites):
                    if f"cost{index}" in entries:
                        bits = entries[f"vectors{index}"]
                        columns, energy = bits.view(arrays.BFLOAT16 if bits.itemsize == 2 else arrays.FLOAT32)
                        seen[site] = Observation(columns, energy, float(entries[f"cost{index}"]))
        except OSError, zipfile.BadZipFile:
            return None
        return seen


class CodesFile:
    """A quantized weight's three tensors, one after the other."""

    def __init__(self, quantized: QuantizedWeight, path: Path) -> None:
        self.quantized, self.path = quantized, path
        self._offsets = np.cumsum([0, *(output.nbytes for output in quantized.outputs)]).tolist()

    def write(self, rows: range, tensors: tuple[np.ndarray, ...]) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            for offset, tensor in zip(self._offsets, tensors, strict=False):
                file.seek(offset + rows.start * (tensor.nbytes // len(rows)))
                file.write(np.ascontiguousarray(tensor).view(np.uint8).data)

    def finished(self, input_scale: Recipe | None) -> Finished:
        quantized, blob, height = self.quantized, LocalFile(self.path), self.quantized.source.height
        parts = (
            Stored(blob, offset, output.dtype, (height, output.size // height), self.path.name)
            for offset, output in zip(self._offsets, quantized.outputs, strict=False)
        )
        return Finished(quantized.source, quantized.spec, tuple(parts), input_scale=input_scale)
