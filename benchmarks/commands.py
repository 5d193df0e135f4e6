"""Every command, whole, on a small and a large input that played no part in tuning."""

import json
import random
from pathlib import Path

from measure import arguments, measure, read_through, row, scratch, script
from synthetic import checkpoint

COMMANDS = ("run", "preflight", "doctor", "inspect", "evaluate", "cache", "generate", "chat", "serve", "package")
CANDIDATES = 10_000


def multiplied(home: Path, per_file: int) -> str:
    """Copies of a search's real footprint with other figures, which hold that many candidates in all."""
    nodes, chance = json.loads(max((home / "footprints").glob("*search*")).read_bytes()), random.Random(0)
    shared = {key: node for key, node in nodes.items() if not node["metrics"]}
    real, folder = [node for node in nodes.values() if node["metrics"]], home / f"many-{per_file}"
    folder.mkdir()
    for start in range(0, CANDIDATES, per_file):
        copies = {}
        for number in range(start, start + per_file):
            node = copies[str(number)] = json.loads(json.dumps(chance.choice(real))) | {"model_id": str(number)}
            ours = node["olive_ext"]
            ours["figures"] = {name: value * chance.uniform(1, 2) for name, value in ours["figures"].items()}
            ours |= {"content": None, "cached": {}, "label": f"{ours['label']} {number}"}
        (folder / f"{start}.json").write_text(json.dumps(shared | copies, indent=2))
    return folder.name


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=["360M", "7B"], help="the first is also searched")
    options = parser.parse_args()
    for name in options.models:
        source = checkpoint(name, options.work).absolute()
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
            if name != options.models[0]:
                continue
            timed("nightly, one job", "nightly", "jobs.json")
            timed("nightly, unchanged", "nightly", "jobs.json")
            timed("run llama_v2_search", "run", "llama_v2_search", "-m", source, "-o", "searched")
            timed("select", "select", "--max-kl", 1)
            timed("report", "report")
            for per_file in (CANDIDATES, 10):
                folder = multiplied(home, per_file)
                timed(f"select, {CANDIDATES} candidates, {per_file} in a file", "select", folder, "--max-kl", 1)
            timed(f"report, {CANDIDATES} candidates", "report", folder)
            helps = [[script("olive-ext"), word, "--help"] for word in (*COMMANDS, "select", "report", "nightly")]
            row("", "the slowest --help", f"{max(measure(line, cwd=home).seconds for line in helps):.2f} s")


if __name__ == "__main__":
    main()
