"""Olive's footprint and goals, changed so that a goal is never passed over."""

from collections.abc import Mapping
from typing import Any

from olive.engine.footprint import Footprint

from olive_ext.workflow.goals import evaluators_in


def rank_every_goal(document: Mapping[str, Any]) -> None:
    """Olive ignores the goal of a measure that has no priority."""
    for evaluator in evaluators_in(document):
        measures = [one for metric in evaluator.get("metrics") or () for one in metric.get("sub_types") or ()]
        for one in measures:
            if one.get("goal") and one.get("priority", -1) <= 0:
                one["priority"] = 1 + sum(other.get("priority", -1) > 0 for other in measures)


class StrictFootprint(Footprint):
    """A model that lacks a figure does not meet a goal for it, and cannot be ranked by it."""

    def _resolve_metrics(self) -> None:
        super()._resolve_metrics()
        for node in self.nodes.values():
            if node.metrics and any(name not in node.metrics.value.root for name in self.objective_dict):
                node.metrics.if_goals_met = False
