"""A matrix as the three tensors of MatMulNBits: packed codes, scales and packed zero points."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from olive_ext.weights import arrays
from olive_ext.weights.joint import Joint, Output
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.values import not_finite, too_large_for_float16

BLOCK_SIZES = (16, 32, 64, 128)
_UINT8 = np.dtype(np.uint8)
_STRETCHES = {16: (-1.0, -0.1, 0.8), 32: (-0.9, 0.1, 1.0), 64: (-0.4, 0.5, 1.4), 128: (0.0, 0.8, 1.7)}
"""Longer blocks gain more from clipping. Three tries come within 2% of the error of a dozen."""
THOROUGH = tuple(np.arange(-2, 2.6, 0.375))


@dataclass(frozen=True)
class QuantSpec:
    """How the rows of a matrix are cut into blocks and quantized."""

    bits: int
    block: int
    blocks: int
    """In each row. They may reach past the matrix's width, where the weights are zero."""
    scale_dtype: np.dtype
    planes: bool = False
    """Whether 8-bit codes are stored as two 4-bit matrices."""
    refined: int = 0
    """How many of a 4-bit head's first rows get a second matrix, for what the first leaves."""
    unfused: bool = False
    """Whether it keeps its zero points, at the price of a fused kernel that takes none."""

    def refined_rows(self, height: int) -> tuple[range, range]:
        """The last rows are refined too, since that is where special tokens are added."""
        return range(self.refined), range(height - math.ceil(height / 128), height)

    def refinement(self, height: int) -> tuple[int, QuantSpec]:
        """The height and the spec of that second matrix."""
        width = self.blocks * self.block
        block = max(size for size in BLOCK_SIZES if not width % size)
        return sum(map(len, self.refined_rows(height))) + 1, QuantSpec(4, block, width // block, self.scale_dtype)

    def nbytes(self, height: int, *, zeros: bool = True) -> int:
        if self.planes:
            return 2 * replace(self, bits=4, planes=False).nbytes(height, zeros=zeros)
        own = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.tensor_layouts(height)[: 2 + zeros])
        if not self.refined:
            return own
        rows, spec = self.refinement(height)
        return own + spec.nbytes(rows, zeros=zeros) + 4 * height

    def tensor_layouts(self, rows: int) -> list[tuple[np.dtype, tuple[int, ...]]]:
        """The types and shapes of the codes, the scales and the zero points."""
        return [
            (_UINT8, (rows, self.blocks, self.block * self.bits // 8)),
            (self.scale_dtype, (rows, self.blocks)),
            (_UINT8, (rows, math.ceil(self.blocks * self.bits / 8))),
        ]

    def padded(self, matrix: np.ndarray) -> np.ndarray:
        missing = self.blocks * self.block - matrix.shape[1]
        return np.ascontiguousarray(np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of codes as bytes, the first of two 4-bit codes in the low half, each row ending on a whole byte."""
    if bits == 8:
        return codes
    even = np.pad(codes, ((0, 0), (0, 1))) if codes.shape[1] % 2 else codes
    pairs = np.ascontiguousarray(even).view(np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def unpack(packed: np.ndarray) -> np.ndarray:
    """4-bit codes, one to a byte."""
    wide = packed.astype(np.uint16)
    return ((wide | (wide << 4)) & 0x0F0F).view(np.uint8)


@dataclass(frozen=True)
class QuantizedWeight(Joint):
    """`source` has one row for each output feature."""

    source: Recipe
    spec: QuantSpec
    input_scale: Recipe | None = field(default=None, kw_only=True)
    """What the graph multiplies each input feature by. The quantized columns are divided by it.
    For a stack of experts it may have a row for each."""

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes(self.source.height)

    @property
    def stored(self) -> list[tuple[Output, ...]]:
        """The tensors of each matrix in the file. The matrices add up to this one."""
        outputs = Planes(self).outputs if self.spec.planes else self.outputs
        return [outputs[start : start + 3] for start in range(0, len(outputs), 3)]

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        layouts = self.spec.tensor_layouts(self.source.height)
        return tuple(Output(self, index, *layout) for index, layout in enumerate(layouts))

    def checked(self, values: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
        peak = arrays.magnitude(values)
        if not math.isfinite(peak):
            raise not_finite(self.source)
        largest = peak * (1 if gains is None else max(float(gains.max()), 1))
        if self.spec.scale_dtype == arrays.FLOAT16 and largest > arrays.FLOAT16_MAX:
            raise too_large_for_float16(self.source, peak)
        return values

    def stored_scales(self, scales: np.ndarray) -> np.ndarray:
        dtype = self.spec.scale_dtype
        return arrays.to_float16(scales) if dtype == arrays.FLOAT16 else scales.astype(dtype, copy=False)


@dataclass(frozen=True)
class Planes(Joint):
    """An 8-bit matrix as the exact sum of two 4-bit ones: the high halves of its codes and zero points at 16 times
    the scale, and the low halves at the scale."""

    whole: QuantizedWeight

    @property
    def source(self) -> Recipe:  # type: ignore[override]
        return self.whole.source

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        spec = replace(self.whole.spec, bits=4)
        layouts = 2 * spec.tensor_layouts(self.source.height)
        return tuple(Output(self, index, *layout) for index, layout in enumerate(layouts))

    def working_bytes(self, rows: int) -> int:
        return self.whole.working_bytes(rows) + 3 * self.whole.nbytes * rows // self.source.height

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        codes, scales, zeros = self.whole.compute(rows)
        codes = codes.reshape(len(rows), -1)
        coarse = self.whole.stored_scales(16 * arrays.to_float32(scales))
        return pack(codes >> 4, 4), coarse, pack(zeros >> 4, 4), pack(codes & 15, 4), scales, pack(zeros & 15, 4)


def round_to_nearest(
    values: np.ndarray,
    spec: QuantSpec,
    *,
    gains: np.ndarray | None = None,
    importance: np.ndarray | None = None,
    symmetric: bool = False,
    search: bool | tuple[float, ...] = True,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The packed codes, the float32 scales and the unpacked zero points of some rows, whose columns are first
    multiplied by `gains`. `importance` weighs each column's squared errors. `search` may list the stretches to try."""
    from olive_ext.quant import rtn

    kind = {arrays.FLOAT16: rtn.FROM_FLOAT16, arrays.BFLOAT16: rtn.FROM_BFLOAT16}.get(values.dtype)
    if kind is None:
        kind, values = rtn.FROM_FLOAT32, arrays.to_float32(values)
    codes = np.empty((len(values), spec.blocks, spec.block * spec.bits // 8), np.uint8)
    scales = np.empty((len(values), spec.blocks), np.float32)
    zeros = np.empty(scales.shape, np.uint8)
    # Symmetric codes reach one step less on one side, so without a search they leave that step free.
    stretches: tuple[float, ...] = (-2.0 if symmetric else 0.0,)
    if search and spec.bits == 4:
        stretches = search if isinstance(search, tuple) else _STRETCHES[spec.block]
    importance = None if importance is None else importance / importance.mean()
    rtn.quantize_blocks(
        np.require(spec.padded(values), requirements="W").reshape(-1).view(np.uint8),
        kind,
        spec.block,
        spec.bits,
        symmetric,
        spec.scale_dtype == arrays.FLOAT16,
        np.array(stretches, np.float32),
        *(
            rtn.by_lane(np.ones(spec.block) if f is None else spec.padded(f[None]), spec.block)
            for f in (gains, importance)
        ),
        codes.reshape(-1).view(np.uint32),
        scales.reshape(-1),
        zeros.reshape(-1),
    )
    return codes, scales, zeros


def dequantized(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int) -> np.ndarray:
    """The padded rows that `round_to_nearest`'s results stand for."""
    steps = np.subtract(unpack(codes) if bits == 4 else codes, zeros[..., None], dtype=np.float32)
    steps *= scales[..., None]
    return steps.reshape(len(codes), -1)


@dataclass(frozen=True)
class Finished(QuantizedWeight):
    """A weight that calibration has already computed."""

    parts: tuple[Recipe, ...] = ()

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        return tuple(part.read_rows(rows) for part in self.parts)


@dataclass(frozen=True)
class Rescaled(QuantizedWeight):
    """Another weight's codes, whose input scale the graph applies elsewhere, or whose scales take over factors."""

    quantized: QuantizedWeight
    row_scale: Recipe | None = None
    factor: float = 1.0

    def working_bytes(self, rows: int) -> int:
        return self.quantized.working_bytes(rows)

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        codes, scales, zeros = self.quantized.compute(rows)
        if self.row_scale or self.factor != 1:
            scales = arrays.to_float32(scales) * np.float32(self.factor)
            if self.row_scale:
                scales *= self.row_scale.read(range(1), rows).T
            scales = self.stored_scales(self.checked(scales))
        return codes, scales, zeros


@dataclass(frozen=True)
class Plane(QuantizedWeight):
    """One of a weight's `Planes` by itself, to be stacked."""

    whole: QuantizedWeight
    low: bool

    def working_bytes(self, rows: int) -> int:
        return Planes(self.whole).working_bytes(rows)

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        return Planes(self.whole).compute(rows)[3 * self.low :][:3]


@dataclass(frozen=True)
class Stacked(QuantizedWeight):
    """Weights with one spec, one below the other."""

    parts: tuple[QuantizedWeight, ...] = ()

    def working_bytes(self, rows: int) -> int:
        return max(part.working_bytes(rows) for part in self.parts) + self.nbytes * rows // self.source.height

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        pieces, start = [], 0
        for part in self.parts:
            if span := range(max(rows.start - start, 0), min(rows.stop - start, part.source.height)):
                pieces.append([result.reshape(len(span), -1) for result in part.compute(span)])
            start += part.source.height
        return tuple(map(np.concatenate, zip(*pieces, strict=True)))


@dataclass(frozen=True)
class Rounded(QuantizedWeight):
    symmetric: bool = False
    search: bool = True
    energy: Recipe | None = None
    """Of each input feature, which is what an error in its column costs: one row, or one for each expert."""

    def working_bytes(self, rows: int) -> int:
        width = self.spec.blocks * self.spec.block
        return super().working_bytes(rows) + (rows * width * self.source.dtype.itemsize) * (width > self.source.width)

    def _for_row(self, vectors: Recipe | None, row: int) -> np.ndarray | None:
        if vectors is None:
            return None
        expert = row * vectors.height // self.source.height
        return arrays.to_float32(vectors.read_rows(range(expert, expert + 1)))[0]

    def factors(self, row: int) -> np.ndarray:
        found = self._for_row(self.input_scale, row)
        return np.ones(self.source.width, np.float32) if found is None else found

    def importance(self, row: int, factors: np.ndarray) -> np.ndarray | None:
        energy = self._for_row(self.energy, row)
        return None if energy is None else energy * np.square(factors)

    def _rounded(self, rows: range) -> tuple[np.ndarray, ...]:
        factors = self.factors(rows.start)
        gains, importance = 1 / factors, self.importance(rows.start, factors)
        values = self.checked(self.source.read_rows(rows), gains)
        codes, scales, zeros = round_to_nearest(
            values, self.spec, gains=gains, importance=importance, symmetric=self.symmetric, search=self.search
        )
        return codes, self.stored_scales(scales), pack(zeros, self.spec.bits)

    def compute(self, rows: range) -> tuple[np.ndarray, ...]:
        each = self.source.height // (self.energy.height if self.energy else 1)
        pieces = [
            self._rounded(range(max(rows.start, expert * each), min(rows.stop, (expert + 1) * each)))
            for expert in range(rows.start // each, math.ceil(rows.stop / each))
        ]
        return pieces[0] if len(pieces) == 1 else tuple(map(np.concatenate, zip(*pieces, strict=True)))
