"""Messages and progress for whoever runs a build, at a terminal or in a log file."""

import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

from olive_ext.common.units import format_size

_LOG_INTERVAL = 5.0


def say(message: str) -> None:
    # A console whose code page lacks a letter of a path must not fail the build.
    encoding = sys.stdout.encoding or "utf-8"
    print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def remark(message: str) -> None:
    """For what is not the command's result."""
    print(message, file=sys.stderr, flush=True)


class _Pace:
    """The time left, judged by the later half of the work done, since the start also compiles kernels."""

    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self._marks = [(0, time.monotonic())]

    def advance(self, amount: int) -> None:
        self.done += amount
        self._marks.append((self.done, time.monotonic()))

    def left(self) -> str:
        """Empty while little is done, or while one pause would decide the figure."""
        if not self.done or self.done < self.total / 10:
            return ""
        amounts, times = zip(*self._marks[bisect_left(self._marks, (self.done / 2,)) - 1 :], strict=True)
        seconds = times[-1] - times[0]
        if max(later - earlier for earlier, later in pairwise(times)) > seconds / 3:
            return ""
        return f"{seconds * (self.total - self.done) / (self.done - amounts[0]):.0f} s left"


@contextmanager
def progress(label: str, total: int, *, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. Shows a bar at a terminal, and lines elsewhere."""
    pace = _Pace(total)
    start = shown = time.monotonic()
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        size = DownloadColumn(binary_units=True) if in_bytes else ""
        columns = *Progress.get_default_columns()[:-1], "{task.fields[left]}", size
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total, left="")

            def draw(amount: int) -> None:
                nonlocal shown
                pace.advance(amount)
                bar.advance(task, amount)
                if (now := time.monotonic()) - shown >= 1:
                    shown = now
                    bar.update(task, left=pace.left())

            yield draw
        return

    def log(amount: int) -> None:
        nonlocal shown
        pace.advance(amount)
        now = time.monotonic()
        if pace.done and now - shown >= max(_LOG_INTERVAL, (now - start) / 10):
            shown = now
            share = f"{pace.done / total:.0%}{f' of {format_size(total)}' if in_bytes else ''}"
            say(f"{label}: {', '.join(filter(None, (share, pace.left())))}")

    yield log
