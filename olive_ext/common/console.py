"""Messages and progress for whoever runs a build, at a terminal or in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from olive_ext.common.units import format_size

_LOG_INTERVAL = 5.0


def say(message: str) -> None:
    # A console whose code page lacks a letter of a path must not fail the build.
    encoding = sys.stdout.encoding or "utf-8"
    print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def remark(message: str) -> None:
    """For what is not the command's result."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, *, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. Shows a bar at a terminal, and lines elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        size = DownloadColumn(binary_units=True) if in_bytes else ""
        with Progress(
            *Progress.get_default_columns(), "left", size, console=Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    start = shown = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        if done and now - shown >= max(_LOG_INTERVAL, (now - start) / 10):
            shown = now
            left = (now - start) * (total - done) / done
            say(f"{label}: {done / total:.0%}{f' of {format_size(total)}' if in_bytes else ''}, {left:.0f} s left")

    yield advance
