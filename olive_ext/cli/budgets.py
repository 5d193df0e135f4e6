"""The parameters of `select` and `report`, and the question that they ask."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from olive_ext.common.process import fast_imports
from olive_ext.errors import OliveExtError
from olive_ext.olive_integration.hook import TYPE_CHECKING

if TYPE_CHECKING:
    from olive_ext.selection.budget import Limits
    from olive_ext.selection.groups import Group
    from olive_ext.selection.obtaining import Asked


class Preference(StrEnum):
    quality = "quality"
    speed = "speed"
    size = "size"


Footprints = Annotated[list[Path] | None, typer.Argument(help="Footprint files or folders; 'footprints' if unset.")]
MaxSize = Annotated[str | None, typer.Option(help="The most disk, such as 130MiB.")]
BudgetMemory = Annotated[str | None, typer.Option(help="The most memory when running, such as 8GB.")]
MaxKl = Annotated[float | None, typer.Option(help="The most KL divergence from the source.")]
MinSpeed = Annotated[float | None, typer.Option(help="The least tokens a second when decoding.")]
Fit = Annotated[bool, typer.Option("--fit", help="Take the most memory from this machine's GPU or RAM.")]
BudgetContext = Annotated[int | None, typer.Option(min=1, help="Count memory for this many tokens; 4096 with --fit.")]
Prefer = Annotated[Preference | None, typer.Option(help="What decides among those that fit; quality if unset.")]
Goals = Annotated[str | None, typer.Option("--workflow", help="Also enforce the goals written in this workflow.")]
OnlySource = Annotated[str | None, typer.Option(help="Only this source model; 'any' compares across them.")]
OnlyMachine = Annotated[str | None, typer.Option(help="Only this machine's figures; 'any' compares across them.")]
OnlyProvider = Annotated[str | None, typer.Option(help="Only models for this provider; 'any' compares across them.")]


class Question(NamedTuple):
    groups: list[Group]
    limits: Limits
    asked: Asked


def _as_options(values: dict[str, Any]) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return [word for flag, value in flags.items() for word in ([flag] if value is True else [flag, str(value)])]


def question_of(paths: list[Path], budget: dict[str, Any], scope: dict[str, Any], workflow: str | None) -> Question:
    from pydantic import ValidationError

    from olive_ext.common.documents import describe_invalid
    from olive_ext.selection.budget import Budget, Limits
    from olive_ext.selection.groups import Scope, groups_of
    from olive_ext.selection.obtaining import Asked
    from olive_ext.selection.reading import read_footprints
    from olive_ext.workflow.file import find_workflow, read_workflow
    from olive_ext.workflow.goals import goals_in

    goals = goals_in(read_workflow(find_workflow(workflow))) if workflow else []
    if workflow and not goals:
        raise OliveExtError(f"{workflow} sets no goal for any metric of an evaluator that it uses.")
    try:
        limits = Limits(Budget(**budget), goals)
    except ValidationError as error:
        raise OliveExtError(f"Cannot honour {describe_invalid(error)}.") from None
    options = _as_options(budget | ({"workflow": workflow} if workflow else {}))
    asked = Asked([path.as_posix() for path in paths], options, Scope(**scope))
    with fast_imports():  # reading makes no garbage either
        return Question(groups_of(read_footprints(paths), asked.scope), limits, asked)


def question_from(given: dict[str, Any]) -> Any:
    names = "max_size", "max_memory", "max_kl", "min_speed", "fit", "context"
    budget = {name: given[name] for name in names if given[name] is not None and given[name] is not False}
    budget |= {"prefer": given["prefer"].value} if given["prefer"] else {}
    scope = {name: given[name] for name in ("source", "machine", "provider")}
    paths = given["footprints"] or [Path("footprints")]
    return question_of(paths, budget, scope, given["workflow"])
