"""Servers as child processes, on free ports of the loopback address."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from support.workflows import command_line

HEED_CTRL_C = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
"""For a child's `preexec_fn`: tests that run in the background would pass on an ignored SIGINT."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


@contextlib.contextmanager
def running(arguments, ready, **options):
    """Yields the process, whose `log` is a file with its output, and the match of `ready` there."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(
            list(map(str, arguments)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
        )

        process.log = Path(log.name)

        def started():
            output = process.log.read_text(errors="replace")
            assert process.poll() is None, output
            return re.search(ready, output)

        try:
            yield process, until(started)
            assert "Traceback" not in (output := process.log.read_text(errors="replace")) or process.poll(), output
        finally:
            kill_tree(process)


@contextlib.contextmanager
def served(folder, *options):
    line = command_line("olive-ext", "serve", folder, "--port", 0, "--threads", 1, *options)
    with running(line, r"at (http://[^,]+),") as (_, found):
        yield found[1]


def events(text):
    assert text.endswith("\n\n")
    return [json.loads(part.removeprefix("data: ")) for part in text.split("\n\n")[:-1]]
