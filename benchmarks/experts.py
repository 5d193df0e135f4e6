"""Mixtures of experts: Granite MoE beside llama.cpp, and layers in the shapes of Qwen3-235B and gpt-oss-120b."""

import json
import math
import shutil
import statistics
import sys
from pathlib import Path

from generation import through_api, through_llama_cpp
from measure import Result, arguments, folder_size, measure, read_through, row, scratch, script
from synthetic import EXPERTS, checkpoint

from olive_ext.checkpoints.describe import describe

PARTS = ("granite", "layers", "preflight")
WORKFLOW = "llama_v2_cpu"


def building(source: Path) -> list:
    return [script("olive"), "run", "--config", WORKFLOW, "-m", source, "-o", "out"]


def median(work: Path, source: Path | None, commands: list[list], repeat: int) -> Result:
    results = []
    for _ in range(repeat):
        if source:
            read_through(source)
        with scratch(work) as folder:
            results.append(measure(*commands, cwd=folder))
    return sorted(results, key=lambda result: result.seconds)[repeat // 2]


def granite(work: Path, root: Path, repeat: int) -> None:
    source = checkpoint("granite-moe", work).absolute()
    theirs = [
        [sys.executable, root / "convert_hf_to_gguf.py", source, "--outfile", "f16.gguf"],
        [root / "build/bin/llama-quantize", "f16.gguf", "q4.gguf", "Q4_0"],
    ]
    ours = median(work, source, [building(source)], repeat)
    with scratch(work) as folder:
        peer = measure(*theirs, cwd=folder)
        measure(building(source), cwd=folder)
        rounds = [(through_api(folder / "out"), through_llama_cpp(root, folder / "q4.gguf")) for _ in range(repeat)]
    row("Granite MoE", "build: time, peak memory", "time against ours", "prompt tokens/s", "decoded tokens/s")
    row(*["---"] * 5)
    for tool, result, speeds in zip(("olive-ext", "llama.cpp"), (ours, peer), zip(*rounds, strict=True), strict=True):
        medians = (f"{statistics.median(column):.1f}" for column in zip(*speeds, strict=True))
        row(tool, result, f"{result.seconds / ours.seconds:.1f}", *medians)


def layers(work: Path, repeat: int, *, keep: bool) -> None:
    """MXFP4 has four weights where float16 has one, so the weights a second are shown too."""
    row("model", "time, peak memory", "MB of checkpoint a second", "million weights a second")
    row(*["---"] * 4)
    for name in ("70B-3-layers", *(name for name in EXPERTS if name.endswith("layers"))):
        existed = (work / name).exists()
        source = checkpoint(name, work).absolute()
        shapes = describe(json.loads((source / "config.json").read_bytes()), name).weight_shapes().values()
        result = median(work, source, [building(source)], repeat)
        amounts = folder_size(source), sum(map(math.prod, shapes))
        row(name, result, *(f"{amount / result.seconds / 1e6:.0f}" for amount in amounts))
        if not (keep or existed):
            shutil.rmtree(source)


def preflight(work: Path, repeat: int) -> None:
    """The checkpoints are sparse files. Where the model would not fit the disk, the command says so at its end."""
    for name in (name for name in EXPERTS if name.endswith("empty")):
        command = [script("olive-ext"), "preflight", WORKFLOW, "-m", checkpoint(name, work).absolute()]
        result = median(work, None, [command], repeat)
        print(f"The whole preflight command for {name.removesuffix('-empty')}: {result.seconds:.1f} s")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp checkout with llama-quantize and llama-bench built")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each of our commands; the median is shown")
    parser.add_argument("--keep", action="store_true", help="keep the synthetic layers, which take 28 GB together")
    options = parser.parse_args()
    work = options.work.absolute()
    if "granite" in options.parts:
        if not options.llama_cpp:
            parser.error("the part 'granite' needs --llama-cpp")
        granite(work, options.llama_cpp.absolute(), options.repeat)
    if "layers" in options.parts:
        layers(work, options.repeat, keep=options.keep)
    if "preflight" in options.parts:
        preflight(work, options.repeat)


if __name__ == "__main__":
    main()
