"""One page that needs no network: each group's pick, trade-off, table, trends and costs."""

import re
import time
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.selection import charts
from olive_ext.selection.candidates import PassCost
from olive_ext.selection.choosing import Choice
from olive_ext.selection.figures import FIGURES, MEMORY, SIZE, title_of
from olive_ext.selection.obtaining import Asked, commands

_MARK = b'<meta name="generator" content="olive-ext">'


def _best(choice: Choice) -> dict[str, Any] | None:
    if (best := choice.best) is None:
        return None
    names = SIZE, MEMORY, choice.group.axes["quality"], choice.group.axes["speed"]
    figures = [(title_of(name), best.show(name)) for name in names if name in best.figures]
    return {"name": choice.group.name_of(best), "lost": choice.pick is None, "figures": figures}


def _costs(choice: Choice) -> list[dict[str, Any]]:
    def described(cost: PassCost) -> str:
        peak = f", {format_size(cost.peak)}" if cost.peak else ""
        return f"{cost.name.removeprefix('streaming')} {cost.seconds:.1f} s{peak}"

    leading = charts.leading(choice)
    longest = max((sum(cost.seconds for cost in one.passes) for one in leading), default=0)
    return [
        {
            "name": choice.group.name_of(one) + " (cached)" * bool(one.record.get("reused")),
            "passes": [
                {"text": described(cost), "percent": round(100 * cost.seconds / longest, 2), "colour": colour}
                for cost, colour in zip(one.passes, cycle(charts.COLOURS))
            ],
        }
        for one in leading
        if longest
    ]


def _section(choice: Choice, lines: list[str]) -> dict[str, Any]:
    present = {name: None for one in choice.ranked for name in one.figures}
    names = sorted(present, key=lambda name: list(FIGURES).index(name) if name in FIGURES else len(FIGURES))
    rows = [
        {
            "number": place + 1,
            "label": one.label,
            "origin": choice.group.origin(one),
            "cells": [(one.figures.get(name, ""), one.show(name)) for name in names],
            "frontier": place in choice.frontier,
            "picked": one is choice.best,
            "status": choice.status(place),
            "date": charts.date_of(one),
        }
        for place in sorted(choice.leading(range(len(choice.ranked)), charts.MOST_SHOWN))
        for one in [choice.ranked[place]]
    ]
    trends, legend = charts.trends(choice)
    absent = {reason: None for one in choice.ranked for reason in one.record.get("absent", {}).values()}
    notes = [*choice.group.notes, *(f"Some figures are absent: {reason}" for reason in absent)]
    if len(rows) < len(choice.ranked):
        notes.append(
            f"Of {len(choice.ranked):,} candidates, the table has the pick, the frontier and the best, {len(rows):,} "
            "in all, and the charts a sample of the rest. `olive-ext select --json` lists them all."
        )
    return {
        "title": choice.group.title,
        "best": _best(choice),
        "budget": choice.limits.describe(),
        "reason": f"It has {choice.merit}. {choice.caveat}" if choice.best else choice.reason,
        "commands": lines,
        "varied": list(choice.group.varied),
        "notes": notes,
        "columns": list(map(title_of, names)),
        "rows": rows,
        "trade_offs": charts.trade_offs(choice),
        "costs": _costs(choice),
        "trends": trends,
        "legend": legend,
    }


def save_report(choices: Sequence[Choice], asked: Asked, output: Path) -> None:
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if _MARK not in file.read(256):
                raise OliveExtError(f"{output} is there, and is not an earlier report. Choose another -o.")
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        sections=[_section(choice, commands(choice, asked, choices)) for choice in choices],
        marks=charts.MARKS,
        script=Path(__file__).with_name("report.js").read_text("utf-8"),
        date=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        plotly=re.sub(r"<(?=/script|!--)", r"\\x3c", get_plotlyjs()),
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(page.encode(errors="replace"))
