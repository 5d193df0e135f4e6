"""Turns whatever went wrong into a short message and an exit code."""

import os
from collections.abc import Callable

from olive_ext.common.console import remark
from olive_ext.errors import DEBUG, explain

FAILED, INTERRUPTED = 1, 130


def complain(message: str) -> None:
    remark(f"error: {message}")


def exit_code_of(action: Callable[[], int | None], *, debug: bool = False) -> int:
    try:
        return action() or 0
    except KeyboardInterrupt:
        complain("Interrupted. No output folder holds a partial model.")
        return INTERRUPTED
    except Exception as error:
        if debug or os.environ.get(DEBUG) == "1":
            raise
        complain(explain(error))
        return FAILED
