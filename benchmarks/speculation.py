"""Tokens a second with and without drafts on the CPU, beside llama.cpp's own speculation at Q4_0."""

import re
import statistics
import subprocess
from functools import partial
from pathlib import Path

import psutil
from generation import THREADS, Builds, spread, through_llama_cpp
from measure import arguments, row
from serving import settle

from olive_ext.runtime import Model

_CODE = """
def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            if not line.strip() or line.startswith("#"):
                continue
            name, value = line.split(",")
            scores.setdefault(name.strip(), []).append(float(value))
    return scores


def print_report(scores, limit=10):
    means = {name: sum(values) / len(values) for name, values in scores.items()}
    ranked = sorted(means.items(), key=lambda item: item[1], reverse=True)
    for place, (name, mean) in enumerate(ranked[:limit], start=1):
        print(f"{place:>3}. {name:<20} {mean:6.2f}")
"""
_TEXT = (
    "The harbour office opens at seven in the morning and closes when the last ferry has come in. Visitors who "
    "arrive by boat must report there within an hour, and recieve a ticket that shows where they may tie up. Water "
    "and electricity are included in the fee, but fuel is sold seperately at the end of the north pier. In a storm "
    "the outer berths are closed, and their owners are asked to move behind the sea wall. Dogs are welcome on the "
    "quay as long as they are kept on a lead, and the showers can be used untill ten at night."
)
TASKS = {
    "rewriting code": f"Rename `scores` to `results` in this code, and print all of it.\n```python{_CODE}```",
    "rewriting text": f"Correct the spelling in this text, and change nothing else.\n\n{_TEXT}",
    "new code": "Write a Python class for a binary search tree, with methods to insert, find and delete a key.",
    "prose": "Write a story about a lighthouse keeper who finds a letter in a bottle.",
}
"""Model-written requests, whose answers copy much, a little and next to nothing of the text before them."""
TOKENS = 192


def ours(model: Model, task: str) -> float:
    return model.generate(task, max_tokens=TOKENS, model_defaults=False).tokens_per_second


def llama_cpp(builds: Builds, model: Model, program: str, *options: object, task: str) -> float:
    """It gets the same prompt, with the chat template applied."""
    text = model.tokenizer.decode(model.prepare(task).request.prompt, specials=True)
    asked = "-p", text, "--no-escape", "-n", TOKENS, "--temp", 0, "-c", 1024, "-t", THREADS, "-tb", THREADS
    line = builds.root / "build/bin" / program, "-m", builds.gguf, *asked, *options
    done = subprocess.run(list(map(str, line)), check=True, capture_output=True, errors="replace")
    return float(re.search(r"decoded .* speed: +([0-9.]+)", done.stderr)[1])


def main() -> None:
    parser = arguments(__doc__)
    programs = "with llama-bench, llama-lookup and llama-speculative-simple built"
    parser.add_argument("--llama-cpp", type=Path, required=True, help=programs)
    parser.add_argument("--model", default="1.7B")
    parser.add_argument("--draft", default="135M")
    parser.add_argument("--rounds", type=int, default=3, help="every runner takes one turn in each; medians are shown")
    parser.add_argument("--only", default="", help="a pattern for 'task, runner'")
    options = parser.parse_args()
    large, small = (Builds(name, options.work, options.llama_cpp) for name in (options.model, options.draft))
    load = partial(Model, large.ours, threads=THREADS, context=1024)
    plain, drafting = load(speculation=False), ("-md", small.gguf, "--spec-type", "draft-simple", "-td", THREADS)
    runners = {
        "plain": partial(ours, plain),
        "looked up": partial(ours, load()),
        "with a draft": partial(ours, load(draft=small.ours)),
        "looked up, as a server": partial(ours, load(max_batch=32)),
        "llama.cpp, looked up": partial(llama_cpp, large, plain, "llama-lookup", "--spec-draft-n-max", 7),
        "llama.cpp, with a draft": partial(llama_cpp, large, plain, "llama-speculative-simple", *drafting),
    }
    settle(psutil.Process())
    theirs = through_llama_cpp(large.root, large.gguf)[1]
    row("any", "llama.cpp, plain", f"{theirs:.1f}")
    for name, task in TASKS.items():
        chosen = [title for title in runners if re.search(options.only, f"{name}, {title}") or title == "plain"]
        rounds = [[runners[title](task=task) for title in chosen] for _ in range(options.rounds * (len(chosen) > 1))]
        for title, speeds in zip(chosen, columns := list(zip(*rounds, strict=True)), strict=False):
            base = theirs if title.startswith("llama.cpp") else statistics.median(columns[0])
            row(name, title, spread(speeds), f"{statistics.median(speeds) / base:.2f} times plain")


if __name__ == "__main__":
    main()
