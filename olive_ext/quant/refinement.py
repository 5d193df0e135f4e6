"""A second 4-bit matrix that makes some rows of a 4-bit head about as exact as 8 bits would."""

from dataclasses import dataclass

import numpy as np

from olive_ext.quant.blockwise import QuantizedWeight, Rounded, dequantized, unpack
from olive_ext.weights import arrays
from olive_ext.weights.recipe import Derived, Recipe, as_slice


@dataclass(frozen=True)
class Dequantized(Derived):
    """The weights that the codes stand for. Those of refined rows are as good as exact, unless `coarse`."""

    quantized: QuantizedWeight
    coarse: bool = False

    @property
    def source(self) -> Recipe:  # type: ignore[override]
        return self.quantized.source

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return arrays.FLOAT32

    def working_bytes(self, rows: int, columns: int) -> int:
        return 12 * rows * self.width + self.quantized.working_bytes(rows)

    def read(self, rows: range, columns: range) -> np.ndarray:
        quantized, spec = self.quantized, self.quantized.spec
        codes, scales, zeros = quantized.compute(rows)
        codes, zeros = codes.reshape(len(rows), spec.blocks, -1), unpack(zeros) if spec.bits == 4 else zeros
        found = dequantized(codes, arrays.to_float32(scales), zeros[:, : spec.blocks], spec.bits)[:, : self.width]
        found *= _factors(quantized)
        for run in spec.refined_rows(self.height) if spec.refined and not self.coarse else ():
            if span := range(max(rows.start, run.start), min(rows.stop, run.stop)):
                found[as_slice(span, rows.start)] = arrays.to_float32(self.source.read_rows(span))
        return found[:, as_slice(columns)]


def _factors(quantized: QuantizedWeight) -> np.ndarray | float:
    return arrays.to_float32(quantized.input_scale.array()) if quantized.input_scale else 1.0


@dataclass(frozen=True)
class _Residual(Derived):
    """What rounding left of the refined rows, and then a row of zeros for all the others."""

    source: Dequantized

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.source.quantized.spec.refinement(self.source.height)[0], self.source.width

    def read(self, rows: range, columns: range) -> np.ndarray:
        out, start, quantized = np.zeros((len(rows), self.width), np.float32), 0, self.source.quantized
        for run in quantized.spec.refined_rows(self.source.height):
            if span := range(max(rows.start - start, 0), min(rows.stop - start, len(run))):
                exact = arrays.to_float32(quantized.source.read_rows(run[as_slice(span)]))
                out[as_slice(span, rows.start - start)] = exact - self.source.read_rows(run[as_slice(span)])
            start += len(run)
        return (out / _factors(quantized))[:, as_slice(columns)]


def refinement_of(quantized: QuantizedWeight) -> tuple[Rounded, np.ndarray]:
    """The second matrix, and each token's row in it."""
    height = quantized.source.height
    rows, spec = quantized.spec.refinement(height)
    places = np.full(height, rows - 1, np.int32)
    tokens = np.concatenate([np.arange(run.start, run.stop) for run in quantized.spec.refined_rows(height)])
    places[tokens] = np.arange(tokens.size)
    return Rounded(_Residual(Dequantized(quantized, coarse=True)), spec, symmetric=True), places
