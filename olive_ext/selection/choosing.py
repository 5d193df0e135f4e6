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
    limits: Limits
    prefer: str
    ranked: list[Candidate]
    """The best first, by the preferred figure; those that failed come last."""
    frontier: set[int] = field(default_factory=set)
    """Places in `ranked`."""
    misses: dict[int, list[Miss]] = field(default_factory=dict)
    pick: Candidate | None = None
    path: Path | None = None
    lost: Candidate | None = None
    """One that its figures would make the pick, but whose files are gone or changed."""
    reason: str = ""

    @property
    def best(self) -> Candidate | None:
        return self.pick or self.lost

    @property
    def merit(self) -> str:
        """What makes the best one the best."""
        assert self.best
        name = self.group.axes[self.prefer]
        count = sum(not misses if self.pick else self.fits(place) for place, misses in self.misses.items())
        extreme = "highest" if self.best.higher_is_better(name) else "lowest"
        return f"the {extreme} {title_of(name)}, {self.best.show(name)}, of the {count} that fit{'s' * (count == 1)}"

    @property
    def caveat(self) -> str:
        if self.lost is None:
            return ""
        fault = next(misses[0].reason for place, misses in self.misses.items() if self.ranked[place] is self.lost)
        subject = f"'{self.group.name_of(self.lost)}' would be better, and" if self.pick else "It"
        return f"{subject} needs a rebuild: {fault}."

    def leading(self, places: Iterable[int], count: int) -> list[int]:
        """Those worth showing when not all can be: the pick, then the frontier, then the rest by rank."""
        return sorted(places, key=lambda p: (self.ranked[p] is not self.best, p not in self.frontier))[:count]

    def status(self, place: int) -> str:
        candidate = self.ranked[place]
        if candidate.failure:
            return f"failed: {candidate.failure}"
        misses = "; ".join(miss.reason for miss in self.misses[place])
        if candidate is self.lost:
            return f"the best by its figures, needs a rebuild: {misses}"
        return "picked" if candidate is self.pick else misses

    def fits(self, place: int) -> bool:
        """By its figures, wherever its files are."""
        return place in self.misses and all(miss.ratio == _UNUSABLE for miss in self.misses[place])


def _nearest_miss(choice: Choice) -> str:
    if not choice.misses:
        return f"Every candidate failed. The last: {choice.ranked[-1].failure}"
    preferred = choice.group.axes[choice.prefer]
    if not any(preferred in one.figures for one in choice.ranked):
        why = absence(choice.ranked[0], preferred).reason
        return (
            f"No candidate can be ranked by {choice.prefer}: for '{choice.ranked[0].label}', {why}. "
            "A search such as llama_v2_search measures its candidates; --prefer size needs no measuring."
        )

    def distance(place: int) -> list[float]:
        return sorted((miss.ratio for miss in choice.misses[place] if miss.ratio != _UNUSABLE), reverse=True)

    place = min(choice.misses, key=distance)
    name = choice.group.name_of(choice.ranked[place])
    return f"Nothing fits ({choice.limits.describe()}). The nearest miss is '{name}': {choice.status(place)}."


def _reason(choice: Choice) -> str:
    if choice.best is None:
        return _nearest_miss(choice)
    opening, name = "Picked" if choice.pick else "The best by its figures is", choice.group.name_of(choice.best)
    return f"{opening} '{name}': it has {choice.merit} ({choice.limits.describe()}). {choice.caveat}".rstrip()


def _preference(group: Group, limits: Limits) -> str:
    if group.ranks_quality or limits.budget.prefer != "quality":
        return limits.budget.prefer
    if "prefer" in limits.budget.model_fields_set:
        raise OliveExtError(
            "Quality cannot rank models of different sources: each KL is from the model's own original. "
            "Choose one with --source, or use --prefer size or --prefer speed, perhaps with --max-kl."
        )
    return "size"


def _frontier(choice: Choice) -> set[int]:
    group, rivals = choice.group, dict[object, list[int]]()
    for place in choice.misses:
        rivals.setdefault(group.ranks_quality or choice.ranked[place].run.original, []).append(place)
    found = set()
    for places in rivals.values():
        # A model that is gone must not push a real one off the frontier, unless the answer is to rebuild.
        real = [place for place in places if all(miss.ratio != _UNUSABLE for miss in choice.misses[place])]
        real = real if real and (choice.pick or not choice.lost) else places
        scores = _scores([choice.ranked[place] for place in real], [*group.axes.values(), MEMORY])
        found |= {place for place, kept in zip(real, undominated(scores), strict=True) if kept}
    return found


def choose(group: Group, limits: Limits) -> Choice:
    budget, prefer = limits.budget, _preference(group, limits)
    preferred = group.axes[prefer]
    working = [one for one in group.candidates if not one.failure]
    for one in working if budget.fit or budget.context else ():
        at_context(one, budget.context)
    ties = (name for axis, name in group.axes.items() if axis != "quality" or group.ranks_quality)
    order = np.lexsort(-_scores(working, list(dict.fromkeys((preferred, *ties, MEMORY)))).T[::-1])
    ranked = [*(working[index] for index in order), *(one for one in group.candidates if one.failure)]
    choice = Choice(group, limits, prefer, ranked)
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
        if choice.best is None and choice.fits(place):
            choice.lost = one
    choice.frontier, choice.reason = _frontier(choice), _reason(choice)
    return choice
