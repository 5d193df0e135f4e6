"""Running one decoder to quantize it: the probe, the calibration, and what each will need."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from olive_ext.common.console import progress
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.quantization.sites import Site, find_sites, sharing_input
from olive_ext.hardware.processor import has_bfloat16, operations_per_second
from olive_ext.layerwise import probe, texts
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.journal import Journal, SavedProbe
from olive_ext.quant.balance import Observation
from olive_ext.quant.blockwise import QuantizedWeight, Rounded

CALIBRATED_ON = "olive_ext.calibrated_on"
"""Model metadata: digests of passages of the calibration text, by which an evaluation on it is refused."""
_TORCH, _RUNTIME = 450 * MIB, 40 * MIB
_PER_WEIGHT, _PER_FEATURE, _BFLOAT16_GAIN = 8000, 12000, 3
"""Fitted to timed runs: what else is done for a weight, and for a token's feature, in a MatMul's operations."""
_TOKENIZER = 10
"""What a loaded tokenizer takes, over the size of its file."""


def _observed_bytes(site: Site) -> int:
    return (site.experts * (4 + int(site.dtype.itemsize)) if site.is_second else 16) * site.matrix.width


@dataclass(frozen=True)
class Calibration:
    model: ir.Model
    tokenizer: Companion | None
    methods: Sequence[str]
    text: Path | None
    tokens: int
    device: str
    threads: int
    probe_tokens: int

    def needs(self, sites: Collection[Site]) -> tuple[int, int]:
        """The memory that the run adds to the process, and its disk beside the codes."""
        widest = max(site.matrix.width for site in sites)
        probing = _RUNTIME + min(self.threads, probe.MOST_THREADS) * (12 * 128 + 16 * self.probe_tokens) * widest
        probing += 40 * self.probe_tokens * widest + sum(map(_observed_bytes, sites))
        probing += _TOKENIZER * (self.tokenizer.size if self.tokenizer else 0)
        if not self.methods:
            return probing, 0
        largest = max(site.matrix.size // site.experts for site in sites if not site.is_embedding)
        square = widest**2 * ("gptq" in self.methods)
        gathering = 17 * square + 16 * 4 * texts.WINDOW * widest
        fitting = max(gathering, 10 * square + 26 * min(largest, 1 << 24) + 10 * min(largest, 4 * widest**2))
        fitting += 16 * self.tokens * widest * any(site.is_expert for site in sites)
        item = max(int(site.dtype.itemsize) for site in sites)
        return _TORCH + max(probing, fitting), 2 * self.tokens * 2 * (item + 2) * widest

    def seconds(self, sites: Collection[Site]) -> float:
        """About how long the calibration takes on the processor."""
        if not self.methods:
            return 0.0
        tokens, full, tables = self.tokens, "gptq" in self.methods, max(site.matrix.height for site in sites)
        fast = slow = 0.0  # operations in bfloat16, where there is such a thing, and in float32
        for group in sharing_input(site for site in sites if not site.is_embedding):
            site, size = group[0], sum(one.matrix.size for one in group)
            width, each = site.matrix.width, site.node.attributes.get_int("k", 1) if site.is_expert else 1
            runs = site.is_expert or site.matrix.height < tables
            fast += (
                4 * tokens * each * size / site.experts * runs + full * (3 * tokens * each * width + 8 * size) * width
            )
            slow += full * (3 * size * width + site.experts * width**3)
            slow += _PER_WEIGHT * size + _PER_FEATURE * tokens * each * width
        return (fast / (_BFLOAT16_GAIN if has_bfloat16() else 1) + slow) / operations_per_second(self.threads)

    def _encoder(self, folder: Path) -> texts.Encoder:
        if self.tokenizer is None:
            raise OliveExtError("Calibration needs the model's tokenizer, and this model has none.")
        self.tokenizer.write(folder / "tokenizer.json")
        context = (recorded_decoder(self.model) or {}).get("context_length", texts.WINDOW)
        return texts.Encoder(folder / "tokenizer.json", context)

    def _remember(self, text: str) -> None:
        known = json.loads(self.model.metadata_props.get(CALIBRATED_ON, "[]"))
        self.model.metadata_props[CALIBRATED_ON] = json.dumps(sorted({*known, *texts.passages(text)}))

    def observe(self, segmented: SegmentedGraph, folder: Path) -> dict[Site, Observation]:
        """Raises Unscorable if the model cannot be run here."""
        sites = find_sites(self.model)
        vocabulary = max((site.matrix.height for site in sites if site.is_embedding), default=1 << 8)
        if self.tokenizer is None and not self.text:
            ids = texts.frequent_tokens(vocabulary, self.probe_tokens, np.random.default_rng(0))
        else:
            text = texts.read_text(self.text or texts.PROBE_TEXT, texts.WINDOW)
            ids, used = self._encoder(folder).opening(text, self.probe_tokens, str(self.text))
            if self.text:
                self._remember(used)
        saved = SavedProbe(folder, sites)
        if (seen := saved.load()) is None:
            with progress("Probing the model", len(segmented.segments), in_bytes=False) as advance:
                seen = probe.probe(segmented, ids % vocabulary, self.threads, advance)
            saved.save(seen)
        return seen

    def run(
        self, segmented: SegmentedGraph, chosen: Mapping[Site, Rounded], folder: Path
    ) -> dict[Site, QuantizedWeight]:
        from olive_ext.layerwise.algebra import Algebra
        from olive_ext.layerwise.sequential import calibrate

        path = self.text or texts.CALIBRATION_TEXT
        text = texts.read_text(path, self.tokens)
        sample = self._encoder(folder).sample(text, self.tokens, str(path), vary=self.text is None)
        self._remember(sample.text)
        return calibrate(segmented, chosen, sample, self.methods, Algebra(self.device, self.threads), Journal(folder))
