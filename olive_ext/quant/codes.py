"""Loops that turn the codes of quantized checkpoints into bytes and floats."""

import numpy as np

from olive_ext.weights.floats import f32, kernel, u32


@kernel
def unpack_words(words: np.ndarray, shifts: np.ndarray, increment: int, mask: int, out: np.ndarray) -> None:
    """Each group of 4 codes is put together in one word, so that the loop runs on whole vectors."""
    quads, count = out.view(np.uint32), shifts.size // 4
    add, keep = u32(increment), u32(mask)
    for k in range(count):
        a, b, c, d = shifts[4 * k], shifts[4 * k + 1], shifts[4 * k + 2], shifts[4 * k + 3]
        target = quads[k:]
        for i in range(words.size):
            word = words[i]
            first, second = u32(((word >> a) + add) & keep), u32(((word >> b) + add) & keep)
            third, fourth = u32(((word >> c) + add) & keep), u32(((word >> d) + add) & keep)
            target[i * count] = u32(first | (second << u32(8)) | (third << u32(16)) | (fourth << u32(24)))


@kernel
def decode(codes: np.ndarray, zeros: np.ndarray, scales: np.ndarray, groups: np.ndarray, out: np.ndarray) -> None:
    for row in range(codes.shape[0]):
        for column in range(codes.shape[1]):
            group = np.uint64(groups[column])
            out[row, column] = (f32(codes[row, column]) - f32(zeros[row, group])) * scales[row, group]


@kernel
def decode_table(
    codes: np.ndarray, table: np.ndarray, scales: np.ndarray, first_column: int, tile: int, out: np.ndarray
) -> None:
    width = codes.shape[1]
    for row in range(codes.shape[0]):
        for group in range(first_column // tile, (first_column + width - 1) // tile + 1):
            start, stop = max(group * tile - first_column, 0), min((group + 1) * tile - first_column, width)
            source, target, scale = codes[row, start:stop], out[row, start:stop], scales[row, group]
            for i in range(stop - start):
                target[i] = table[source[i]] * scale
