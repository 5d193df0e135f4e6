"""Prompt and decoding speed on the CPU, beside GenAI on its own int4 build and native llama.cpp at Q4_0."""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
from measure import arguments, row, script
from serving import built, post, server, settle
from synthetic import checkpoint

from olive_ext.hardware.machine import physical_cores
from olive_ext.providers.table import CPU
from olive_ext.runtime import Chat, Model
from olive_ext.runtime.folder import read_folder

PROMPT, NEW, SEQUENCES, SHORT_PROMPT = 128, 128, 20, 16
LONG_PROMPT, FEW = 8000, 32
_GENAI_START = """
import json, sys, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": int(sys.argv[2])}}}}))
params = genai.GeneratorParams(model := genai.Model(config))
params.set_search_options(max_length=len(sys.argv))
generator = genai.Generator(model, params)
generator.append_tokens(list(map(int, sys.argv[3:])))
generator.generate_next_token()
"""
THREADS = physical_cores()
os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1")
random = np.random.default_rng(0)


def prompt(length: int = PROMPT) -> list[int]:
    return random.integers(100, 30_000, length).tolist()


def output(*line: object) -> str:
    return subprocess.run(list(map(str, line)), check=True, capture_output=True, text=True).stdout


class Builds:
    """One checkpoint for each runtime, built when a row first needs it. The peers' are kept for later runs."""

    def __init__(self, name: str, work: Path, llama_cpp: Path) -> None:
        self.name, self.work, self.root = name, work.absolute(), llama_cpp.absolute()
        self.work.mkdir(parents=True, exist_ok=True)
        self.source = checkpoint(name, self.work).absolute()

    @cached_property
    def ours(self) -> Path:
        return built(self.work, self.source, f"{self.name}-ours")

    @property
    def genai(self) -> Path:
        if not (folder := self.work / f"{self.name}-genai").exists():
            builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
            output(
                *builder, "-i", self.source, "-o", folder, "-p", "int4", "-e", "cpu", "-c", self.work / "genai-cache"
            )
        return folder

    @property
    def gguf(self) -> Path:
        if not (gguf := self.work / f"{self.name}-q4_0.gguf").exists():
            half = self.work / "f16.gguf"
            output(
                sys.executable, self.root / "convert_hf_to_gguf.py", self.source, "--outtype", "f16", "--outfile", half
            )
            output(self.root / "build/bin/llama-quantize", half, gguf, "Q4_0")
            half.unlink()
        return gguf

    def in_stages(self, count: int) -> Path:
        needs = read_folder(self.ours).spec.memory(CPU, 4096)
        share = (needs.weights + needs.kv_cache) // count + needs.working
        budgets = ",".join([*[str(share)] * (count - 1), "64GiB"])
        return built(self.work, self.source, f"{self.name}-ours-{count}", "--split", budgets)


def through_api(folder: Path, length: int = PROMPT, new: int = NEW) -> tuple[float, float]:
    model = Model(folder, threads=THREADS, speculation=False)
    settle(psutil.Process())
    model.generate(prompt(), max_tokens=2)
    answer = model.generate(prompt(length), max_tokens=new + 1, end_ids=[], model_defaults=False)
    return length / answer.first_token_seconds, answer.tokens_per_second


def through_command(folder: Path) -> tuple[float, float]:
    asked = "--token-ids", prompt(), "--max-tokens", NEW + 1, "--bad-word", "<|im_end|>", "--threads", THREADS
    answer = json.loads(output(script("olive-ext"), "generate", folder, *asked, "--no-speculation", "--json"))
    return PROMPT / answer["first_token_seconds"], answer["tokens_per_second"]


def through_genai(folder: Path, length: int = PROMPT, new: int = NEW) -> tuple[float, float]:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)
    for given, count in ((PROMPT, 1), (length, new)):
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=length + new + 2, do_sample=False, repetition_penalty=1.0)
        generator, start = genai.Generator(model, params), time.perf_counter()
        generator.append_tokens(prompt(given))
        generator.generate_next_token()
        first, made = time.perf_counter(), 0
        while made < count and not generator.is_done():
            generator.generate_next_token()
            made += 1
    return length / (first - start), made / (time.perf_counter() - first)


def through_llama_cpp(root: Path, gguf: Path) -> tuple[float, float]:
    line = root / "build/bin/llama-bench", "-m", gguf, "-t", THREADS, "-r", 1, "-o", "json"
    kinds = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", NEW, "-d", PROMPT)
    return tuple(json.loads(output(*line, *kind))[0]["avg_ts"] for kind in kinds)


def batch_through_llama_cpp(root: Path, gguf: Path, count: int, length: int, new: int) -> tuple[float, float]:
    context = count * -(-(length + new) // 256) * 256
    sizes = "-npp", length, "-ntg", new, "-npl", count, "-c", context, "--output-format", "jsonl"
    printed = output(root / "build/bin/llama-batched-bench", "-m", gguf, "-t", THREADS, "-tb", THREADS, *sizes)
    found = json.loads(printed[printed.index("{") : printed.index("}") + 1])
    return found["speed_pp"], found["speed_tg"]


def many_through_server(folder: Path, count: int, *options: str, stream: bool = False) -> tuple[float]:
    """The time of the same requests for one token is taken off, which leaves the decoding.

    A first round has the cache allocated, as llama.cpp has before it starts its clock.
    """

    async def seconds(port: int, tokens: int) -> float:
        fields = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0, "stream": stream}
        start = time.perf_counter()
        asked = (fields | {"prompt": prompt(SHORT_PROMPT)} for _ in range(count))
        await asyncio.gather(*(post(port, "/v1/completions", one) for one in asked))
        return time.perf_counter() - start

    with server(folder, THREADS, *options) as (process, port):
        settle(process)
        _, reading, whole = (asyncio.run(seconds(port, tokens)) for tokens in (NEW + 1, 1, NEW + 1))
    return (count * NEW / (whole - reading),)


def later_turn(folder: Path) -> tuple[float, float]:
    chat = Chat(Model(folder, threads=THREADS), max_tokens=32)
    "".join(chat.send("Here are some numbers to remember. " + " ".join(map(str, range(300)))))
    first = chat.last.first_token_seconds
    "".join(chat.send("Which was the last?"))
    return 1000 * first, 1000 * chat.last.first_token_seconds


def from_start(*line: object) -> tuple[float]:
    start = time.perf_counter()
    output(*line)
    return (time.perf_counter() - start,)


def start_of_command(folder: Path) -> tuple[float]:
    asked = "--token-ids", prompt(SHORT_PROMPT), "--max-tokens", 1, "--threads", THREADS
    return from_start(script("olive-ext"), "generate", folder, *asked)


def start_of_llama_cpp(root: Path, gguf: Path) -> tuple[float]:
    asked = "-p", SHORT_PROMPT, "-n", 0, "-r", 1, "--no-warmup"
    return from_start(root / "build/bin/llama-bench", "-m", gguf, "-t", THREADS, *asked)


def start_of_genai(folder: Path) -> tuple[float]:
    """On our build, since its own builder needs 22 GiB for 7B."""
    return from_start(sys.executable, "-c", _GENAI_START, folder, THREADS, *prompt(SHORT_PROMPT))


ROWS = {
    "one: Model.generate": lambda b: through_api(b.ours),
    "one: olive-ext generate": lambda b: through_command(b.ours),
    "one: GenAI": lambda b: through_genai(b.genai),
    "one: llama.cpp": lambda b: through_llama_cpp(b.root, b.gguf),
    **{f"stages: {count}": lambda b, count=count: through_api(b.in_stages(count)) for count in (2, 3)},
    "single: serve": lambda b: many_through_server(b.ours, 1, "--no-speculation"),
    "many: serve": lambda b: many_through_server(b.ours, SEQUENCES, "--no-speculation"),
    "many: llama.cpp": lambda b: batch_through_llama_cpp(b.root, b.gguf, SEQUENCES, SHORT_PROMPT, NEW)[1:],
    "streamed: serve": lambda b: many_through_server(b.ours, SEQUENCES, "--no-speculation", stream=True),
    "speculating: serve": lambda b: many_through_server(b.ours, SEQUENCES),
    "turns: ms to the first token of the first and the second": lambda b: later_turn(b.ours),
    "long: Model.generate": lambda b: through_api(b.ours, LONG_PROMPT, FEW),
    "long: GenAI": lambda b: through_genai(b.genai, LONG_PROMPT, FEW),
    "long: llama.cpp": lambda b: batch_through_llama_cpp(b.root, b.gguf, 1, LONG_PROMPT, FEW),
    "start: olive-ext generate": lambda b: start_of_command(b.ours),
    "start: GenAI": lambda b: start_of_genai(b.ours),
    "start: llama.cpp": lambda b: start_of_llama_cpp(b.root, b.gguf),
}
"""`start` is in seconds. Random prompts get answers that loop, so only the row that says so speculates."""


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="with llama-bench and llama-batched-bench built")
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--rounds", type=int, default=5, help="every runner takes one turn in each; medians are shown")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    options = parser.parse_args()
    runners = {title: runner for title, runner in ROWS.items() if re.search(options.only, title)}
    for name in options.models:
        builds = Builds(name, options.work, options.llama_cpp)
        rounds = [[runner(builds) for runner in runners.values()] for _ in range(options.rounds)]
        for title, results in zip(runners, zip(*rounds, strict=True), strict=True):
            row(name, title, *map(spread, zip(*results, strict=True)))


if __name__ == "__main__":
    main()
