"""Changes to the whole process. They are made only in a process that is ours, never in a program that imports us."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

_is_ours = False


def own_process() -> None:
    """Called by the commands' entry points."""
    global _is_ours
    _is_ours = True


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the running commentary of a library whose failures still arrive as exceptions."""
    if not _is_ours:
        yield
        return
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def reserve_stdout() -> None:
    """What native libraries print to standard output goes to standard error from now on.

    It must come before they are loaded, and stay, since they take their handle early and flush it as late as the exit.
    """
    stream = sys.stdout
    if _is_ours and stream is sys.__stdout__ and stream and not stream.isatty():
        with suppress(OSError):  # standard error is closed
            stream.flush()
            kept = os.dup(1)
            os.dup2(2, 1)
            sys.stdout = open(kept, "w", encoding=stream.encoding, errors=stream.errors)  # noqa: PTH123, SIM115


@contextmanager
def fast_imports() -> Iterator[None]:
    """Importing makes many objects and no garbage, and collecting meanwhile would take a third of its time."""
    if not _is_ours:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()
