"""The goals that a workflow sets for its metrics, as limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from olive_ext.errors import OliveExtError, nearest

# Each relative kind: whether it moves the limit toward better, and whether its value is in percent.
_RELATIVE = {
    "max-degradation": (-1, False),
    "min-improvement": (1, False),
    "percent-max-degradation": (-1, True),
    "percent-min-improvement": (1, True),
}


@dataclass(frozen=True)
class Goal:
    metric: str
    kind: str
    value: float

    @property
    def is_relative(self) -> bool:
        return self.kind in _RELATIVE

    def limit(self, baseline: float, *, higher_is_better: bool) -> float:
        """`baseline` is the input model's figure, which a threshold does not use."""
        if not self.is_relative:
            return self.value
        sign, in_percent = _RELATIVE[self.kind]
        return baseline + sign * (1 if higher_is_better else -1) * self.value * (baseline / 100 if in_percent else 1)


def evaluators_in(document: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Those that the workflow uses."""
    settings = {**(document.get("engine") or {}), **document}
    entries = (entry if isinstance(entry, list) else [entry] for entry in (settings.get("passes") or {}).values())
    for holder in (settings, *(choice for choices in entries for choice in choices)):
        chosen = holder.get("evaluator")
        chosen = (settings.get("evaluators") or {}).get(chosen) if isinstance(chosen, str) else chosen
        if isinstance(chosen, dict):
            yield chosen


def goals_in(document: Mapping[str, Any]) -> list[Goal]:
    try:
        goals = [
            Goal(f"{metric['name']}-{measure['name']}", measure["goal"]["type"], float(measure["goal"]["value"]))
            for evaluator in evaluators_in(document)
            for metric in evaluator.get("metrics") or ()
            for measure in metric.get("sub_types") or ()
            if measure.get("goal")
        ]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise OliveExtError(f"Each goal needs a named metric, a 'type' and a number as 'value' ({error!r}).") from None
    for goal in goals:
        if goal.kind != "threshold" and not goal.is_relative:
            raise OliveExtError(
                f"There is no goal of type '{goal.kind}'.{nearest(goal.kind, ['threshold', *_RELATIVE])}"
            )
    return goals
