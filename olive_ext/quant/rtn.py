"""Blockwise round-to-nearest quantization with a search for each block's scale.

The loops run across a group of blocks instead of within one. That keeps every vector lane busy with no horizontal
sums, and fixes the order of additions, so the result is the same on any processor.
"""

import numpy as np

from olive_ext.weights.floats import f32, from_bfloat16, from_float16, kernel, to_float16, u32

FROM_FLOAT32, FROM_FLOAT16, FROM_BFLOAT16 = 0, 1, 2
_GROUP = 64
_TINY = 1e-30


def by_lane(factors: np.ndarray, block: int) -> np.ndarray:
    """A padded row's factors with a column for each block, repeated so that any group's are side by side."""
    columns = factors.astype(np.float32).reshape(-1, block).T
    return np.ascontiguousarray(columns[:, np.arange(columns.shape[1] + _GROUP) % columns.shape[1]])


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
    wide, narrow = raw.view(np.float32), raw.view(np.uint16)
    top, middle = f32((1 << bits) - 1), f32(1 << (bits - 1))
    per_word = 32 // bits
    block_words = block // per_word
    x = np.zeros((block, _GROUP), np.float32)
    line = np.zeros(block * _GROUP, np.float32)
    low, high = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    inverse, zero = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    cross, square = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    best_gain, best_scale = np.empty(_GROUP, np.float32), np.empty(_GROUP, np.float32)
    best_zero = np.empty(_GROUP, np.float32)
    word = np.empty(_GROUP, np.uint32)

    for first in range(0, scales.size, _GROUP):
        count = min(_GROUP, scales.size - first)
        start, length = first * block, count * block
        if kind == FROM_FLOAT32:
            wide_part = wide[start : start + length]
            for i in range(length):
                line[i] = wide_part[i]
        else:
            part = narrow[start : start + length]
            if kind == FROM_FLOAT16:
                for i in range(length):
                    line[i] = from_float16(part[i])
            else:
                for i in range(length):
                    line[i] = from_bfloat16(part[i])
        for b in range(_GROUP):
            values = line[b * block :]
            for j in range(block):
                x[j, b] = values[j]

        for b in range(_GROUP):
            low[b] = high[b] = best_scale[b] = f32(0)
            best_gain[b] = f32(-1)
        gain_place = np.uint64(first % (gains.shape[1] - _GROUP))
        for j in range(block):
            for b in range(_GROUP):
                x[j, b] *= gains[j, gain_place + np.uint64(b)]
            for b in range(_GROUP):
                low[b] = x[j, b] if x[j, b] < low[b] else low[b]
                high[b] = x[j, b] if x[j, b] > high[b] else high[b]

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
            for b in range(_GROUP):
                scale = cross[b] / (square[b] if square[b] > f32(_TINY) else f32(1))
                gain = scale * cross[b]
                better = gain > best_gain[b]
                best_gain[b] = gain if better else best_gain[b]
                best_scale[b] = scale if better else best_scale[b]
                best_zero[b] = zero[b] if better else best_zero[b]

        if half_scales:
            for b in range(_GROUP):
                best_scale[b] = from_float16(to_float16(best_scale[b]))
        for b in range(_GROUP):
            inverse[b] = f32(1) / best_scale[b] if abs(best_scale[b]) > f32(_TINY) else f32(0)
        for w in range(block_words):
            for b in range(_GROUP):
                word[b] = u32(0)
            for k in range(per_word):
                row, shift = x[w * per_word + k], u32(k * bits)
                for b in range(_GROUP):
                    q = np.rint(row[b] * inverse[b]) + best_zero[b]
                    q = q if q > f32(0) else f32(0)
                    q = q if q < top else top
                    word[b] |= u32(u32(np.int32(q)) << shift)
            target = words[first * block_words + w :]
            for b in range(count):
                target[b * block_words] = word[b]
        for b in range(count):
            scales[first + b] = best_scale[b]
            zeros[first + b] = np.uint8(best_zero[b])
