"""A file that can be read by ranges before it is on this machine."""

import io
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from olive_ext.common.units import KIB
from olive_ext.weights.blob import Blob

_HEADER_BYTES = 64 * KIB

Sink = Callable[[bytes], object]


class RemoteFile(Blob):
    serves_ranges = True
    """False once the server has answered a range with the whole file."""
    spooled: Callable[[RemoteFile, int, memoryview], None] | None = None
    """Fills a buffer from an offset, while a build streams this file."""

    @abstractmethod
    def copy_range(self, start: int, stop: int, sink: Sink) -> None: ...

    def read_into(self, start: int, target: memoryview) -> None:
        content = bytearray()
        self.copy_range(start, start + len(target), content.extend)
        target[:] = content

    def open(self) -> BinaryIO:
        if self.path:
            return self.path.open("rb")
        return cast(BinaryIO, _Reader(self)) if self.spooled else io.BufferedReader(_Reader(self), _HEADER_BYTES)


class _Reader(io.RawIOBase):
    """Unlike HfFileSystem, it needs no listing of the repository for each file."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        (self._file.spooled or RemoteFile.read_into)(self._file, self._position, target)
        self._position += len(target)
        return len(target)
