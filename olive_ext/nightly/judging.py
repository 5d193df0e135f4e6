"""Whether a new model is worse than the last accepted one."""

from collections.abc import Iterator, Mapping
from typing import Any

from olive_ext.nightly.jobs import Tolerance
from olive_ext.selection.figures import FIGURES, FIRST_TOKEN, KL, MEMORY, SIZE, SPEED, shown, title_of

Record = Mapping[str, Any]
STEADY, TIMED = (SIZE, KL), (SPEED, FIRST_TOKEN, MEMORY)
"""The first are the same on every machine; the others are only compared as measured on one."""
_NEGLIGIBLE = {KL: 1e-3, FIRST_TOKEN: 0.005}


def regressions(new: Record, old: Record, tolerance: Tolerance, names: tuple[str, ...]) -> Iterator[str]:
    """A timing is allowed the spread of both measurements on top of the tolerance."""
    shares = {SIZE: tolerance.size, KL: tolerance.kl, MEMORY: tolerance.memory}
    for name in (name for name in names if name in old["figures"]):
        before, now = old["figures"][name], new["figures"].get(name)
        if now is None:
            yield f"{title_of(name)} can no longer be measured: {new.get('absent', {}).get(name)}"
            continue
        if name == KL and new.get("text") != old.get("text"):
            continue
        share = shares.get(name, tolerance.speed) + sum(one.get("spread", {}).get(name, 0) for one in (new, old))
        larger, smaller = (before, now) if FIGURES[name].higher_is_better else (now, before)
        if larger > smaller * (1 + share) + _NEGLIGIBLE.get(name, 0):
            yield f"{title_of(name)} went from {shown(name, before)} to {shown(name, now)}, beyond {share:.0%}"


def best_of(timings: list[Record]) -> dict[str, Any]:
    """Other work only ever slows a measurement down."""
    figures = {
        name: (max if FIGURES[name].higher_is_better else min)(timing["figures"][name] for timing in timings)
        for name in TIMED
        if name in timings[0]["figures"]
    }
    return {
        "figures": figures,
        "spread": {name: min(t["spread"][name] for t in timings) for name in timings[0]["spread"]},
    }
