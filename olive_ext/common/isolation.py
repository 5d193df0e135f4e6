"""Calls a function in a process of its own, so that a crash, a hang or a kill takes nothing else with it."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import psutil

from olive_ext.common.process import own_process
from olive_ext.errors import OliveExtError, explain

_KILLED = (-9, 0xC0000017, 0xC000012D)


class Failed(OliveExtError):
    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind
        """The class of the error that the function raised, or else `crash` or `timeout`."""


def was_killed(code: int) -> bool:
    """Whether a process ended as the system ends one when memory runs out."""
    return code in _KILLED


def describe_exit(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit code {code:#x}"


def python(module: str, *arguments: str) -> list[str]:
    """-P keeps modules in the current folder, which may be a downloaded model's, off the import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def end_with(parent_id: int) -> None:
    """Makes this process exit when that one is gone."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _kill_tree(child: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    child.kill()
    child.wait()


def call_alone(target: str, *arguments: Any, timeout: float, log: IO[bytes] | None = None, cwd: Any = None) -> Any:
    """`target` is `module:function`. Its arguments and its result are JSON."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        call, result = Path(scratch, "call.json"), Path(scratch, "result.json")
        call.write_text(json.dumps([os.getpid(), target, arguments], default=str))
        child = subprocess.Popen(
            python(__name__, str(call), str(result)),
            stdin=subprocess.DEVNULL,
            stdout=log or subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        )
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"It was stopped at its time limit of {timeout:g} s.", "timeout") from None
        finally:
            if child.poll() is None:
                _kill_tree(child)
        if was_killed(code):
            raise Failed("The system killed its process, which it does when memory runs out.", "crash")
        if code or not result.is_file():
            raise Failed(f"Its process crashed ({describe_exit(code)}).", "crash")
        outcome = json.loads(result.read_text())
    if "error" in outcome:
        raise Failed(outcome["error"], outcome["kind"])
    return outcome["result"]


def _serve(call: Path, result: Path) -> None:
    parent_id, target, arguments = json.loads(call.read_text())
    own_process()
    end_with(parent_id)
    module, _, function = target.partition(":")
    try:
        outcome = {"result": getattr(import_module(module), function)(*arguments)}
    except Exception as error:
        if not isinstance(error, OliveExtError):
            sys.excepthook(type(error), error, error.__traceback__)
        outcome = {"error": explain(error), "kind": type(error).__name__}
    result.write_text(json.dumps(outcome, default=str))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
