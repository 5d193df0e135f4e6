"""Blockwise round-to-nearest quantization with a search for each block's scale.

The loops run across a group of blocks instead of within one. That keeps every vector lane busy with no horizontal
sums, and fixes the order of additions, so the result is the same on any processor.
"""

from typing import Any

import numpy as np

from olive_ext.weights.floats import f32, from_bfloat16, from_bits, from_float16, inlined, kernel, to_float16, u32

FROM_FLOAT32, FROM_FLOAT16, FROM_BFLOAT16 = 0, 1, 2
_GROUP = 64
_TINY = 1e-30


def by_lane(factors: np.ndarray, block: int) -> np.ndarray:
    """A padded row's factors with a column for each block, repeated so that any group's are side by side."""
    columns = factors.astype(np.float32).reshape(-1, block).T
    return np.ascontiguousarray(columns[:, np.arange(columns.shape[1] + _GROUP) % columns.shape[1]])


@inlined
def _spread(tile: Any, each: int, widened: Any, gains: Any, place: Any, x: Any, low: Any, high: Any) -> None:
    """Unpacks `each` floats from every word of `tile` into rows of `x`, times their gains, and finds their range."""
    halves = tile.view(np.uint32)  # a loop's widest type sets its number of lanes
    for run in range(len(tile)):
        for b in range(_GROUP):
            lower, upper, least, most = halves[run, 2 * b], halves[run, 2 * b + 1], low[b], high[b]
            for k in range(each):
                bits = u32((lower if 2 * k < each else upper) >> u32(64 // each * k % 32))
                value = widened(bits) * gains[each * run + k, place + np.uint64(b)]
                x[each * run + k, b] = value
                least, most = value if value < least else least, value if value > most else most
            low[b], high[b] = least, most


@inlined
def _packed(x: Any, first_row: int, bits: int, inverse: Any, zero: Any, word: Any) -> None:
    """Fills `word` with the codes of as many rows of `x` as fit. Half a word is exact in a float."""
    top = f32((1 << bits) - 1)
    for b in range(_GROUP):
        lower = upper = f32(0)
        for k in range(32 // bits):
            q = np.rint(x[first_row + k, b] * inverse[b]) + zero[b]
            q = q if q > f32(0) else f32(0)
            q = (q if q < top else top) * f32(1 << (k * bits % 16))
            lower, upper = (lower + q, upper) if k * bits < 16 else (lower, upper + q)
        word[b] = u32(np.int32(lower)) | u32(u32(np.int32(upper)) << u32(16))


@inlined
def _keep_better(kept: Any, tried: Any, kept_gain: Any, tried_gain: Any) -> None:
    """By exact arithmetic, since the compiler would turn a choice into a branch."""
    for b in range(_GROUP):
        better = f32(tried_gain[b] > kept_gain[b])
        kept[b] = better * tried[b] + (f32(1) - better) * kept[b]


@kernel
def quantize_blocks(
    raw: np.ndarray,
    kind: int,
    block: int,
    bits: int,
    symmetric: bool,
    half_scales: bool,
    stretches: np.ndarray,
    gains: np.ndarray,
    importance: np.ndarray,
    words: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
) -> None:
    """Fill `words` (packed codes), `scales` and `zeros` from the floats whose bytes are `raw`.

    Each candidate spreads a block over `stretch` more steps than there are, which clips its extremes. Its scale is
    then refitted by least squares, and the candidate with the least error wins. The values are first multiplied
    by `gains`, and `importance` weighs their squared errors; both come from `by_lane`.
    """
    packed, runs = raw.view(np.uint64), block // (2 if kind == FROM_FLOAT32 else 4)
    top, middle = f32((1 << bits) - 1), f32(1 << (bits - 1))
    block_words = block * bits // 32
    x = np.zeros((block, _GROUP), np.float32)
    tile = np.zeros((runs, _GROUP), np.uint64)
    low, high = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    inverse, zero = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    cross, square = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    best_gain, best_scale = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    best_zero, scale, gain = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    word = np.empty(_GROUP, np.uint32)

    for first in range(0, scales.size, _GROUP):
        count = min(_GROUP, scales.size - first)
        for b in range(count):  # eight bytes at a time, since this transposition is the one loop that is not vectorized
            source = np.uint64((first + b) * runs)
            for j in range(np.uint64(runs)):
                tile[j, b] = packed[source + j]
        for b in range(_GROUP):
            low[b] = high[b] = best_scale[b] = best_zero[b] = f32(0)
            best_gain[b] = f32(-1)
        gain_place = np.uint64(first % (gains.shape[1] - _GROUP))
        if kind == FROM_FLOAT32:
            _spread(tile, 2, from_bits, gains, gain_place, x, low, high)
        elif kind == FROM_FLOAT16:
            _spread(tile, 4, from_float16, gains, gain_place, x, low, high)
        else:
            _spread(tile, 4, from_bfloat16, gains, gain_place, x, low, high)

        place = np.uint64(first % (importance.shape[1] - _GROUP))
        for stretch in stretches:
            if symmetric:  # the extreme goes to the longer, negative side, by the sign of the scale
                for b in range(_GROUP):
                    extreme = high[b] if high[b] > -low[b] else low[b]
                    inverse[b] = -(middle + stretch * f32(0.5)) / extreme if abs(extreme) > f32(_TINY) else f32(0)
                    zero[b] = middle
            else:
                for b in range(_GROUP):
                    span = high[b] - low[b]
                    inverse[b] = (top + stretch) / span if span > f32(_TINY) else f32(0)
                for b in range(_GROUP):
                    centred = np.rint((top - (high[b] + low[b]) * inverse[b]) * f32(0.5))
                    zero[b] = min(max(centred, f32(0)), top)
            for b in range(_GROUP):
                cross[b] = square[b] = f32(0)
            for j in range(0, block, 8):
                for b in range(_GROUP):
                    c, s, floor, ceiling = cross[b], square[b], -zero[b], top - zero[b]
                    for k in range(8):
                        value = x[j + k, b]
                        q = np.rint(value * inverse[b])
                        q = q if q > floor else floor
                        q = q if q < ceiling else ceiling
                        weighted = q * importance[j + k, place + np.uint64(b)]
                        c += weighted * value
                        s += weighted * q
                    cross[b], square[b] = c, s
            for b in range(_GROUP):  # in several loops, each of so few arrays that it is vectorized
                scale[b] = cross[b] / (square[b] if square[b] > f32(_TINY) else f32(1))
            for b in range(_GROUP):
                gain[b] = scale[b] * cross[b]
            _keep_better(best_scale, scale, best_gain, gain)
            _keep_better(best_zero, zero, best_gain, gain)
            _keep_better(best_gain, gain, best_gain, gain)

        if half_scales:
            for b in range(_GROUP):
                best_scale[b] = from_float16(to_float16(best_scale[b]))
        for b in range(_GROUP):
            inverse[b] = f32(1) / best_scale[b] if abs(best_scale[b]) > f32(_TINY) else f32(0)
        for w in range(block_words):
            if bits == 4:
                _packed(x, 8 * w, 4, inverse, best_zero, word)
            else:
                _packed(x, 4 * w, 8, inverse, best_zero, word)
            target = words[first * block_words + w :]
            for b in range(np.uint64(count)):
                target[b * np.uint64(block_words)] = word[b]
        for b in range(count):
            scales[first + b] = best_scale[b]
            zeros[first + b] = np.uint8(best_zero[b])
