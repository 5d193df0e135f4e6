"""The time and the peak memory of a stretch of work."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.05


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """The most memory that this process has held so far, mapped files included."""
    if sys.platform == "win32":
        return max(psutil.Process().memory_info().peak_wset, resident_bytes())
    if sys.platform == "linux":  # where getrusage would count the memory of the process that started this one
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else resident_bytes()
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class Usage:
    start: float = field(default_factory=time.time)
    seconds: float = 0.0
    peak: int = 0


@contextmanager
def measured(earlier: Usage | None = None) -> Iterator[Usage]:
    """Measures the block, adding to `earlier` if given."""
    usage, stop = earlier or Usage(), threading.Event()

    def sample() -> None:
        usage.peak = max(usage.peak, resident_bytes())

    def keep_sampling() -> None:
        while not stop.wait(_SAMPLE_SECONDS):
            sample()

    record, start = peak_bytes(), time.perf_counter()
    sampler = threading.Thread(target=keep_sampling, daemon=True)
    sampler.start()
    try:
        yield usage
    finally:
        stop.set()
        sampler.join()
        sample()
        usage.seconds += time.perf_counter() - start
        if peak_bytes() > record:  # the system's own count is exact, but only ever rises
            usage.peak = max(usage.peak, peak_bytes())
