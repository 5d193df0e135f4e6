"""Has Linux move a loaded model into huge pages, with which a step on the CPU takes about a tenth less time.

Many systems give them only on request, which ONNX Runtime does not make. Moving takes seconds, so it waits for pauses.
"""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from olive_ext.common.units import MIB
from olive_ext.runtime.scheduler import Scheduler

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25
"""From Linux 6.1 on. It changes no content, and an older kernel just refuses it."""
_SLICE, _LEAST_FILLED, _PAUSE = 16 * MIB, 0.9, 0.2


def _on_request() -> bool:
    with suppress(OSError):
        return psutil.LINUX and "[madvise]" in _SETTING.read_text()
    return False


def _filled_regions() -> set[str]:
    """In the others, the gaps would start to take memory."""
    regions: list[Any] = psutil.Process().memory_maps(grouped=False)
    return {one.addr for one in regions if one.anonymous >= max(_LEAST_FILLED * one.size, 4 * MIB)}


def _is_busy(scheduler: Scheduler | None) -> bool | None:
    """None once the model is gone."""
    return scheduler.is_busy if scheduler else None


def _collapse(earlier: set[str], watched: Callable[[], Scheduler | None]) -> None:
    madvise, paused = ctypes.CDLL(None).madvise, False
    for region in _filled_regions() - earlier:
        start, end = (int(address, 16) for address in region.split("-"))
        for part in range(start - start % _SLICE, end, _SLICE):
            while (busy := _is_busy(watched())) or not paused:
                time.sleep(_PAUSE)
                paused = not busy
            if busy is None:
                return
            first = max(part, start)
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(min(part + _SLICE, end) - first), _MADV_COLLAPSE)


class HugePages:
    """Make it before the model is loaded, so that the program's own memory is left alone."""

    def __init__(self, weights: int) -> None:
        self._earlier = _filled_regions() if weights > 2 * _SLICE and _on_request() else None

    def move(self, scheduler: Scheduler) -> None:
        """In the background, while the scheduler has no work."""
        if self._earlier is not None:
            given = self._earlier, weakref.ref(scheduler)
            threading.Thread(target=_collapse, args=given, name="huge pages", daemon=True).start()
