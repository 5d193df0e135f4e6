"""The values between two parts, for every window of a text, kept on disk."""

import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash


@functools.cache
def _key(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode())


class Spilled(Mapping[str, np.ndarray]):
    """One window's values by name. Iterating gives the keys of their files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{_key(name)}.npy")

    def __contains__(self, name: object) -> bool:
        return (self.folder / f"{_key(str(name))}.npy").is_file()

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in self.folder.glob("*.npy"))

    def __len__(self) -> int:
        return sum(1 for _ in self.folder.glob("*.npy"))

    def update(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            np.save(self.folder / f"{_key(name)}.npy", value)

    def files_of(self, names: Collection[str]) -> list[Path]:
        return [self.folder / f"{key}.npy" for key in set(self).intersection(map(_key, names))]

    def keep_only(self, names: Collection[str]) -> None:
        kept = set(map(_key, names))
        for key in set(self) - kept:
            (self.folder / f"{key}.npy").unlink()
