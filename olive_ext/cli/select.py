"""Prints a selection, and writes the report."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.documents import describe_invalid
from olive_ext.common.imports import fast_imports
from olive_ext.errors import OliveExtError
from olive_ext.selection.budget import Budget, Limits
from olive_ext.selection.choosing import Choice, choose
from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SIZE, title_of
from olive_ext.selection.groups import Group, Scope, groups_of, only_group
from olive_ext.selection.reading import read_footprints
from olive_ext.workflow.file import find_workflow, read_workflow
from olive_ext.workflow.goals import goals_in

_MOST_ROWS = 30


class Question(NamedTuple):
    groups: list[Group]
    limits: Limits
    scope: Scope


def question_of(paths: list[Path], budget: dict[str, Any], scope: dict[str, Any], workflow: str | None) -> Question:
    goals = goals_in(read_workflow(find_workflow(workflow))) if workflow else []
    if workflow and not goals:
        raise OliveExtError(f"{workflow} sets no goal for any metric of an evaluator that it uses.")
    try:
        limits = Limits(Budget(**budget), goals)
    except ValidationError as error:
        raise OliveExtError(f"Cannot honour {describe_invalid(error)}.") from None
    with fast_imports():  # reading makes no garbage either
        return Question(groups_of(read_footprints(paths), Scope(**scope)), limits, Scope(**scope))


def _as_json(choice: Choice, output: Path | None) -> dict[str, Any]:
    entries = [
        {
            "id": one.id,
            "label": one.label,
            "footprint": str(one.run.file),
            "figures": one.figures,
            "estimates": one.estimates,
            "on_frontier": place in choice.frontier,
            "failure": one.failure,
            "misses": [miss.reason for miss in choice.misses.get(place, ())],
        }
        for place, one in enumerate(choice.ranked)
    ]
    picked = next((entry for entry, one in zip(entries, choice.ranked, strict=True) if one is choice.pick), None)
    run = choice.group.run
    return {
        "format": 1,
        **{key: getattr(run, key) for key in ("source", "version", "provider", "machine")},
        "pick": picked and picked | {"path": str(output or choice.path)},
        "reason": choice.reason,
        "notes": choice.group.notes,
        "candidates": entries,
    }


def _print(choice: Choice) -> None:
    group = choice.group
    say(group.title)
    names = [SIZE, MEMORY, group.axes["quality"], group.axes["speed"], FIRST_TOKEN]
    names = [name for name in names if any(name in one.figures for one in choice.ranked)]
    places = range(len(choice.ranked))
    rows = [
        ("*" if place in choice.frontier else "", one.label, *map(one.show, names), f"{choice.status(place):.160}")
        for place in sorted(choice.leading(places, _MOST_ROWS))
        for one in [choice.ranked[place]]
    ]
    print_table([("", "candidate", *map(title_of, names), ""), *rows])
    hidden = f" {len(places) - len(rows)} more are in --json." if len(places) > len(rows) else ""
    say(f"* on the Pareto frontier, ~ an estimate, - not measured.{hidden}")
    for note in group.notes:
        say(note)


def show_selection(question: Question, output: Path | None, *, as_json: bool) -> None:
    choice = choose(only_group(question.groups, question.limits.budget.prefer, question.scope), question.limits)
    if output and choice.pick and choice.path:
        with fast_imports():
            from olive_ext.selection.handover import hand_over

        with redirect_stdout(sys.stderr):
            hand_over(choice.pick, choice.path, output)
    print_json(_as_json(choice, output)) if as_json else _print(choice)
    if choice.pick is None:
        raise OliveExtError(choice.reason)
    if not as_json:
        say(choice.reason)
        say(f"Model: {output}" if output else f"It lies in {choice.path}; -o DIR copies it.")


def write_report(question: Question, output: Path) -> None:
    from olive_ext.selection.report import save_report

    save_report([choose(group, question.limits) for group in question.groups], output)
    say(f"Report: {output.absolute()}")
