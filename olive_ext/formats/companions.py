"""The small files that travel with a model: its tokenizer, chat template and configs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile
from typing import Any, Protocol

from olive_ext.common.documents import dump_json
from olive_ext.common.files import content_digest
from olive_ext.errors import OliveExtError
from olive_ext.formats.configs import scrubbed


class _Source(Protocol):
    @property
    def size(self) -> int: ...

    def fetch(self) -> Path: ...


@dataclass(frozen=True)
class Companion:
    size: int
    write: Callable[[Path], object]
    content: bytes | None = None
    """Where it is at hand."""

    @classmethod
    def of_bytes(cls, data: bytes) -> "Companion":
        return cls(len(data), lambda path: path.write_bytes(data), content=data)

    @classmethod
    def copy_of(cls, blob: _Source) -> "Companion":
        return cls(blob.size, lambda path: copyfile(blob.fetch(), path))

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Companion":
        return cls.of_bytes(dump_json(scrubbed(config)))

    @classmethod
    def verified_copy(cls, source: Path, entry: Mapping[str, Any]) -> "Companion":
        """`entry` is the file's in a manifest."""

        def write(path: Path) -> None:
            copyfile(source, path)
            if content_digest(path) != entry["xxh3_128"]:
                raise OliveExtError(f"{source} has changed since it was built. Build it again.")

        return cls(entry["size"], write)
