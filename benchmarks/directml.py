"""Our DirectML build beside GenAI's own, on this machine's GPU. It prints a table to paste into a report.

It measures speed. Under a d3d12.dll that exports the counters `dispatches`, `video_bytes` and `peak_video_bytes`, it
reports those instead, with the preflight's estimate.
"""

import ctypes
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
from measure import arguments, row
from synthetic import checkpoint

from olive_ext.common.process import reserve_stdout
from olive_ext.common.units import MIB
from olive_ext.hardware.devices import gpus_for
from olive_ext.providers.table import DIRECTML
from olive_ext.runtime import Model
from olive_ext.runtime.folder import read_folder

NEW, TURNS, ROUNDS = 128, 50, 5
os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1")
Turn = Callable[[int, int], None]
"""Prefills a new prompt of some length, and generates some tokens."""


def counter(name: str) -> ctypes.c_int64 | None:
    try:
        return ctypes.c_int64.in_dll(ctypes.CDLL("d3d12"), name)
    except ValueError:
        return None


def prompt(length: int) -> list[int]:
    return np.random.default_rng().integers(100, 30_000, length).tolist()


def ours(folder: str, context: int) -> Turn:
    model = Model(folder, provider="dml", context=context)
    return lambda length, new: model.generate(prompt(length), max_tokens=new, temperature=0, end_ids=[])


def genais(folder: str, context: int) -> Turn:
    import onnxruntime_genai as genai

    model = genai.Model(folder)

    def turn(length: int, new: int) -> None:
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=context, min_length=context, do_sample=False)
        generator = genai.Generator(model, params)
        generator.append_tokens(prompt(length))
        for _ in range(new):
            generator.generate_next_token()

    return turn


def speeds(turn: Turn, context: int) -> list[str]:
    def seconds(new: int) -> float:
        start = time.perf_counter()
        turn(length, new)
        return time.perf_counter() - start

    length = min(512, context - NEW - 3)
    seconds(2)
    first, second, whole = (statistics.median(seconds(new) for _ in range(ROUNDS)) for new in (1, 2, NEW + 2))
    return [f"{length / first:.0f}", f"{NEW / (whole - second):.1f}"]


def counts(turn: Turn, context: int, turns: int) -> list[str]:
    dispatches, now, peak = map(counter, ("dispatches", "video_bytes", "peak_video_bytes"))

    def recorded(new: int) -> int:
        before = dispatches.value
        turn(16, new)
        return dispatches.value - before

    recorded(1)
    prefill = recorded(1)
    step = recorded(2) - prefill  # a captured step is recorded once, with the work of compiling it
    turn(context - 4, 3)
    longest, held = peak.value, []
    for length in np.random.default_rng(0).integers(2, context - 4, turns):
        turn(int(length), 3)
        held.append(now.value)
    return [
        str(step),
        *(f"{size / MIB:.0f}" for size in (longest, peak.value)),
        f"{held[0] / MIB:.0f} to {held[-1] / MIB:.0f}",
    ]


def figures(runner: str, folder: str, context: int, turns: int) -> list[str]:
    reserve_stdout()
    turn = {"olive-ext": ours, "GenAI": genais}[runner](folder, context)
    return counts(turn, context, turns) if counter("dispatches") is not None else speeds(turn, context)


def build(name: str, work: Path, runner: str, workflow: str) -> Path:
    folder = work / f"{name}-{workflow if runner == 'olive-ext' else 'genai-dml'}"
    if not (folder / "genai_config.json").exists():
        source = checkpoint(name, work).absolute()
        line = ["olive_ext", "run", "--config", workflow, "-m", source, "-o", folder]
        if runner == "GenAI":
            line = ["onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-p", "int4", "-e", "dml"]
            line += ["--extra_options", "shared_embeddings=false"]  # its own model does not load with them
        subprocess.run([sys.executable, "-m", *map(str, line)], check=True, cwd=work, stdout=sys.stderr)
    return folder


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--runners", nargs="+", default=["olive-ext", "GenAI"])
    parser.add_argument("--workflow", default="llama_v2_dml")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=TURNS, help="of different lengths, for the counters")
    options = parser.parse_args()
    work, counting = options.work.absolute(), counter("dispatches") is not None
    work.mkdir(parents=True, exist_ok=True)
    versions = (f"{name} {version(name)}" for name in ("olive-ext", "onnxruntime-genai-directml"))
    print(f"{gpus_for(DIRECTML)[0].name}; {platform.platform()}; {', '.join(versions)}; context {options.context}\n")
    counted = ["dispatches a token", "peak MiB", "peak MiB after the turns", "MiB held between turns", "estimate"]
    titles = ["model", "build", *(counted if counting else ["prompt tokens/s", "generated tokens/s"])]
    row(*titles)
    row(*["---"] * len(titles))
    for name in options.models:
        for runner in options.runners:
            folder = build(name, work, runner, options.workflow)
            with ProcessPoolExecutor(1) as process:  # GenAI keeps one device for the life of a process
                found = process.submit(figures, runner, str(folder), options.context, options.turns).result()
            if counting:
                estimate = read_folder(folder).spec.memory(DIRECTML, options.context).total
                found.append(f"{estimate / MIB:.0f}" if runner == "olive-ext" else "")
            row(name, runner, *found)


if __name__ == "__main__":
    main()
