"""Writes the report."""

from pathlib import Path
from typing import Annotated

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
from olive_ext.common.console import say


def write_report(question: Question, output: Path) -> None:
    from olive_ext.selection.choosing import choose
    from olive_ext.selection.report import save_report

    save_report([choose(group, question.limits) for group in question.groups], question.asked, output)
    say(f"Report: {output.absolute()}")


def report(
    footprints: Footprints = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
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
) -> None:
    """Write an offline page with the trade-off, the pick and trends.

    Example: olive-ext report footprints -o report.html
    """
    write_report(question_from(locals()), output)
