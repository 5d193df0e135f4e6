"""`olive-ext run` builds in a child process, so that something is left to explain it if the system kills the build."""

import json
import os
import signal
import subprocess
import sys
from typing import Any

from olive_ext.cli.failures import FAILED, INTERRUPTED, complain
from olive_ext.common.isolation import describe_exit, end_with, python, was_killed


def supervise(name: str, overrides: dict[str, Any], *, debug: bool) -> int:
    job = json.dumps([os.getpid(), name, overrides, debug])
    worker = subprocess.Popen(python(__name__, job), stdout=sys.stdout)
    if sys.platform == "win32":  # where the console sends Ctrl-C to the worker too
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda number, _: worker.send_signal(number))
    code = worker.wait()
    if code in (0, FAILED, INTERRUPTED):
        return code
    if code in (-signal.SIGINT, -signal.SIGTERM):
        complain("Interrupted.")
        return INTERRUPTED
    if was_killed(code):
        complain(
            "The system killed the build, which it does when memory runs out. Any earlier output is unchanged. "
            "Close other programs or set --max-memory, and run again; `olive-ext preflight` shows what it needs."
        )
        return 137
    how = describe_exit(code)
    complain(f"The build crashed ({how}). Any earlier output is unchanged. Run `olive-ext doctor`, and report it.")
    return FAILED


def _work() -> None:
    from olive_ext.cli.build_process import run_and_exit

    parent_id, name, overrides, debug = json.loads(sys.argv[1])
    end_with(parent_id)
    run_and_exit(name, overrides, debug=debug)


if __name__ == "__main__":
    _work()
