"""Hashes a data file behind the writer, while its bytes are still in the page cache."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import xxhash

from olive_ext.common.units import MIB
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.writer import Place, task_of, tasks_of


class TrailingDigest:
    """Ends as `content_digest` of the file. `places` are all those that the writer fills."""

    def __init__(self, path: Path, places: Mapping[Recipe, Place]) -> None:
        self._path, self._digest, self._position = path, xxhash.xxh3_128(), 0
        backwards = sorted(places, key=places.__getitem__, reverse=True)
        starts = {task_of(recipe): places[recipe].offset for recipe in backwards}
        self._final_before = [*accumulate((starts[task] for task in reversed(tasks_of(places))), min)][::-1]

    def _hash_up_to(self, stop: int) -> None:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._position)
            while content := file.read(min(MIB, stop - self._position)):
                self._digest.update(content)
                self._position += len(content)

    def follow(self, done: int) -> None:
        """That many tasks at the front are written."""
        if done < len(self._final_before):
            self._hash_up_to(self._final_before[done])

    def finish(self) -> str:
        self._hash_up_to(self._path.stat().st_size)
        return self._digest.hexdigest()
