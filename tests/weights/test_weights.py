"""Recipes, the writer and the quantizer against NumPy, on seeded random cases."""

import ml_dtypes
import numpy as np
import pytest

from olive_ext.common.units import parse_size
from olive_ext.errors import OliveExtError
from olive_ext.quant.blockwise import QuantSpec, Rounded
from olive_ext.weights import arrays, layout, writer
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.compare import Comparer
from olive_ext.weights.low_rank import LowRankSum
from olive_ext.weights.recipe import InMemory, Stored
from olive_ext.weights.values import Finite, cast


def stored(path, array):
    path.write_bytes(b"head" + array.tobytes())
    return Stored(LocalFile(path), 4, array.dtype, array.shape, path.name)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_widens_exactly(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(arrays.to_float32(values), values.astype(np.float32))


def test_narrowing_rounds_as_numpy_does_at_every_tie():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    assert arrays.to_float16(values).tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_magnitude(dtype):
    for values in ([1, -3, 2], [-1, -2], [0, 5], [-0.0], [1, -np.inf]):
        assert arrays.magnitude(np.array(values, dtype)) == max(map(abs, values))
    assert np.isnan(arrays.magnitude(np.array([1, -np.nan], dtype)))


def random_recipe(rng, folder, depth):
    if not depth:
        array = rng.standard_normal(rng.integers(1, 150, 2)).astype(rng.choice(["f2", "f4"]))
        return Finite(stored(folder / str(rng.integers(1 << 60)), array)), array
    recipe, array = random_recipe(rng, folder, depth - 1)
    match rng.integers(6):
        case 0:
            return layout.transposed(recipe), array.T
        case 1:
            start = int(rng.integers(len(array)))
            return layout.row_range(recipe, start, len(array)), array[start:]
        case 2:
            axis = int(rng.integers(2))
            return layout.joined([recipe, recipe], axis), np.concatenate([array, array], axis)
        case 3:
            return layout.reshaped(recipe, array.shape[::-1]), array.reshape(array.shape[::-1])
        case 4:
            left, right = (rng.integers(-2, 3, s).astype("f4") for s in ((len(array), 5), (5, array.shape[1])))
            return LowRankSum(recipe, InMemory(left), InMemory(right), 0.5), array + 0.5 * left @ right
    return cast(recipe, np.float32), array.astype(np.float32)


@pytest.mark.parametrize("seed", range(40))
def test_any_part_of_any_recipe_and_its_written_bytes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    recipe, array = random_recipe(rng, tmp_path, int(rng.integers(1, 5)))
    assert (recipe.shape, recipe.dtype) == (array.shape, array.dtype)
    rows, columns = (range(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in array.shape)
    np.testing.assert_array_equal(recipe.read(rows, columns), array[np.ix_(rows, columns)])
    (tmp_path / "out").touch()
    done = []
    effort = writer.Effort(int(rng.integers(1, 4)), int(rng.integers(256, 50_000)))
    writer.write(tmp_path, {recipe: writer.Place("out", 8)}, effort, done.append)
    assert (tmp_path / "out").read_bytes()[8:] == array.tobytes()
    assert sum(done) == array.nbytes


def test_a_narrow_band_of_very_wide_rows(tmp_path):
    array = np.random.default_rng(0).standard_normal((3, 20_000)).astype("f4")
    np.testing.assert_array_equal(stored(tmp_path / "w", array).read(range(1, 3), range(7, 19)), array[1:, 7:19])


def test_float16_saturates_masks_and_refuses_other_overflow():
    assert cast(InMemory(np.array([1, np.finfo("f4").min, -np.inf], "f4")), "f2").array().tolist() == [
        1,
        -65504,
        -65504,
    ]
    with pytest.raises(OliveExtError, match=r"'w'.*70000.*overflows float16"):
        cast(InMemory(np.array([1, 7e4], "f4"), "w"), "f2").array()


def test_weights_that_differ_in_one_element_are_told_apart():
    first = np.zeros((100, 100), "f4")
    second = first.copy()
    second[70, 70] = 1
    quick = Comparer(thorough=False)
    assert quick.same(InMemory(first), InMemory(second)) and quick.guessed
    assert not Comparer(thorough=True).same(InMemory(first), InMemory(second))
    assert Comparer(thorough=True).same(InMemory(first), layout.transposed(InMemory(first.T.copy())))


def decoded(quantized):
    codes, scales, zeros = (output.array() for output in quantized.outputs)
    if quantized.spec.bits == 4:
        codes, zeros = (np.stack([p & 15, p >> 4], -1).reshape(*p.shape[:-1], -1) for p in (codes, zeros))
    steps = codes.astype("f4") - zeros[:, : quantized.spec.blocks, None]
    return (steps * scales[..., None].astype("f4")).reshape(len(codes), -1)


@pytest.mark.parametrize("seed", range(24))
def test_quantization_is_as_good_as_its_step_and_search_improves_it(seed):
    rng = np.random.default_rng(seed)
    bits, block, symmetric = int(rng.choice([4, 8])), int(rng.choice([16, 32, 64, 128])), bool(rng.integers(2))
    dtype = [np.float32, np.float16, ml_dtypes.bfloat16][seed % 3]
    weights = rng.standard_t(5, (int(rng.integers(20, 90)), int(rng.integers(16, 400)))) * 10.0 ** rng.integers(-1, 3)
    weights[0], weights[1], weights[2] = 0, 3, np.abs(weights[2])
    weights = weights.astype(dtype)
    width, exact = weights.shape[1], weights.astype("f4")
    spec = QuantSpec(bits, block, -(-width // block) + seed % 2, np.dtype(rng.choice(["f2", "f4"])))
    plain, searched = (decoded(Rounded(InMemory(weights), spec, symmetric, search)) for search in (False, True))
    assert not searched[:, width:].any() and not searched[0].any()
    plain_error, searched_error = (found[:, :width] - exact for found in (plain, searched))
    step = 2 * np.abs(exact).max(1, keepdims=True) / (2**bits - 2)
    assert (np.abs(plain_error) <= 1.5 * step).all()
    assert np.square(searched_error).sum() <= np.square(plain_error).sum() * (0.97 if bits == 4 else 1)


def test_sizes_as_people_write_them():
    sizes = ["512MiB", "1.5 GB", "2g", " 300 mb ", 4096]
    assert list(map(parse_size, sizes)) == [512 << 20, 1_500_000_000, 2 * 10**9, 300 * 10**6, 4096]
    with pytest.raises(ValueError, match="not a size"):
        parse_size("1,5GB")
