"""The report's charts, as plotly's JSON."""

import html
import re
import time
from collections.abc import Iterable
from typing import Any

from olive_ext.common.units import MIB
from olive_ext.formats.footprint import EXTRA, Node
from olive_ext.selection.candidates import Candidate
from olive_ext.selection.choosing import Choice
from olive_ext.selection.figures import KL, MEMORY, SIZE, title_of

Chart = dict[str, Any]
_MOST_SERIES = 8
_LEAST_KL = 1e-3
"""The axis is logarithmic, and an unquantized model's KL is zero."""
_KL_TICKS = [float(f"{digit}e{power}") for power in range(-3, 2) for digit in (1, 2, 5)]


def _text(words: str) -> str:
    """plotly reads tags in its labels."""
    return html.escape(words, quote=False)


def date_of(candidate: Candidate) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(candidate.run.time))


def _value(candidate: Candidate, name: str) -> float:
    value = candidate.figures[name]
    return value / MIB if name in (SIZE, MEMORY) else max(value, _LEAST_KL) if name == KL else value


def _axis(name: str) -> dict[str, Any]:
    title = _text(title_of(name)) + (", MiB" if name in (SIZE, MEMORY) else f", from {_LEAST_KL}" if name == KL else "")
    scale = {"type": "log", "tickvals": _KL_TICKS} if name == KL else {"rangemode": "tozero"}
    return {"title": {"text": title}, "automargin": True, **scale}


def _chart(title: str, data: list[dict[str, Any]], **layout: Any) -> Chart:
    return {"data": data, "layout": {"title": {"text": title}, **layout}}


def _scatter(choice: Choice, x: str, y: str) -> Chart:
    def trace(name: str, members: Iterable[Candidate], marker: dict[str, Any]) -> dict[str, Any]:
        shown = [one for one in members if x in one.figures and y in one.figures and not one.failure]
        points = {axis: [_value(one, figure) for one in shown] for axis, figure in (("x", x), ("y", y))}
        labels = [f"{_text(one.label)}<br>{one.show(x)}, {one.show(y)}" for one in shown]
        return {"name": name, **points, "hovertext": labels, "hoverinfo": "text", "mode": "markers", "marker": marker}

    others = (one for place, one in enumerate(choice.ranked) if place not in choice.frontier)
    ring = {"size": 20, "symbol": "circle-open", "color": "#d9480f", "line": {"width": 3}}
    data = [
        trace("others", others, {"size": 8, "color": "#adb5bd"}),
        trace("frontier", (choice.ranked[place] for place in choice.frontier), {"size": 10, "color": "#5c7c1e"}),
        trace("pick", [choice.pick] if choice.pick else [], ring),
    ]
    return _chart(f"{_text(title_of(y))} against {_text(title_of(x))}", data, xaxis=_axis(x), yaxis=_axis(y))


def frontiers(choice: Choice) -> list[Chart]:
    quality, speed, size = choice.group.axes.values()
    present = {name for one in choice.ranked for name in one.figures}
    pairs = [(size, quality), (speed, quality)] if quality in present else [(size, speed)]
    return [_scatter(choice, x, y) for x, y in pairs if x in present and y in present]


def _leading(choice: Choice) -> list[Candidate]:
    return [choice.ranked[place] for place in choice.leading(choice.misses, _MOST_SERIES)]


def _seconds(node: Node) -> float:
    return float((node.get("end_time") or 0) - (node.get("start_time") or 0))


def passes(choice: Choice) -> list[Chart]:
    def peak(node: Node) -> float | None:
        return (node.get(EXTRA, {}).get("peak_memory_bytes") or 0) / MIB or None

    leading, found = _leading(choice), []
    ticks = {
        "tickvals": list(range(len(leading))),
        "ticktext": [_text(one.label[:44]) + " (cached)" * bool(one.record.get("reused")) + " " for one in leading],
    }
    for title, read, mode in (("seconds by pass", _seconds, "stack"), ("peak memory by pass, MiB", peak, "group")):
        bars: dict[str, dict[str, Any]] = {}
        for row, node in ((row, node) for row, one in enumerate(leading) for node in one.chain):
            name = _text(re.sub("^streaming", "", str(node.get("from_pass"))))
            bar = bars.setdefault(name, {"name": name, "type": "bar", "orientation": "h", "x": [], "y": []})
            bar["x"].append(read(node))
            bar["y"].append(row)
        if any(any(bar["x"]) for bar in bars.values()):
            axis = {**ticks, "autorange": "reversed", "automargin": True}
            found.append(_chart(title, list(bars.values()), barmode=mode, yaxis=axis))
    return found


def trends(choice: Choice) -> list[Chart]:
    series: dict[str, list[Candidate]] = {one.label: [] for one in _leading(choice)}
    for one in choice.group.history:
        series.get(one.label, []).append(one)
    if all(len(runs) < 2 for runs in series.values()):
        return []
    found = []
    for name in (*choice.group.axes.values(), MEMORY):
        data = [
            {"name": _text(label), "x": list(map(date_of, runs)), "y": [_value(one, name) for one in runs]}
            | {"mode": "lines+markers"}
            for label, members in series.items()
            for runs in [[one for one in members if name in one.figures]]
        ]
        if any(line["y"] for line in data):
            found.append(_chart(f"{_text(title_of(name))} by run", data, yaxis=_axis(name), xaxis={"type": "date"}))
    return found
