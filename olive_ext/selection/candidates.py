"""A model that some run built, with its figures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from olive_ext.selection.figures import FIGURES, shown


@dataclass(frozen=True, slots=True)
class Run:
    file: Path
    source: str
    version: str
    """Of the source: its revision on the Hub, or a digest of its files' stamps."""
    machine: str
    machine_description: str
    provider: str | None
    time: float
    baseline: dict[str, float]
    """The input model's metrics."""
    workflow: str | None
    model: str | None
    adapter: str | None
    """These three are what `olive-ext run` takes to repeat it."""

    @property
    def original(self) -> tuple[str, str]:
        """What its candidates' KL is measured from."""
        return self.source, self.version


class Copy(NamedTuple):
    path: str
    content: str | None
    """A digest of its manifest, where one was recorded."""


class PassCost(NamedTuple):
    name: str
    seconds: float
    peak: int | None


class Metric(NamedTuple):
    value: float
    priority: int
    higher_is_better: bool


@dataclass(slots=True)
class Candidate:
    """It holds only what choosing and reporting need of its nodes, since there may be 100,000."""

    id: str
    run: Run
    label: str
    passes: tuple[PassCost, ...]
    end_time: float | None
    figures: dict[str, float]
    metrics: dict[str, Metric]
    record: dict[str, Any]
    """Of our part of its node, what the other fields lack."""
    copies: list[Copy]
    meets_goals: bool
    estimates: list[str] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        return self.record.get("failure")

    def higher_is_better(self, name: str) -> bool:
        return FIGURES[name].higher_is_better if name in FIGURES else self.metrics[name].higher_is_better

    def show(self, name: str) -> str:
        """A tilde marks an estimate, and a dash an absent figure."""
        if name not in self.figures:
            return "-"
        return ("~" if name in self.estimates else "") + shown(name, self.figures[name])
