"""Prompt and decoding speed on the CPU, beside GenAI on its own int4 build and native llama.cpp at Q4_0."""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from measure import arguments, row, script
from serving import built, post, server
from synthetic import checkpoint

from olive_ext.hardware.machine import physical_cores
from olive_ext.providers.table import CPU
from olive_ext.runtime import Chat, Model
from olive_ext.runtime.folder import read_folder

PROMPT, NEW, SEQUENCES, SHORT_PROMPT = 128, 128, 20, 16
THREADS = physical_cores()
os.environ.update(CI="1", ORT_DISABLE_TELEMETRY="1")
random = np.random.default_rng(0)


def prompt() -> list[int]:
    return random.integers(100, 40_000, PROMPT).tolist()


def output(*line: object) -> str:
    return subprocess.run(list(map(str, line)), check=True, capture_output=True, text=True).stdout


def peers(work: Path, source: Path, name: str, llama_cpp: Path) -> tuple[Path, Path]:
    genai, gguf, half = work / f"{name}-genai", work / f"{name}-q4_0.gguf", work / "f16.gguf"
    if not genai.exists():
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
        output(*builder, "-i", source, "-o", genai, "-p", "int4", "-e", "cpu", "-c", work / "genai-cache")
    if not gguf.exists():
        output(sys.executable, llama_cpp / "convert_hf_to_gguf.py", source, "--outtype", "f16", "--outfile", half)
        output(llama_cpp / "build/bin/llama-quantize", half, gguf, "Q4_0")
        half.unlink()
    return genai, gguf


def through_api(folder: Path) -> tuple[float, float]:
    model = Model(folder, threads=THREADS)
    model.generate(prompt(), max_tokens=2)
    answer = model.generate(prompt(), max_tokens=NEW + 1, end_ids=[], model_defaults=False)
    return PROMPT / answer.first_token_seconds, answer.tokens_per_second


def through_command(folder: Path) -> tuple[float, float]:
    asked = "--token-ids", prompt(), "--max-tokens", NEW + 1, "--bad-word", "<|im_end|>", "--threads", THREADS
    answer = json.loads(output(script("olive-ext"), "generate", folder, *asked, "--json"))
    return PROMPT / answer["first_token_seconds"], answer["tokens_per_second"]


def through_genai(folder: Path) -> tuple[float, float]:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)
    for count in (1, NEW):
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=PROMPT + NEW + 2, do_sample=False, repetition_penalty=1.0)
        generator, start = genai.Generator(model, params), time.perf_counter()
        generator.append_tokens(prompt())
        generator.generate_next_token()
        first, made = time.perf_counter(), 0
        while made < count and not generator.is_done():
            generator.generate_next_token()
            made += 1
    return PROMPT / (first - start), made / (time.perf_counter() - first)


def through_llama_cpp(root: Path, gguf: Path) -> tuple[float, float]:
    line = root / "build/bin/llama-bench", "-m", gguf, "-t", THREADS, "-r", 1, "-o", "json"
    kinds = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", NEW, "-d", PROMPT)
    return tuple(json.loads(output(*line, *kind))[0]["avg_ts"] for kind in kinds)


def many_through_llama_cpp(root: Path, gguf: Path) -> tuple[float]:
    sizes = "-npp", SHORT_PROMPT, "-ntg", NEW, "-npl", SEQUENCES, "-c", 256 * SEQUENCES, "--output-format", "jsonl"
    printed = output(root / "build/bin/llama-batched-bench", "-m", gguf, "-t", THREADS, "-tb", THREADS, *sizes)
    return (json.loads(printed[printed.index("{") : printed.index("}") + 1])["speed_tg"],)


def many_through_server(folder: Path, count: int, stream: bool) -> tuple[float]:
    """The time of the same requests for one token is taken off, which leaves the decoding.

    A first round has the cache allocated, as llama.cpp has before it starts its clock.
    """

    async def seconds(port: int, tokens: int) -> float:
        fields = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0, "stream": stream}
        start = time.perf_counter()
        asked = (fields | {"prompt": prompt()[:SHORT_PROMPT]} for _ in range(count))
        await asyncio.gather(*(post(port, "/v1/completions", one) for one in asked))
        return time.perf_counter() - start

    with server(folder, THREADS) as (_, port):
        _, reading, whole = (asyncio.run(seconds(port, tokens)) for tokens in (NEW + 1, 1, NEW + 1))
    return (count * NEW / (whole - reading),)


def later_turn(folder: Path) -> tuple[float, float]:
    chat = Chat(Model(folder, threads=THREADS), max_tokens=32)
    "".join(chat.send("Here are some numbers to remember. " + " ".join(map(str, range(300)))))
    first = chat.last.first_token_seconds
    "".join(chat.send("Which was the last?"))
    return 1000 * first, 1000 * chat.last.first_token_seconds


def in_stages(work: Path, source: Path, whole: Path, count: int) -> Path:
    needs = read_folder(whole).spec.memory(CPU, 4096)
    share = (needs.weights + needs.kv_cache) // count + needs.working
    budgets = ",".join([*[str(share)] * (count - 1), "64GiB"])
    return built(work, source, f"{whole.name}-{count}", "--split", budgets)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="with llama-bench and llama-batched-bench built")
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--rounds", type=int, default=5, help="every runner takes one turn in each; medians are shown")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    options = parser.parse_args()
    work, root = options.work.absolute(), options.llama_cpp.absolute()
    work.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        source = checkpoint(name, work).absolute()
        ours, (genai, gguf) = built(work, source, f"{name}-ours"), peers(work, source, name, root)
        runners = {
            "one: Model.generate": (through_api, ours),
            "one: olive-ext generate": (through_command, ours),
            "one: GenAI": (through_genai, genai),
            "one: llama.cpp": (through_llama_cpp, root, gguf),
            **{f"one: {n} stages": (through_api, in_stages(work, source, ours, n)) for n in (2, 3)},
            "serve, a single request": (many_through_server, ours, 1, False),
            "many: serve": (many_through_server, ours, SEQUENCES, False),
            "many: serve, streamed": (many_through_server, ours, SEQUENCES, True),
            "many: llama.cpp": (many_through_llama_cpp, root, gguf),
            "ms to the first token of turns one and two": (later_turn, ours),
        }
        runners = {title: runner for title, runner in runners.items() if re.search(options.only, title)}
        rounds = [[function(*given) for function, *given in runners.values()] for _ in range(options.rounds)]
        for title, results in zip(runners, zip(*rounds, strict=True), strict=True):
            columns = zip(*results, strict=True)
            row(name, title, *(f"{statistics.median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in columns))


if __name__ == "__main__":
    main()
