"""Builds each workflow, and measures it with `olive-ext evaluate` on each text."""

import json
import subprocess
import sys
from pathlib import Path

from measure import arguments, folder_size, measure, row, scratch, script
from synthetic import checkpoint

from olive_ext.common.units import format_size


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="135M")
    parser.add_argument("--tokens", default="4096")
    parser.add_argument("--workflows", nargs="*", default=["llama_v2_dml", "llama_v2_dml_calibrated"])
    parser.add_argument("--genai", action="store_true", help="add GenAI's default int4 build")
    options = parser.parse_args()
    source = checkpoint(options.model, options.work)
    jobs = {name: [script("olive"), "run", "--config", name, "-m", source] for name in options.workflows}
    if options.genai:
        jobs["genai"] = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-i",
            source,
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
    row("build", "cost", "size", *(f"KL on {text.name}" for text in options.texts))
    row(*["---"] * (3 + len(options.texts)))
    with scratch(options.work) as folder:
        for name, command in jobs.items():
            cost, cells = measure([*command, "-o", name], cwd=folder), []
            for text in options.texts:
                asked = [script("olive-ext"), "evaluate", name, "--reference", source, "--text", text.absolute()]
                found = subprocess.check_output([*asked, "--tokens", options.tokens, "--json"], cwd=folder)
                cells.append("{value:.4f} ± {error:.4f}".format(**json.loads(found)["kl"]))
            row(name, cost, format_size(folder_size(folder / name)), *cells)


if __name__ == "__main__":
    main()
