"""Calibrated quantization of one decoder: what it will need, the choice of specs for a size, and the run itself."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from olive_ext.common.console import progress
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.graph.genai import recorded_decoder
from olive_ext.graph.quantization.scheme import Scheme
from olive_ext.graph.quantization.sites import Site
from olive_ext.layerwise import texts
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.quant.allocation import allocate
from olive_ext.quant.balance import Balance
from olive_ext.quant.blockwise import BLOCK_SIZES, QuantizedWeight, QuantSpec, Rounded

CALIBRATED_ON = "olive_ext.calibrated_on"
"""Model metadata: digests of passages of the calibration text, by which an evaluation on it is refused."""
_TORCH = 450 * MIB


@dataclass(frozen=True)
class Calibration:
    scheme: Scheme
    methods: Sequence[str]
    text: Path | None
    tokens: int
    device: str
    threads: int

    def quantized(self, site: Site, spec: QuantSpec) -> Rounded:
        quantized = self.scheme.rounded(site, spec)
        if "awq" in self.methods and spec.bits == 4:  # a stand-in for the factors that the search will find
            return replace(quantized, input_scale=Balance(site.matrix, 0, spec.scale_dtype))
        return quantized

    def choices(self, site: Site, *, free: bool, usual: QuantSpec) -> list[Rounded]:
        """The ways to quantize a site. The first is the one whose sensitivity is measured."""
        if not free or self.scheme.wants_eight_bits(site):
            return [self.quantized(site, usual)]
        blocks = (size for size in BLOCK_SIZES if size <= (self.scheme.longest_block(site) or size))
        specs = [self.scheme.spec(site, 4, block) for block in (self.scheme.block, *blocks)]
        specs.append(replace(self.scheme, bits=4).usual_spec(site, 8))
        return [self.quantized(site, spec) for spec in dict.fromkeys(specs)]

    def with_eight_bits(self, site: Site, usual: QuantSpec) -> list[Rounded]:
        """The usual way, and 8 bits."""
        specs = usual, self.scheme.usual_spec(site, 8)
        return [self.quantized(site, spec) for spec in (specs if usual.bits == 4 else [usual])]

    def needs(self, sites: Sequence[Site], table_size: int) -> tuple[int, int]:
        """The memory that the run adds to the process, and its disk beside the codes."""
        widest, largest = max(site.matrix.width for site in sites), max(site.matrix.size for site in sites)
        fitting = (17 * widest**2 if "gptq" in self.methods else 0) + 16 * 4 * texts.WINDOW * widest + 26 * largest
        item = max(int(site.dtype.itemsize) for site in sites)
        return _TORCH + max(fitting, 7 * table_size), 2 * self.tokens * 2 * (item + 2) * widest

    def run(
        self,
        model: ir.Model,
        choices: Mapping[Site, Sequence[Rounded]],
        budget: int,
        tokenizer: Companion | None,
        folder: Path,
    ) -> dict[Site, QuantizedWeight]:
        from olive_ext.layerwise.segment import Algebra
        from olive_ext.layerwise.sensitivity import measure_sensitivity
        from olive_ext.layerwise.sequential import Journal, calibrate

        if tokenizer is None:
            raise OliveExtError("Calibration needs the model's tokenizer, and this model has none.")
        tokenizer.write(folder / "tokenizer.json")
        context = (recorded_decoder(model) or {}).get("context_length", texts.WINDOW)
        path = self.text or texts.CALIBRATION_TEXT
        sample = texts.Encoder(folder / "tokenizer.json", context).sample(
            texts.read_text(path, self.tokens), self.tokens, str(path), vary=self.text is None
        )
        model.metadata_props[CALIBRATED_ON] = json.dumps(sorted(set(texts.passages(sample.text))))
        segmented, algebra, journal = SegmentedGraph(model), Algebra(self.device, self.threads), Journal(folder)
        if "chosen" not in journal.state:
            chosen = [0] * len(choices)
            if any(len(options) > 1 for options in choices.values()):
                specs = {site: [quantized.spec for quantized in options] for site, options in choices.items()}
                with progress(
                    "Measuring each tensor's sensitivity", len(segmented.segments), in_bytes=False
                ) as advance:
                    sensitivity = measure_sensitivity(segmented, specs, sample.windows[0], algebra, advance)
                sized = [
                    [(c.nbytes, h) for c, h in zip(choices[site], sensitivity[site], strict=True)] for site in choices
                ]
                chosen = allocate(sized, budget)
            journal.record(chosen=chosen)
        quantized_weights = {
            site: choices[site][index] for site, index in zip(choices, journal.state["chosen"], strict=True)
        }
        return (
            calibrate(segmented, quantized_weights, sample, self.methods, algebra, journal)
            if self.methods
            else dict(quantized_weights)
        )


def guess(choices: Mapping[Site, Sequence[Rounded]], budget: int) -> dict[Site, QuantizedWeight]:
    """Quantized weights of the size that the measured ones will have, for the preflight."""
    sized = [[(quantized.nbytes, 1 / quantized.nbytes) for quantized in options] for options in choices.values()]
    return {site: choices[site][index] for site, index in zip(choices, allocate(sized, budget), strict=True)}
