"""Runs a workflow in this process, for `olive run` and for the worker of `olive-ext run`."""

import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from olive_ext.cli.failures import exit_code_of
from olive_ext.privacy import silence_libraries
from olive_ext.workflow.file import find_workflow, read_workflow


@contextmanager
def fast_imports() -> Iterator[None]:
    """Importing makes many objects and no garbage, and collecting meanwhile would take a third of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def open_workflow(name: str, **overrides: Any) -> Any:
    silence_libraries()
    path = find_workflow(name)
    document = read_workflow(path)
    with fast_imports():
        from olive_ext.workflow.config import Overrides, load_workflow

    return load_workflow(document, path.stem, Overrides(**overrides))


def _run(name: str, overrides: dict[str, Any]) -> None:
    started = time.time()
    workflow = open_workflow(name, **overrides)
    from olive_ext.workflow.run import run_streaming

    if not workflow.needs_engine:
        return run_streaming(workflow, started)
    from olive_ext.host.hook import install

    install()
    with fast_imports():
        from olive_ext.host.engine import run_with_engine

    run_with_engine(workflow, started=started)


def run_and_exit(name: str, overrides: dict[str, Any], *, debug: bool) -> NoReturn:
    stops = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM))

    def interrupt(*_: object) -> NoReturn:
        for stop in stops:  # a second signal must not break into the cleaning up
            signal.signal(stop, lambda *_: None)
        raise KeyboardInterrupt

    for stop in stops:
        signal.signal(stop, interrupt)
    code = exit_code_of(lambda: _run(name, overrides), debug=debug)
    if "olive" in sys.modules:
        sys.exit(code)
    sys.stdout.flush()
    os._exit(code)  # everything is on the disk, and unloading the libraries would take a tenth of a short run
