"""Whether a new model is worse than the last accepted one."""

from collections.abc import Iterator, Mapping
from typing import Any

from olive_ext.nightly.jobs import Tolerance
from olive_ext.selection.figures import FIGURES, FIRST_TOKEN, KL, MEMORY, SIZE, SPEED, shown, title_of

Record = Mapping[str, Any]
STEADY, TIMED = (SIZE, KL), (SPEED, FIRST_TOKEN, MEMORY)
"""The first are the same on every machine; the others are only compared as measured on one."""
_NEGLIGIBLE = {KL: 1e-3, FIRST_TOKEN: 0.005}
_NOTICEABLE = 0.05


def _allowance(new: Record, old: Record, tolerance: Tolerance, name: str) -> float:
    """A timing is allowed the spread of both measurements on top of the tolerance."""
    share = {SIZE: tolerance.size, KL: tolerance.kl, MEMORY: tolerance.memory}.get(name, tolerance.speed)
    return float(share + sum(one.get("spread", {}).get(name, 0) for one in (new, old)))


def _is_worse(name: str, before: float, now: float, share: float) -> bool:
    larger, smaller = (before, now) if FIGURES[name].higher_is_better else (now, before)
    return larger > smaller * (1 + share) + _NEGLIGIBLE.get(name, 0)


def _change(name: str, before: float, now: float) -> str:
    return f"{title_of(name)} went from {shown(name, before)} to {shown(name, now)}"


def regressions(new: Record, old: Record, tolerance: Tolerance, names: tuple[str, ...]) -> Iterator[str]:
    for name in (name for name in names if name in old["figures"]):
        before, now = old["figures"][name], new["figures"].get(name)
        if now is None:
            yield f"{title_of(name)} can no longer be measured: {new.get('absent', {}).get(name)}"
            continue
        if name == KL and new.get("text") != old.get("text"):
            continue
        if _is_worse(name, before, now, share := _allowance(new, old, tolerance, name)):
            yield f"{_change(name, before, now)}, beyond {share:.0%}"


def excuses(new: Record, old: Record, tolerance: Tolerance, *, same_bytes: bool) -> Iterator[str]:
    """For a model without regressions: why each figure that looks worse is none."""
    for name in (name for name in (*STEADY, *TIMED) if name in old["figures"] and name in new["figures"]):
        before, now = old["figures"][name], new["figures"][name]
        if not _is_worse(name, before, now, _NOTICEABLE):
            continue
        retimed = [one["figures"][name] for one in new.get("retimed", ()) if name in one["figures"]]
        if name == KL and new.get("text") != old.get("text"):
            why = "but on another text"
        elif name in TIMED and same_bytes:
            why = "but it has the same bytes as the model before"
        elif len(retimed) == 2:
            why = f"but timed in turn it has {shown(name, retimed[0])} and the model before {shown(name, retimed[1])}"
        elif name in TIMED and new["machine"] != old["machine"]:
            why = "but on another machine, where the model before could not be timed"
        else:
            why = f"within the {_allowance(new, old, tolerance, name):.0%} that tolerance and noise allow"
        yield f"{_change(name, before, now)}, {why}"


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
