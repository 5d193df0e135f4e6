"""Any rectangle of the experts' recipes is that of the whole."""

import numpy as np
import pytest

from olive_ext.checkpoints.mxfp4 import mxfp4
from olive_ext.weights.recipe import InMemory
from olive_ext.weights.stack import EveryOtherRow, alternating, stacked


@pytest.mark.parametrize("seed", range(5))
def test_rectangles(seed):
    rng = np.random.default_rng(seed)
    count, height, width = rng.integers(1, 7, 3)
    gate, up = rng.normal(size=(2, count, height, width)).astype(np.float16)
    stacks = [stacked([InMemory(one) for one in parts]) for parts in (gate, up.astype(np.float32))]
    both = alternating(*stacks)
    codes, scales = rng.integers(0, 256, (count, height, 3, 16), np.uint8), rng.integers(99, 140, (count, height, 3))
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(count, height, 3, 32).astype(int)
    exponent, fraction = nibbles >> 1 & 3, nibbles & 1
    sizes = np.where(exponent, (2 + fraction) * 2.0 ** (exponent - 2), fraction / 2)
    numbers = np.where(nibbles & 8, -sizes, sizes) * 2.0 ** (scales[..., None] - 127)
    for recipe, expected in (
        (stacks[0], gate),
        (both, np.stack([gate, up], 2).reshape(count, 2 * height, width)),
        (EveryOtherRow(both, 1), up),
        (mxfp4(InMemory(codes), InMemory(scales.astype(np.uint8))), numbers.reshape(count, height, 96)),
    ):
        assert recipe.shape == expected.shape
        for _ in range(20):
            rows, columns = (range(*sorted(rng.choice(n + 1, 2, replace=False))) for n in (recipe.height, recipe.width))
            assert (recipe.read(rows, columns) == expected.reshape(recipe.height, -1)[np.ix_(rows, columns)]).all()
    assert alternating(EveryOtherRow(both, 0), EveryOtherRow(both, 1)) is both
