"""Our build beside GenAI's own, on this machine's GPU. It prints a table to paste into a report.

It measures speed. Under a d3d12.dll that exports the counters `dispatches`, `video_bytes` and `peak_video_bytes`, it
reports those instead, with the preflight's estimate. On WebGPU, `--nodes` counts the nodes of a decoding step.
"""

import ctypes
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from measure import arguments, row
from synthetic import checkpoint

from olive_ext.common.process import reserve_stdout
from olive_ext.common.units import MIB
from olive_ext.hardware.devices import gpus_for
from olive_ext.hardware.webgpu import register_plugin
from olive_ext.preflight.installation import examine
from olive_ext.providers.table import DIRECTML, WEBGPU, Provider, parse_provider
from olive_ext.runtime import Model
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.sessions import zeros

NEW, TURNS, ROUNDS = 128, 50, 5
GENAI_OPTIONS = {
    "dml": "shared_embeddings=false",  # its own model does not load with them
    "webgpu": "enable_webgpu_graph=true",
    "cuda": "enable_cuda_graph=true",
}
os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1")
Turn = Callable[[int, int], None]
"""Prefills a new prompt of some length, and generates some tokens."""


def counter(name: str) -> ctypes.c_int64 | None:
    try:
        return ctypes.c_int64.in_dll(ctypes.CDLL("d3d12"), name)
    except ValueError, OSError:
        return None


def prompt(length: int) -> list[int]:
    return np.random.default_rng().integers(100, 30_000, length).tolist()


def ours(folder: str, context: int, provider: Provider) -> Turn:
    model = Model(folder, provider=provider.kind, context=context, speculation=False)
    if provider is DIRECTML and counter("dispatches") is not None:  # no shader runs, so logits are whatever was there
        run = model._backend.run
        model._backend.run = lambda *step: np.zeros_like(run(*step))
    return lambda length, new: model.generate(prompt(length), max_tokens=new, end_ids=[], model_defaults=False)


def genais(folder: str, context: int, provider: Provider) -> Turn:
    import onnxruntime_genai as genai

    if provider is WEBGPU:
        register_plugin(genai, gpus_for(WEBGPU)[0], capture=True)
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


def nodes(folder: str) -> list[str]:
    """Those given to the GPU, those that it runs after ONNX Runtime's own fusions, and those left on the CPU."""
    import onnxruntime

    options, graph = onnxruntime.SessionOptions(), read_folder(folder).spec.graphs[0]
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = register_plugin(onnxruntime, gpus_for(WEBGPU)[0], capture=False) | {"enableInt64": "1"}
    options.add_provider_for_devices(
        [d for d in onnxruntime.get_ep_devices() if d.ep_name == WEBGPU.name][:1], settings
    )
    with tempfile.TemporaryDirectory() as scratch:
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/step"
        session = onnxruntime.InferenceSession(f"{folder}/{graph.file}", options)
        feed = {tensor.name: np.ones((1, 1), tensor.dtype) for tensor in graph.inputs}
        session.run(None, feed | {state.input: zeros(state, 1, 0) for state in graph.states})
        events = [e["args"] for e in json.loads(Path(session.end_profiling()).read_bytes()) if e["cat"] == "Node"]
    parts = session.get_provider_graph_assignment_info()
    given = sum(len(part.get_nodes()) for part in parts if part.ep_name == WEBGPU.name)
    on_gpu = [event["provider"] == WEBGPU.name for event in events if "Memcpy" not in event["op_name"]]
    return [str(given), str(on_gpu.count(True)), str(on_gpu.count(False))]


def figures(runner: str, folder: str, options: Namespace) -> list[str]:
    reserve_stdout()
    if options.nodes:
        return nodes(folder)
    turn = {"olive-ext": ours, "GenAI": genais}[runner](folder, options.context, parse_provider(options.provider))
    return counts(turn, options.context, options.turns) if is_counted(options) else speeds(turn, options.context)


def is_counted(options: Namespace) -> bool:
    return parse_provider(options.provider) is DIRECTML and counter("dispatches") is not None


def build(name: str, work: Path, runner: str, workflow: str, kind: str) -> Path:
    folder = work / f"{name}-{workflow if runner == 'olive-ext' else f'genai-{kind}'}"
    if not (folder / "genai_config.json").exists():
        source = checkpoint(name, work).absolute()
        line = ["olive_ext", "run", "--config", workflow, "-m", source, "-o", folder]
        if runner == "GenAI":
            line = ["onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-p", "int4", "-e", kind]
            line += ["--extra_options", GENAI_OPTIONS[kind]]
        subprocess.run([sys.executable, "-m", *map(str, line)], check=True, cwd=work, stdout=sys.stderr)
    return folder


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--provider", choices=GENAI_OPTIONS, default="dml" if sys.platform == "win32" else "webgpu")
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--runners", nargs="+", default=["olive-ext", "GenAI"])
    parser.add_argument("--workflow", help="by default, the provider's llama_v2")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=TURNS, help="of different lengths, for the counters")
    parser.add_argument("--nodes", action="store_true")
    options = parser.parse_args()
    work, provider = options.work.absolute(), parse_provider(options.provider)
    work.mkdir(parents=True, exist_ok=True)
    versions = ", ".join(f"{name} {version}" for name, version in examine().versions.items() if "onnx" in name)
    print(f"{gpus_for(provider)[0].name}; {platform.platform()}; {versions}; context {options.context}\n")
    titles = ["prompt tokens/s", "generated tokens/s"]
    if options.nodes:
        titles = ["nodes given to the GPU", "run on the GPU", "run on the CPU"]
    elif is_counted(options):
        titles = ["dispatches a token", "peak MiB", "peak MiB after the turns", "MiB held between turns", "estimate"]
    row("model", "build", *titles)
    row(*["---"] * (len(titles) + 2))
    for name in options.models:
        for runner in options.runners:
            folder = build(name, work, runner, options.workflow or f"llama_v2_{provider.kind}", provider.kind)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:  # a process keeps one device for life
                found = process.submit(figures, runner, str(folder), options).result()
            if is_counted(options):
                estimate = read_folder(folder).spec.memory(DIRECTML, options.context).total
                found.append(f"{estimate / MIB:.0f}" if runner == "olive-ext" else "")
            row(name, runner, *found)


if __name__ == "__main__":
    main()
