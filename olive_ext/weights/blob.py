"""Files that weights are read from."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO

from olive_ext.common.files import stamp
from olive_ext.errors import OliveExtError
from olive_ext.formats.paths import relative_name


class Blob(ABC):
    """A file whose header can be read before the file is on this machine."""

    name: str
    size: int
    stamp: str
    """Differs whenever the content does."""

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def fetch(self) -> Path:
        """Bring the file to this machine."""

    @property
    @abstractmethod
    def path(self) -> Path | None:
        """Where the file is on this machine, if it is."""

    def has_changed(self) -> bool:
        return False

    def read(self, size: int = -1) -> bytes:
        with self.open() as file:
            return file.read(size)


class LocalFile(Blob):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.name = str(path)
        self.size = path.stat().st_size
        self.stamp = stamp(path)

    def open(self) -> BinaryIO:
        return self._path.open("rb")

    def fetch(self) -> Path:
        return self._path

    @property
    def path(self) -> Path:
        return self._path

    def has_changed(self) -> bool:
        return not self._path.is_file() or stamp(self._path) != self.stamp


def file_named_by(referrer: Path, entry: object) -> LocalFile:
    """The file that an index or a graph names, which must lie in its folder or in the Hub cache's store."""
    path = referrer.parent / relative_name(entry, str(referrer))
    if not path.is_file():
        raise OliveExtError(f"{path} is missing, though {referrer.name} names it. Copy or download it again.")
    real = path.resolve()
    in_hub_store = real.parent.name == "blobs" and real.parent.parent.name.startswith("models--")
    if not (in_hub_store or any(map(real.is_relative_to, (referrer.parent.resolve(), referrer.resolve().parent)))):
        raise OliveExtError(f"{path} is a link to {real}, outside the model's folder. Move the file inside it.")
    return LocalFile(path)
