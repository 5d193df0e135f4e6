"""Checkpoint to int4: `olive run` beside GenAI's model builder and llama.cpp, as whole commands."""

import sys
from pathlib import Path

from measure import arguments, measure, read_through, row, scratch, script
from synthetic import checkpoint


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B", "7B", "70B-3-layers"])
    parser.add_argument("--workflows", nargs="+", default=["llama_v2_dml"])
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp checkout with build/bin/llama-quantize built")
    parser.add_argument("--genai", nargs="*", default=["135M", "1.7B"], help="the models to run GenAI's builder on")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each of our workflows; the median is shown")
    options = parser.parse_args()
    row("model", "tool", "time, peak memory", "time against ours")
    row(*["---"] * 4)
    for name in options.models:
        source = checkpoint(name, options.work).absolute()
        jobs = {w: [[script("olive"), "run", "--config", w, "-m", source, "-o", "out"]] for w in options.workflows}
        if name in options.genai:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            jobs["GenAI's builder"] = [[*builder, "-i", source, "-o", "out", "-p", "int4", "-e", "dml"]]
        if options.llama_cpp and not name.startswith("70B"):
            root = options.llama_cpp.absolute()
            jobs["llama.cpp"] = [
                [sys.executable, root / "convert_hf_to_gguf.py", source, "--outfile", "f16.gguf"],
                [root / "build/bin/llama-quantize", "f16.gguf", "q4.gguf", "Q4_0"],
            ]
        ours = None
        for tool, commands in jobs.items():
            results = []
            for _ in range(options.repeat if tool in options.workflows else 1):
                read_through(source)
                with scratch(options.work) as folder:
                    results.append(measure(*commands, cwd=folder))
            result = sorted(results, key=lambda result: result.seconds)[len(results) // 2]
            ours = ours or result
            row(name, tool, result, "" if result.failure else f"{result.seconds / ours.seconds:.1f}")


if __name__ == "__main__":
    main()
