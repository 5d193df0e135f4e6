"""One page that needs no network: each group's frontier, costs, table and trends."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from olive_ext.errors import OliveExtError
from olive_ext.selection import charts
from olive_ext.selection.choosing import Choice
from olive_ext.selection.figures import FIGURES, title_of

_MARK = b'<meta name="generator" content="olive-ext">'


def _section(choice: Choice) -> dict[str, Any]:
    present = {name: None for one in choice.ranked for name in one.figures}
    names = sorted(present, key=lambda name: list(FIGURES).index(name) if name in FIGURES else len(FIGURES))
    rows = [
        {
            "label": one.label,
            "cells": [(one.figures.get(name, ""), one.show(name)) for name in names],
            "frontier": place in choice.frontier,
            "picked": one is choice.pick,
            "status": choice.status(place),
            "date": charts.date_of(one),
        }
        for place, one in enumerate(choice.ranked)
    ]
    absent = {reason: None for one in choice.ranked for reason in one.record.get("absent", {}).values()}
    return {
        "title": choice.group.title,
        "reason": choice.reason,
        "notes": [*choice.group.notes, *(f"Some figures are absent: {reason}" for reason in absent)],
        "columns": list(map(title_of, names)),
        "rows": rows,
        "frontier": charts.frontiers(choice),
        "passes": charts.passes(choice),
        "trends": charts.trends(choice),
    }


def save_report(choices: Sequence[Choice], output: Path) -> None:
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if _MARK not in file.read(256):
                raise OliveExtError(f"{output} is there, and is not an earlier report. Choose another -o.")
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        sections=list(map(_section, choices)),
        date=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        plotly=re.sub(r"<(?=/script|!--)", r"\\x3c", get_plotlyjs()),
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(page.encode(errors="replace"))
