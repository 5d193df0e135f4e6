"""What a user can afford, and by how much a candidate misses it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from olive_ext.common.documents import Size
from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import USUAL_CONTEXT, MemoryProfile
from olive_ext.hardware.devices import Device, gpus_for, with_gpu
from olive_ext.hardware.machine import Supply
from olive_ext.providers.table import CPU, Provider, find_provider
from olive_ext.selection.candidates import Candidate
from olive_ext.selection.figures import KL, MEMORY, SIZE, SPEED, shown, title_of
from olive_ext.workflow.goals import Goal

Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Budget(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_size: Size | None = None
    max_memory: Size | None = None
    max_kl: Limit | None = None
    min_speed: Limit | None = None
    fit: bool = False
    context: Annotated[int, Field(ge=1)] | None = None
    prefer: Literal["quality", "speed", "size"] = "quality"


class Miss(NamedTuple):
    ratio: float
    """How many times over the limit it is; infinite where the figure is absent."""
    reason: str


def _provider(candidate: Candidate) -> Provider:
    return find_provider(candidate.run.provider) or CPU


def _supply(provider: Provider) -> Supply:
    if provider.is_gpu and not gpus_for(provider):
        raise OliveExtError(
            f"--fit finds no GPU for {provider.title} on this machine. State its memory with --max-memory."
        )
    return with_gpu(Device(provider)).supply()


def at_context(candidate: Candidate, context: int | None) -> None:
    """Turns its memory into an estimate for that many tokens, or makes it absent."""
    measured, record = candidate.figures.pop(MEMORY, 0), candidate.record
    if stored := record.get("memory") or record.get("needs"):
        lengths = context or min(record["context"], USUAL_CONTEXT), record["timed_context"]
        at_length, at_timing = (MemoryProfile(**stored).estimate(_provider(candidate), n).total for n in lengths)
        candidate.figures[MEMORY] = at_length + max(measured - at_timing, 0)
        candidate.estimates = [MEMORY]


def absence(candidate: Candidate, name: str) -> Miss:
    why = candidate.record.get("absent", {}).get(name, "").rstrip(".")
    return Miss(math.inf, f"its {title_of(name)} was not measured{f' ({why})' if why else ''}")


def _compare(candidate: Candidate, name: str, value: float | None, limit: float, *, least: bool) -> Iterator[Miss]:
    if value is None:
        yield absence(candidate, name)
    elif value < limit if least else value > limit:
        high, low = (limit, value) if least else (value, limit)
        figure = candidate.show(name) if name in candidate.figures else shown(name, value)
        reason = f"{title_of(name)} {figure} is {'under' if least else 'over'} {shown(name, limit)}"
        yield Miss(high / low if low > 0 else 1e9, reason)


@dataclass
class Limits:
    budget: Budget
    goals: Sequence[Goal] = ()
    supplies: dict[Provider, Supply] = field(default_factory=dict)

    def bounds(self, candidate: Candidate) -> dict[str, float]:
        """The limit of each figure that has one: the least speed, and the most of the others."""
        budget, memory = self.budget, self.budget.max_memory
        if budget.fit:
            if (provider := _provider(candidate)) not in self.supplies:
                self.supplies[provider] = _supply(provider)
            memory = min(self.supplies[provider].bytes, memory or self.supplies[provider].bytes)
        stated = {SIZE: budget.max_size, MEMORY: memory, KL: budget.max_kl, SPEED: budget.min_speed}
        return {name: limit for name, limit in stated.items() if limit is not None}

    def misses(self, candidate: Candidate) -> Iterator[Miss]:
        budget = self.budget
        for name, limit in self.bounds(candidate).items():
            yield from _compare(candidate, name, candidate.figures.get(name), limit, least=name == SPEED)
        if budget.context and budget.context > candidate.record.get("context", budget.context):
            yield Miss(budget.context / candidate.record["context"], f"its context is {candidate.record['context']}")
        for goal in self.goals:
            entry, baseline = candidate.metrics.get(goal.metric), candidate.run.baseline.get(goal.metric)
            if goal.is_relative and baseline is None:
                yield Miss(math.inf, f"the input model's {goal.metric}, on which a goal rests, was not measured")
                continue
            higher = bool(entry and entry.higher_is_better)
            limit = goal.limit(baseline or 0, higher_is_better=higher)
            yield from _compare(candidate, goal.metric, entry.value if entry else None, limit, least=higher)
        if not candidate.meets_goals:
            yield Miss(1, "it misses its workflow's goals")

    def describe(self) -> str:
        budget = self.budget
        stated = ((SIZE, budget.max_size), (MEMORY, budget.max_memory), (KL, budget.max_kl), (SPEED, budget.min_speed))
        parts = [
            f"{title_of(name)} at {'least' if name == SPEED else 'most'} {shown(name, limit)}"
            for name, limit in stated
            if limit is not None
        ]
        parts += [f"the {shown(MEMORY, supply.bytes)} of {supply.name}" for supply in self.supplies.values()]
        parts += [f"a context of {budget.context} tokens"] if budget.context else []
        return ", ".join([*parts, *(["the workflow's goals"] if self.goals else [])]) or "no limit"
