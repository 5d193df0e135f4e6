"""Prints a selection, and copies its pick."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.budgets import (
    BudgetContext,
    BudgetMemory,
    Fit,
    Footprints,
    Goals,
    MaxKl,
    MaxSize,
    MinSpeed,
    OnlyMachine,
    OnlyProvider,
    OnlySource,
    Prefer,
    Question,
    question_from,
)
from olive_ext.cli.options import Json
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.process import fast_imports
from olive_ext.errors import OliveExtError
from olive_ext.olive_integration.hook import TYPE_CHECKING

if TYPE_CHECKING:
    from olive_ext.selection.candidates import Run
    from olive_ext.selection.choosing import Choice

_MOST_ROWS = 30


def _origin(run: Run) -> dict[str, Any]:
    return {key: getattr(run, key) for key in ("source", "version", "provider", "machine")}


def _as_json(choice: Choice, output: Path | None) -> dict[str, Any]:
    entries = [
        {
            "id": one.id,
            "label": one.label,
            **_origin(one.run),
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
    return {
        "format": 1,
        **_origin(choice.pick.run if choice.pick else choice.group.run),
        "pick": picked and picked | {"path": str(output or choice.path)},
        "reason": choice.reason,
        "notes": choice.group.notes,
        "candidates": entries,
    }


def _print(choice: Choice) -> None:
    from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SIZE, title_of

    group = choice.group
    say(group.title)
    names = [SIZE, MEMORY, group.axes["quality"], group.axes["speed"], FIRST_TOKEN]
    names = [name for name in names if any(name in one.figures for one in choice.ranked)]
    places = range(len(choice.ranked))
    rows = [
        (
            "*" if place in choice.frontier else "",
            *group.origin(one),
            one.label,
            *map(one.show, names),
            f"{choice.status(place):.160}",
        )
        for place in sorted(choice.leading(places, _MOST_ROWS))
        for one in [choice.ranked[place]]
    ]
    print_table([("", *group.varied, "candidate", *map(title_of, names), ""), *rows])
    hidden = f" {len(places) - len(rows)} more are in --json." if len(places) > len(rows) else ""
    say(f"* on the Pareto frontier, ~ an estimate, - not measured.{hidden}")
    for note in group.notes:
        say(note)


def show_selection(question: Question, output: Path | None, *, as_json: bool) -> None:
    from olive_ext.selection.choosing import choose
    from olive_ext.selection.groups import only_group
    from olive_ext.selection.obtaining import rebuild_command

    choice = choose(only_group(question.groups, question.limits.budget.prefer, question.asked.scope), question.limits)
    if output and choice.pick and choice.path:
        with fast_imports():
            from olive_ext.selection.handover import hand_over

        with redirect_stdout(sys.stderr):
            hand_over(choice.pick, choice.path, output)
    print_json(_as_json(choice, output)) if as_json else _print(choice)
    if choice.pick is None:
        rebuild = rebuild_command(choice)
        raise OliveExtError(choice.reason + (f" Run `{rebuild}`, and select again." if rebuild else ""))
    if not as_json:
        say(choice.reason)
        say(f"Model: {output}" if output else f"It lies in {choice.path}; -o DIR copies it.")


def select(
    footprints: Footprints = None,
    max_size: MaxSize = None,
    max_memory: BudgetMemory = None,
    max_kl: MaxKl = None,
    min_speed: MinSpeed = None,
    fit: Fit = False,
    context: BudgetContext = None,
    prefer: Prefer = None,
    workflow: Goals = None,
    source: OnlySource = None,
    machine: OnlyMachine = None,
    provider: OnlyProvider = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Copy the pick into this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Pick the best built model that fits a budget.

    Example: olive-ext select footprints --max-size 130MiB -o best
    """
    show_selection(question_from(locals()), output, as_json=as_json)
