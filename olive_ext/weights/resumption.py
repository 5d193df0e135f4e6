"""How far the writer got, so that a build whose input is slow to read can go on after a failure or a kill."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

import xxhash

from olive_ext.common.files import write_atomically
from olive_ext.weights.recipe import InMemory, Recipe


def _digest(places: Mapping[Recipe, tuple[str, int]]) -> str:
    """Of what the folder's name does not settle: the layout, and what a probe measured, perhaps on another machine."""
    digest, seen = xxhash.xxh3_128(repr(list(places.values())).encode()), set[int]()

    def add(part: object) -> None:
        if id(part) in seen:
            return
        seen.add(id(part))
        if isinstance(part, InMemory):
            digest.update(part.array().tobytes())
        elif is_dataclass(part):
            for field in fields(part):
                add(getattr(part, field.name))
        elif isinstance(part, tuple):
            for inner in part:
                add(inner)

    for recipe in places:
        add(recipe)
    return digest.hexdigest()


class Resumption:
    """`folder` holds the unfinished data files. `on_done` is told how many of this run's tasks are done."""

    def __init__(self, folder: Path, places: Mapping[Recipe, tuple[str, int]], on_done: Callable[[int], None]) -> None:
        self.folder, self.on_done = folder, on_done
        self._record = folder / f"{_digest(places)}.done"
        is_whole = self._record.is_file() and all((folder / name).is_file() for name, _ in places.values())
        self.skipped = int(self._record.read_bytes()) if is_whole else 0
        """How many tasks earlier runs finished."""
        if not is_whole:
            for path in (*folder.glob("*.done"), *folder.glob("*.partial")):
                path.unlink()

    @staticmethod
    def has_begun(folder: Path) -> bool:
        return any(folder.glob("*.done"))

    def record(self, done: int) -> None:
        """That many more are on the disk."""
        with suppress(PermissionError):  # Windows, while another program looks at it; the next record catches up
            write_atomically(self._record, b"%d" % (self.skipped + done))
