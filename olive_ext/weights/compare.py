"""Finding equal weights without holding them."""

import xxhash

from olive_ext.weights.recipe import Recipe, bands, piece_height

_SAMPLE = 32
_STRIDED_ROWS = 1024


class Comparer:
    """Compares recipes by content. A quick one reads only samples, which is enough to predict sizes."""

    def __init__(self, thorough: bool) -> None:
        self.thorough = thorough
        self.guessed = False
        """Whether an answer rested on samples alone."""

    def fingerprint(self, recipe: Recipe) -> tuple[object, ...]:
        """Equal for equal weights, and seldom otherwise."""
        digest = xxhash.xxh3_128()
        for row in {0, recipe.height // 2, recipe.height - 1} if recipe.size else ():
            digest.update(recipe.read(range(row, row + 1), range(min(_SAMPLE, recipe.width))).tobytes())
        return recipe.dtype, recipe.shape, digest.digest()

    def confirm(self, first: Recipe, second: Recipe) -> bool:
        """Whether two weights with one fingerprint are equal."""
        if first == second:
            return True
        if not self.thorough:
            self.guessed = True
            return True
        height = _STRIDED_ROWS if first.strided or second.strided else piece_height(first.width)
        return all(
            _same_bytes(first, second, rows, columns)
            for rows in bands(range(first.height), height)
            for columns in bands(range(first.width), max(piece_height(len(rows)), 8 * _STRIDED_ROWS))
        )

    def same(self, first: Recipe, second: Recipe) -> bool:
        return first == second or (self.fingerprint(first) == self.fingerprint(second) and self.confirm(first, second))


def _same_bytes(first: Recipe, second: Recipe, rows: range, columns: range) -> bool:
    bits = f"u{first.dtype.itemsize}"
    return bool((first.read(rows, columns).view(bits) == second.read(rows, columns).view(bits)).all())
