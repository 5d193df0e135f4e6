"""The report's charts, as plotly's JSON. The page names their points, since only it knows the room that there is."""

import html
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from olive_ext.common.units import MIB
from olive_ext.selection.candidates import Candidate
from olive_ext.selection.choosing import Choice
from olive_ext.selection.figures import KL, MEMORY, SIZE, SPEED, shown, title_of

Chart = dict[str, Any]
COLOURS = ("#d9480f", "#1971c2", "#2b8a3e", "#9c36b5", "#b08900", "#0c8599", "#c2255c", "#495057")
MARKS = {"pick": COLOURS[0], "frontier": COLOURS[1], "others": "#868e96"}
_BUDGET = "#c92a2a"
_MOST_NAMES = 12
MOST_SHOWN = 10_000
"""Rows of a table, and points of one kind in a chart. More would stall a browser."""
_LEAST_KL = 1e-3
"""An unquantized model's KL is zero, which a logarithmic axis lacks."""
_MARGIN = 0.12


def _text(words: str) -> str:
    """plotly reads tags in its labels."""
    return html.escape(words, quote=False)


def date_of(candidate: Candidate) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(candidate.run.time))


def _plotted(name: str, value: float) -> float:
    return value / MIB if name in (SIZE, MEMORY) else max(value, _LEAST_KL) if name == KL else value


def _values(candidates: Iterable[Candidate], name: str) -> list[float]:
    return [_plotted(name, one.figures[name]) for one in candidates]


def _axis(name: str, values: Sequence[float], *, higher_is_better: bool) -> dict[str, Any]:
    """Logarithmic where the values lie far apart, so that one outlier does not crowd the rest into a corner."""
    low, high = min(values), max(values)
    title = (
        f"{title_of(name)}{', MiB' * (name in (SIZE, MEMORY))} ({'higher' if higher_is_better else 'lower'} is better)"
    )
    axis: dict[str, Any] = {"title": {"text": _text(title)}, "fixedrange": True, "zeroline": False, "type": "linear"}
    if low > 0 and high > 4 * low:
        low, high = math.log10(low), math.log10(high)
        powers, digits = range(math.floor(low), math.ceil(high) + 1), (1,) if high - low > 3 else (1, 2, 5)
        ticks = [float(f"{digit}e{power}") for power in powers for digit in digits]
        texts = [f"{'≤' * (name == KL and tick == _LEAST_KL)}{tick:g}" for tick in ticks]
        axis |= {"type": "log", "tickvals": ticks, "ticktext": texts}
    margin = max(high - low, abs(high) / 10) * _MARGIN or 1
    return axis | {"range": [low - margin, high + margin]}


def _budget(letter: str, axis: dict[str, Any], name: str, limit: float) -> Iterator[dict[str, Any]]:
    """A line at the limit, and a shade beyond it."""
    across = "y" if letter == "x" else "x"
    at, end = _plotted(name, limit), axis["range"][name != SPEED]
    shared = {f"{across}ref": "paper", f"{across}0": 0, f"{across}1": 1, f"{letter}0": at, "layer": "below"}
    yield shared | {"type": "line", f"{letter}1": at, "line": {"color": _BUDGET, "width": 2, "dash": "dash"}}
    beyond = {f"{letter}1": 10**end if axis["type"] == "log" else end}
    yield shared | beyond | {"type": "rect", "fillcolor": _BUDGET, "opacity": 0.06, "line": {"width": 0}}


def _distinguishing(candidates: Sequence[Candidate], choice: Choice) -> list[str]:
    """Their names without the parts that all of them have."""
    parts = [choice.group.name_of(one).split(", ") for one in candidates]
    shared = set(parts[0]).intersection(*parts)
    return [", ".join([part for part in own if part not in shared] or own) for own in parts]


def _scatter(choice: Choice, x: str, y: str, bounds: dict[str, float]) -> Chart | None:
    ranked, name_of = choice.ranked, choice.group.name_of
    places = [place for place in choice.misses if x in ranked[place].figures and y in ranked[place].figures]
    if not places:
        return None

    def trace(name: str, among: Iterable[int], **marker: Any) -> dict[str, Any]:
        members = [ranked[place] for place in among]
        members = members[:: math.ceil(len(members) / MOST_SHOWN) or 1]
        hints = [f"{_text(name_of(one))}<br>{one.show(x)}, {one.show(y)}" for one in members]
        marker["color"] = MARKS[name]
        points = {"x": _values(members, x), "y": _values(members, y)}
        return {"name": name, **points, "hovertext": hints, "hoverinfo": "text", "mode": "markers", "marker": marker}

    best = [place for place in places if ranked[place] is choice.best]
    data = [
        trace("others", (place for place in places if place not in choice.frontier), size=8),
        trace("frontier", (place for place in places if place in choice.frontier), size=9),
        trace("pick", best, size=19, symbol="circle-open", line={"width": 3}),
    ]
    layout: dict[str, Any] = {"shapes": []}
    limits = []
    for letter, name in (("x", x), ("y", y)):
        values = _values((ranked[place] for place in places), name)
        values += [_plotted(name, bounds[name])] if name in bounds else []
        axis = layout[f"{letter}axis"] = _axis(name, values, higher_is_better=ranked[places[0]].higher_is_better(name))
        if name in bounds:
            layout["shapes"] += _budget(letter, axis, name, bounds[name])
            limits.append(f"{title_of(name)} at {'least' if name == SPEED else 'most'} {shown(name, bounds[name])}")
    named = choice.leading(places, _MOST_NAMES)
    names = [
        {"number": place + 1, "name": name, "best": place in best}
        | {"x": _plotted(x, one.figures[x]), "y": _plotted(y, one.figures[y])}
        for place, name in zip(named, _distinguishing([ranked[place] for place in named], choice), strict=True)
        for one in [ranked[place]]
    ]
    title = f"{title_of(y)} against {title_of(x)}"
    return {"title": title, "budget": ", ".join(limits), "data": data, "layout": layout, "names": names}


def trade_offs(choice: Choice) -> list[Chart]:
    """Every figure that the budget limits is on one of them."""
    quality, speed, size = choice.group.axes.values()
    present = {name for one in choice.ranked for name in one.figures}
    bounds = choice.limits.bounds(choice.best or choice.ranked[0]) if choice.misses else {}
    if quality in present and choice.group.ranks_quality:
        y, others = quality, [size, speed]
    else:
        y, others = speed if speed in present else MEMORY, [size]
    others += [name for name in bounds if name not in (y, *others)]
    return [chart for x in others if (chart := _scatter(choice, x, y, bounds))]


def leading(choice: Choice) -> list[Candidate]:
    return [choice.ranked[place] for place in choice.leading(choice.misses, len(COLOURS))]


def _series(choice: Choice) -> list[list[Candidate]]:
    """Each leading candidate's builds. Those of one run that share a name are told apart by their order."""
    seen: Counter[tuple[Path, str]] = Counter()
    builds: dict[tuple[str, int], list[Candidate]] = {}
    series_of = {}
    for one in choice.group.history:
        name = choice.group.name_of(one)
        series = series_of[id(one)] = builds.setdefault((name, seen[one.run.file, name]), [])
        series.append(one)
        seen[one.run.file, name] += 1
    return list({id(series): series for series in (series_of[id(one)] for one in leading(choice))}.values())


def trends(choice: Choice) -> tuple[list[Chart], dict[str, str]]:
    """With the name of each colour. A line needs two runs that measured its figure, and some figure must have moved."""
    found: list[Chart] = []
    series, legend = _series(choice), dict[str, str]()
    for name in (*choice.group.axes.values(), MEMORY):
        measured = ([one for one in builds if name in one.figures and not one.failure] for builds in series)
        lines = [(colour, runs) for colour, runs in zip(COLOURS, measured, strict=False) if len(runs) > 1]
        data = [
            {"name": _text(choice.group.name_of(runs[0])), "x": list(map(date_of, runs)), "y": _values(runs, name)}
            | {"mode": "lines+markers", "line": {"color": colour}, "hoverlabel": {"namelength": -1}}
            for colour, runs in lines
        ]
        if lines:
            values = [value for _, runs in lines for value in _values(runs, name)]
            axis = _axis(name, values, higher_is_better=lines[0][1][0].higher_is_better(name))
            layout = {"yaxis": axis, "xaxis": {"type": "date", "fixedrange": True, "nticks": 4, "tickangle": 0}}
            legend |= {colour: choice.group.name_of(runs[0]) for colour, runs in lines}
            found.append({"title": f"{title_of(name)} by run", "data": data, "layout": layout})
    moved = any(len(set(line["y"])) > 1 for chart in found for line in chart["data"])
    return (found, legend) if moved else ([], {})
