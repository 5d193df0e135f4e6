"""Draws docs/quality.svg from the table under "Figures" in docs/quality.md, which quality.py prints."""

import re
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OURS, PEER = "#1b7f3b", "#2b5fa8"


def main() -> None:
    section = (DOCS / "quality.md").read_text("utf-8").partition("## Figures")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+) \| ([\d.]+)", section, re.MULTILINE)
    models = {model: list(builds) for model, builds in groupby(rows, lambda row: row[0])}
    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "quality",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    heights = [len(builds) for builds in models.values()]
    size = 7.5, 0.24 * len(rows) + 0.6 * len(models)
    figure, panels = plt.subplots(len(models), figsize=size, height_ratios=heights, layout="constrained")
    for axes, (model, builds) in zip(panels, models.items(), strict=True):
        labels = [f"{build.strip('`')}, {mebibytes} MiB" for _, build, mebibytes, _ in builds]
        colours = [PEER if label.startswith("Q4") else OURS for label in labels]
        axes.bar_label(axes.barh(labels, [float(build[3]) for build in builds], color=colours), fmt=" %.3f")
        axes.invert_yaxis()
        axes.set_title(model, loc="left", fontsize=10)
    panels[-1].set_xlabel("KL divergence on prose (lower is better)")
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
