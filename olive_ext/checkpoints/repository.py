"""A model's files, in a local folder or on the Hugging Face Hub."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from olive_ext.common.documents import parse_json
from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.weights.blob import Blob, LocalFile, file_named_by

MAX_HEADER_BYTES = 100 * MIB
"""The most that a config, an index or a tensor header may hold. Real ones stay under 20 MiB."""


class Repository(ABC):
    name: str
    revision: str | None = None
    names: list[str]
    """The files, without those in subfolders of a local folder."""

    def __init__(self) -> None:
        self.used: dict[str, Blob] = {}
        """The files handed out so far, on which a result depends."""

    @abstractmethod
    def _find(self, name: str, referrer: str | None) -> Blob: ...

    def file(self, name: str, referrer: str | None = None) -> Blob:
        """The file `name`. One that the file `referrer` names is found beside it, and never outside the model."""
        key = f"{referrer}>{name}" if referrer else name
        if key not in self.used:
            self.used[key] = self._find(name, referrer)
        return self.used[key]

    def fetch(self) -> None:
        """Bring every file in use to this machine."""
        for blob in self.used.values():
            blob.fetch()

    def json(self, name: str) -> dict[str, Any]:
        blob = self.file(name)
        check_header_size(blob.size, blob.name)
        return parse_json(blob.fetch().read_bytes(), blob.name)


class LocalRepository(Repository):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.name = path, str(path)
        self.names = sorted(entry.name for entry in path.iterdir() if not entry.is_dir())

    def _find(self, name: str, referrer: str | None) -> Blob:
        if referrer:
            return file_named_by(self.path / referrer, name)
        if not (self.path / name).is_file():
            raise OliveExtError(f"{self.path / name} is missing. Copy or download it again.")
        return LocalFile(self.path / name)


def files_used(repositories: Iterable[Repository]) -> list[Blob]:
    return [blob for repository in repositories for blob in repository.used.values()]


def check_header_size(size: int, name: str) -> None:
    if size > MAX_HEADER_BYTES:
        raise OliveExtError(
            f"{name} has or claims a header of {format_size(size)}; the limit is {format_size(MAX_HEADER_BYTES)}. "
            "It is damaged or in another format. Download it again."
        )
