"""Telling whether a file has changed without reading it."""

import ctypes
import sys
from pathlib import Path

import xxhash

from olive_ext.units import MIB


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
