"""Draws docs/quality.svg from the first table under "Quality" in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"olive-ext": "#1b7f3b", "llama.cpp": "#2b5fa8", "GenAI": "#b4531a"}


def main() -> None:
    section = (DOCS / "benchmarks.md").read_text("utf-8").partition("## Quality")[2]
    rows = re.findall(r"^\| (olive-ext|llama\.cpp|GenAI) \| (.+?) \| ([\d.]+) MiB \| ([\d.]+)", section, re.MULTILINE)
    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "quality",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for tool, build, size, divergence in rows:
        point = float(size), float(divergence)
        axes.scatter(*point, color=COLOURS[tool])
        label = f"{tool}, {build.replace('`', '')}"
        axes.annotate(label, point, (7, -3), textcoords="offset points", color=COLOURS[tool], fontsize=9)
    axes.set(xlabel="size (MiB)", ylabel="KL divergence (lower is better)", xlim=(920, 1400), ylim=(0, 0.15))
    axes.set_title("SmolLM2-1.7B-Instruct at 4 bits, on WikiText-2", loc="left")
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
