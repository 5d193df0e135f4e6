"""The memory and cores that this process may really use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_UNLIMITED = 1 << 60


class Supply(NamedTuple):
    bytes: int
    name: str


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, in version 2 or in version 1's `controller`."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, inner = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
                yield from (mount / part for part in (inner, *inner.parents))


def container_memory(root: Path = Path("/")) -> int | None:
    """What is left under the tightest limit. Cached files do not count as used, since they give way."""
    left = []
    for group in _groups("memory", root):
        for limit, used, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                bound = int((group / limit).read_text())
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("inactive", "active"))
                if bound < _UNLIMITED:
                    left.append(max(bound - int((group / used).read_text()) + cached, 0))
    return min(left, default=None)


def container_cores(root: Path = Path("/")) -> int | None:
    shares = []
    for group in _groups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                shares += [math.ceil(quota / period)] if quota > 0 else []
    return min(shares, default=None)


def commit_headroom() -> int | None:
    """What Windows will still promise to processes, out of memory and page file together."""
    if sys.platform != "win32":
        return None
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    return int(status[4]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None


def memory_supplies() -> list[Supply]:
    """How much more this process can take, by each limit that applies."""
    found = [
        (psutil.virtual_memory().available, "available RAM"),
        (container_memory(), "the container's memory limit"),
        (commit_headroom(), "Windows' commit limit"),
    ]
    return [Supply(size, name) for size, name in found if size is not None]


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, container_cores() or allowed)


def physical_cores() -> int:
    """Inference gains nothing from a second thread on one core."""
    return min(cores(), psutil.cpu_count(logical=False) or cores())
