"""`olive-ext run` builds in a child process, so that something is left to explain it if the system kills the build."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from olive_ext.cli.failures import FAILED, INTERRUPTED, complain

_WINDOWS_OUT_OF_MEMORY = (0xC0000017, 0xC000012D)
_KILLED = -9


def supervise(name: str, overrides: dict[str, Any], *, debug: bool) -> int:
    job = json.dumps([os.getpid(), name, overrides, debug])
    # -P keeps modules in the current folder, which may be a downloaded model's, off the import path.
    worker = subprocess.Popen([sys.executable, "-P", "-m", __name__, job])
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
    if code == _KILLED or code in _WINDOWS_OUT_OF_MEMORY:
        complain(
            "The system killed the build, which it does when memory runs out. Any earlier output is unchanged. "
            "Close other programs or set --max-memory, and run again; `olive-ext preflight` shows what it needs."
        )
        return 137
    how = signal.Signals(-code).name if code < 0 else f"exit code {code:#x}"
    complain(f"The build crashed ({how}). Any earlier output is unchanged. Run `olive-ext doctor`, and report it.")
    return FAILED


def _end_with(parent_id: int) -> None:
    import psutil

    try:
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    except psutil.NoSuchProcess:
        pass
    os._exit(FAILED)


def _work() -> None:
    from olive_ext.cli.running import run_and_exit

    parent_id, name, overrides, debug = json.loads(sys.argv[1])
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    run_and_exit(name, overrides, debug=debug)


if __name__ == "__main__":
    _work()
