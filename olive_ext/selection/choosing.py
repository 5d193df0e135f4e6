"""The Pareto frontier of a group, and the pick within a budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.selection.budget import Limits, Miss, absence, at_context
from olive_ext.selection.candidates import Candidate
from olive_ext.selection.figures import MEMORY, title_of
from olive_ext.selection.files import intact_copy, is_there
from olive_ext.selection.groups import Group

_BLOCK = 512
_UNUSABLE = 1e12
"""The ratio of a miss that no other budget would mend."""


def undominated(scores: np.ndarray) -> np.ndarray:
    """Which rows no other row matches in every column and beats in one. Higher is better."""
    distinct, of_row = np.unique(scores, axis=0, return_inverse=True)
    columns = distinct[::-1].T.copy()  # in this order, only an earlier row can beat a later one
    kept = np.ones(len(distinct), bool)
    for start in range(0, len(distinct), _BLOCK):
        stop = min(start + _BLOCK, len(distinct))
        rivals = np.flatnonzero(kept[:stop])
        beaten = rivals < np.arange(start, stop)[:, None]
        for column in columns[1:]:
            beaten &= column[rivals] >= column[start:stop, None]
        kept[start:stop] = ~beaten.any(1)
    return kept[::-1][of_row.reshape(-1)]


def _scores(candidates: Sequence[Candidate], names: Sequence[str]) -> np.ndarray:
    """An absent figure counts as the worst."""
    rows = [
        [(1 if c.higher_is_better(n) else -1) * c.figures[n] if n in c.figures else -np.inf for n in names]
        for c in candidates
    ]
    return np.array(rows, np.float64).reshape(len(candidates), len(names))


@dataclass
class Choice:
    group: Group
    ranked: list[Candidate]
    """The best first, by the preferred figure; those that failed come last."""
    frontier: set[int] = field(default_factory=set)
    """Places in `ranked`."""
    misses: dict[int, list[Miss]] = field(default_factory=dict)
    pick: Candidate | None = None
    path: Path | None = None
    reason: str = ""

    def leading(self, places: Iterable[int], count: int) -> list[int]:
        """Those worth showing when not all can be: the pick, then the frontier, then the rest by rank."""
        return sorted(places, key=lambda p: (self.ranked[p] is not self.pick, p not in self.frontier))[:count]

    def status(self, place: int) -> str:
        candidate = self.ranked[place]
        if candidate.failure:
            return f"failed: {candidate.failure}"
        return "picked" if candidate is self.pick else "; ".join(miss.reason for miss in self.misses[place])


def _nearest_miss(choice: Choice, limits: Limits) -> str:
    if not choice.misses:
        return f"Every candidate failed. The last: {choice.ranked[-1].failure}"
    preferred = choice.group.axes[limits.budget.prefer]
    if not any(preferred in one.figures for one in choice.ranked):
        why = absence(choice.ranked[0], preferred).reason
        return (
            f"No candidate can be ranked by {limits.budget.prefer}: for '{choice.ranked[0].label}', {why}. "
            "A search such as llama_v2_search measures its candidates; --prefer size needs no measuring."
        )
    place = min(choice.misses, key=lambda place: sorted((miss.ratio for miss in choice.misses[place]), reverse=True))
    label = choice.ranked[place].label
    return f"Nothing fits ({limits.describe()}). The nearest miss is '{label}': {choice.status(place)}."


def choose(group: Group, limits: Limits) -> Choice:
    budget, preferred = limits.budget, group.axes[limits.budget.prefer]
    working = [one for one in group.candidates if not one.failure]
    for one in working if budget.fit or budget.context else ():
        at_context(one, budget.context)
    scores = _scores(working, list(dict.fromkeys((preferred, *group.axes.values(), MEMORY))))
    order = np.lexsort(-scores.T[::-1])
    choice = Choice(group, [*(working[index] for index in order), *(one for one in group.candidates if one.failure)])
    fitting = 0
    for place, one in enumerate(choice.ranked[: len(working)]):
        misses = choice.misses[place] = list(limits.misses(one))
        if preferred not in one.figures and absence(one, preferred) not in misses:
            misses.append(absence(one, preferred))
        if not is_there(one):
            misses.append(Miss(_UNUSABLE, "its files are gone"))
        elif not misses and choice.pick is None:
            try:
                choice.path, choice.pick = intact_copy(one), one
            except OliveExtError as fault:
                misses.append(Miss(_UNUSABLE, str(fault)))
        fitting += not misses
    # A model that is gone must not push a real one off the frontier, unless all are gone.
    real = [place for place, misses in choice.misses.items() if all(miss.ratio != _UNUSABLE for miss in misses)]
    real = real or list(choice.misses)
    choice.frontier = {place for place, kept in zip(real, undominated(scores[order][real]), strict=True) if kept}
    if choice.pick is None:
        choice.reason = _nearest_miss(choice, limits)
    else:
        best = "highest" if choice.pick.higher_is_better(preferred) else "lowest"
        choice.reason = (
            f"Picked '{choice.pick.label}': it has the {best} {title_of(preferred)}, {choice.pick.show(preferred)}, "
            f"of the {fitting} that fit{'s' * (fitting == 1)} ({limits.describe()})."
        )
    return choice
