"""Every command, whole, on a small and a large input that played no part in tuning."""

import json
import random
from pathlib import Path

from measure import arguments, measure, read_through, row, scratch, script
from synthetic import checkpoint

COMMANDS = ("run", "preflight", "doctor", "inspect", "evaluate", "cache", "generate", "chat", "serve", "package")
SEARCH = Path(__file__).parents[1] / "footprints/examples/llama_v2_search.json"


def multiplied(folder: Path, count: int, per_file: int) -> Path:
    """Copies of a search's real footprint with other figures, which hold `count` candidates in all."""
    nodes, chance = json.loads(SEARCH.read_bytes()), random.Random(0)
    shared = {key: node for key, node in nodes.items() if not node["metrics"]}
    real = [node for node in nodes.values() if node["metrics"]]
    folder.mkdir()
    for start in range(0, count, per_file):
        copies = {}
        for number in range(start, min(start + per_file, count)):
            ours = (node := chance.choice(real))["olive_ext"]
            figures = {name: value * chance.uniform(1, 2) for name, value in ours["figures"].items()}
            ours = ours | {"figures": figures, "content": None, "cached": {}, "label": f"{ours['label']} {number}"}
            copies[str(number)] = node | {"model_id": str(number), "olive_ext": ours | {"path": "../model"}}
        (folder / f"{start}.json").write_text(json.dumps(shared | copies))
    return folder


def time_selection(count: int, work: Path) -> None:
    with scratch(work) as home:
        (home / "model").mkdir()
        (home / "model/model.onnx").touch()
        for per_file in (10_000, 10):
            folder, title = multiplied(home / str(per_file), count, per_file), f"{count:,} candidates"
            select = [script("olive-ext"), "select", folder, "--max-kl", 1]
            row("", f"select, {title}, {per_file:,} in a file", measure(select, cwd=home))
        row("", f"report, {title}", measure([script("olive-ext"), "report", folder], cwd=home))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="*", default=["360M", "7B"], help="the first is also searched")
    parser.add_argument("--candidates", type=int, default=100_000, help="for select and report")
    parser.add_argument("--short", action="store_true", help="leave out the search and the nightly jobs")
    options = parser.parse_args()
    time_selection(options.candidates, options.work)
    with scratch(options.work) as home:
        helps = [[script("olive-ext"), word, "--help"] for word in (*COMMANDS, "select", "report", "nightly")]
        row("", "the slowest --help", f"{max(measure(line, cwd=home).seconds for line in helps):.2f} s")
    for name in options.models:
        source = (Path(name) if Path(name).is_dir() else checkpoint(name, options.work)).absolute()
        read_through(source)
        with scratch(options.work) as home:

            def timed(title: str, *words: object, name: str = name, home: Path = home) -> None:
                row(name, title, measure([script("olive-ext"), *words], cwd=home))

            (home / "jobs.json").write_text(json.dumps({"models": [str(source)], "workflows": ["llama_v2_cpu"]}))
            (home / "split.json").write_text(
                json.dumps({"passes": {"split": {"type": "StreamingSplitModel", "budgets": ["3GiB", "30GiB"]}}})
            )
            timed("preflight", "preflight", "llama_v2_cpu", "-m", source)
            timed("run llama_v2_cpu", "run", "llama_v2_cpu", "-m", source, "-o", "out")
            timed("select -o", "select", "--prefer", "size", "-o", "best")
            timed("inspect", "inspect", "out")
            timed("generate, one token", "generate", "out", "-p", "Hello", "--max-tokens", 1)
            timed("split a built model", "run", "split.json", "-m", "out", "-o", "staged")
            timed("package", "package", "out", "--for", "triton", "-o", "repository")
            timed("evaluate, 512 tokens", "evaluate", "out", "--tokens", 512)
            if options.short or name != options.models[0]:
                continue
            timed("nightly, one job", "nightly", "jobs.json")
            timed("nightly, unchanged", "nightly", "jobs.json")
            timed("run llama_v2_search", "run", "llama_v2_search", "-m", source, "-o", "searched")
            timed("select", "select", "--max-kl", 1)
            timed("report", "report")


if __name__ == "__main__":
    main()
