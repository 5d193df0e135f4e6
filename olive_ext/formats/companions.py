"""The small files that travel with a model: its tokenizer, chat template and configs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile

from olive_ext.weights.blob import Blob


@dataclass(frozen=True)
class Companion:
    size: int
    write: Callable[[Path], object]
    memory: int = 0
    """What making it adds to the process."""

    @classmethod
    def of_bytes(cls, data: bytes) -> "Companion":
        return cls(len(data), lambda path: path.write_bytes(data))

    @classmethod
    def copy_of(cls, blob: Blob) -> "Companion":
        return cls(blob.size, lambda path: copyfile(blob.fetch(), path))
