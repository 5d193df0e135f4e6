"""Free disk space, by volume."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from olive_ext.common.units import MIB, format_size


class Volume(NamedTuple):
    device: int
    free: int


def volume_of(path: Path) -> Volume:
    existing = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    return Volume(existing.stat().st_dev, shutil.disk_usage(existing).free)


_SPARE_DISK = MIB


def disk_shortfalls(needs: Iterable[tuple[Path, int]]) -> list[str]:
    """Folders on one volume share its free space."""
    volumes: dict[int, list[tuple[Path, int]]] = {}
    for path, size in needs:
        if size:
            volumes.setdefault(volume_of(path).device, []).append((path, size))
    found = []
    for folders in volumes.values():
        need, free = sum(size for _, size in folders) + _SPARE_DISK, volume_of(folders[0][0]).free
        if need > free:
            names = " and ".join(dict.fromkeys(str(path) for path, _ in folders))
            found.append(
                f"The run needs {format_size(need)} of disk for {names}, and {format_size(free)} is free there. "
                f"Free {format_size(need - free)}, or use another volume with -o, 'cache_dir' or HF_HOME."
            )
    return found
