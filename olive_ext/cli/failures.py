"""Turns whatever went wrong into a short message and an exit code."""

import errno
import os
from collections.abc import Callable

from olive_ext.console import remark
from olive_ext.errors import OliveExtError

FAILED, INTERRUPTED = 1, 130
DEBUG = "OLIVE_EXT_DEBUG"


def explain(error: BaseException) -> str:
    if isinstance(error, OliveExtError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Close other programs, or set a lower max_memory."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full, or cannot hold a file this large ({error.strerror}). Any earlier output is unchanged. "
            "Free some space, or use another volume with -o."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Check the path and its permissions."
    return f"Unexpected {type(error).__name__}: {error}. Set {DEBUG}=1 for the traceback, and report it."


def complain(message: str) -> None:
    remark(f"error: {message}")


def exit_code_of(action: Callable[[], int | None], *, debug: bool = False) -> int:
    try:
        return action() or 0
    except KeyboardInterrupt:
        complain("Interrupted. The output folder holds no partial model.")
        return INTERRUPTED
    except Exception as error:
        if debug or os.environ.get(DEBUG) == "1":
            raise
        complain(explain(error))
        return FAILED
