"""Runs a workflow in this process, for `olive run` and for the worker of `olive-ext run`."""

import os
import signal
import sys
import time
from typing import Any, NoReturn

from olive_ext.cli.failures import exit_code_of
from olive_ext.common.interruption import INTERRUPTED
from olive_ext.common.process import own_process
from olive_ext.olive_integration.start import open_workflow, run_workflow


def run_and_exit(name: str, overrides: dict[str, Any], *, debug: bool) -> NoReturn:
    own_process()
    stops = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM))

    def interrupt(*_: object) -> NoReturn:
        for stop in stops:  # a second signal must not break into the cleaning up
            signal.signal(stop, lambda *_: None)
        INTERRUPTED.set()
        raise KeyboardInterrupt

    for stop in stops:
        signal.signal(stop, interrupt)
    started = time.time()
    code = exit_code_of(lambda: run_workflow(open_workflow(name, **overrides), started), debug=debug)
    if "olive" in sys.modules:
        sys.exit(code)
    sys.stdout.flush()
    os._exit(code)  # everything is on the disk, and unloading the libraries would take a tenth of a short run
