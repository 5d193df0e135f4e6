"""The time and the peak resident memory of commands, mapped files and child processes included."""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from olive_ext.common.units import GIB, format_size

_FLOOR = GIB
"""A command is stopped when the machine has less than this left."""


@dataclass
class Result:
    seconds: float
    peak: int
    failure: str | None = None

    def __str__(self) -> str:
        figures = f"{self.seconds:.1f} s, {format_size(self.peak)}"
        return f"{self.failure} after {figures}" if self.failure else figures


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=Path("models/benchmarks"), help="where checkpoints are made")
    return parser


def script(name: str, python: str = sys.executable) -> str:
    return shutil.which(name, path=Path(python).parent) or name


def _high_water(process: psutil.Process) -> int:
    if psutil.LINUX:
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        return int(found[1]) * 1024 if found else 0
    return getattr(process.memory_info(), "peak_wset", 0)


def measure(*commands: list, cwd: Path, env: dict | None = None) -> Result:
    """Runs the commands in turn."""
    environment = os.environ | {"CI": "1", "ORT_DISABLE_TELEMETRY": "1"} | (env or {})
    environment = {key: value for key, value in environment.items() if value is not None}
    if hasattr(os, "sync"):
        os.sync()  # so that no command pays for an earlier one's writes
    start, peak = time.perf_counter(), 0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            root = psutil.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=subprocess.STDOUT)
            tree, samples = [root], 0
            while root.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    tree = [root, *root.children(recursive=True)] if samples % 25 == 0 else tree
                    peak = max(peak, sum(p.memory_info().rss for p in tree), *map(_high_water, tree))
                if psutil.virtual_memory().available < _FLOOR:
                    for process in tree:
                        process.kill()
                    root.wait()
                    return Result(time.perf_counter() - start, peak, "out of memory")
                samples += 1
                time.sleep(0.02)
            if root.returncode:
                log.seek(0)
                print(log.read().decode(errors="replace")[-1500:], file=sys.stderr)
                return Result(time.perf_counter() - start, peak, "failed")
    return Result(time.perf_counter() - start, peak)


@contextlib.contextmanager
def scratch(work: Path):
    """An empty folder, and so an empty Olive cache."""
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as folder:
        yield Path(folder).absolute()


def read_through(folder: Path) -> None:
    """Gives every tool the same warm file cache."""
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 24):
                    pass


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
