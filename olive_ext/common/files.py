"""Files: telling whether one has changed, writing one whole, and locking a folder."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from olive_ext.common.console import say
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError

_WRITTEN_BY_RUNS = ("__pycache__", "footprints")


def stamp(path: Path) -> str:
    """Differs after any write to the file, even one that restores its size and modification time."""
    status = path.stat()
    changed = status.st_ctime_ns
    if sys.platform == "win32":  # where st_ctime is the time of creation
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, accessed, written, changed, attributes
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        changed = basic_info[3]
    return f"{status.st_size}-{status.st_mtime_ns}-{changed}-{status.st_ino}"


def stamps(folder: Path, names: list[str]) -> dict[str, str | None]:
    """The stamp of each named file, or None where it is missing."""
    return {name: stamp(folder / name) if (folder / name).is_file() else None for name in names}


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def content_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(MIB))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def stamps_named_in(options: Any) -> Iterator[str]:
    """The stamps of the scripts and data files that some options name, and of all files in the folders they name."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from stamps_named_in(value)
    elif isinstance(options, str) and options.strip("/\\") and len(options) < 255 and "\0" not in options:
        path = Path(options)
        if path.is_file():
            yield stamp(path)
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in _WRITTEN_BY_RUNS)
            files = (Path(folder, name) for name in sorted(names) if not name.endswith(".lock"))
            yield from (stamp(file) for file in files if file.is_file())


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes, *, scratch: Path | None = None) -> None:
    """A reader sees the old content or the new, also after a crash. `scratch` is a folder for the temporary file."""
    temporary = (scratch or path.parent) / f".{path.name}.partial"
    try:
        temporary.write_bytes(content)
        flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


LOCK = ".olive-ext.lock"
_TRIES = 1000


def _despite_removals(step: Callable[[], object]) -> None:
    """A run that lets go of a folder removes it, and the empty ones above it, perhaps while `step` is making them.

    Each system call then fails in its own way, and Windows denies access. An error that outlasts the tries is no race.
    """
    for _ in range(_TRIES):
        with suppress(FileNotFoundError, FileExistsError, PermissionError):
            step()
            return
    step()


def make_folder(path: Path) -> None:
    """For a folder beside those that other runs lock."""
    _despite_removals(lambda: path.mkdir(parents=True, exist_ok=True))


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the folder `path` against other runs. It is made if need be, and removed again if it stays empty."""
    from filelock import FileLock, Timeout  # which a package's runtime does without

    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    for folder in (path, *path.parents):
        if folder.is_file():
            raise OliveExtError(f"{path} cannot be a folder: a file is in the way. Choose another one.")
        if folder.is_symlink() and not folder.exists():
            raise OliveExtError(f"{folder} is a link to {folder.readlink()}, which is not there.")
    lock = FileLock(path / LOCK)
    try:
        _despite_removals(lambda: lock.acquire(timeout=0))  # which makes the folder
    except Timeout:
        if not wait:
            raise
        say(f"Waiting for another run that is using {path}.")
        _despite_removals(lock.acquire)
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses while it is open, and there filelock removes it
            (path / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
