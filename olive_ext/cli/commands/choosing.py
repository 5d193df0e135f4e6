"""Commands that choose among built models."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.commands.shared import Json

app = typer.Typer()


class Preference(StrEnum):
    quality = "quality"
    speed = "speed"
    size = "size"


Footprints = Annotated[list[Path] | None, typer.Argument(help="Footprint files or folders; 'footprints' if unset.")]
MaxSize = Annotated[str | None, typer.Option(help="The most disk, such as 130MiB.")]
MaxMemory = Annotated[str | None, typer.Option(help="The most memory when running, such as 8GB.")]
MaxKl = Annotated[float | None, typer.Option(help="The most KL divergence from the source.")]
MinSpeed = Annotated[float | None, typer.Option(help="The least tokens a second when decoding.")]
Fit = Annotated[bool, typer.Option("--fit", help="Take the most memory from this machine's GPU or RAM.")]
Context = Annotated[int | None, typer.Option(min=1, help="Count memory for this many tokens; 4096 with --fit.")]
Prefer = Annotated[Preference, typer.Option(help="What decides among those that fit.")]
Goals = Annotated[str | None, typer.Option("--workflow", help="Also enforce the goals written in this workflow.")]
Source = Annotated[str | None, typer.Option(help="Only this source model; 'any' compares across them.")]
Machine = Annotated[str | None, typer.Option(help="Only this machine's figures; 'any' compares across them.")]
Provider = Annotated[str | None, typer.Option(help="Only models for this provider; 'any' compares across them.")]


def _question(given: dict[str, Any]) -> Any:
    from olive_ext.cli.select import question_of

    budget = {name: given[name] for name in ("max_size", "max_memory", "max_kl", "min_speed", "fit", "context")}
    scope = {name: given[name] for name in ("source", "machine", "provider")}
    paths = given["footprints"] or [Path("footprints")]
    return question_of(paths, budget | {"prefer": given["prefer"].value}, scope, given["workflow"])


@app.command()
def select(
    footprints: Footprints = None,
    max_size: MaxSize = None,
    max_memory: MaxMemory = None,
    max_kl: MaxKl = None,
    min_speed: MinSpeed = None,
    fit: Fit = False,
    context: Context = None,
    prefer: Prefer = Preference.quality,
    workflow: Goals = None,
    source: Source = None,
    machine: Machine = None,
    provider: Provider = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Copy the pick into this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Pick the best built model that fits a budget.

    Example: olive-ext select footprints --max-size 130MiB -o best
    """
    from olive_ext.cli.select import show_selection

    show_selection(_question(locals()), output, as_json=as_json)


@app.command()
def report(
    footprints: Footprints = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    max_size: MaxSize = None,
    max_memory: MaxMemory = None,
    max_kl: MaxKl = None,
    min_speed: MinSpeed = None,
    fit: Fit = False,
    context: Context = None,
    prefer: Prefer = Preference.quality,
    workflow: Goals = None,
    source: Source = None,
    machine: Machine = None,
    provider: Provider = None,
) -> None:
    """Write an offline page of frontiers, costs and trends.

    Example: olive-ext report footprints -o report.html
    """
    from olive_ext.cli.select import write_report

    write_report(_question(locals()), output)


@app.command()
def nightly(
    jobs: Annotated[Path, typer.Argument(metavar="JOBS.json", help="The models, the workflows and their limits.")],
    scheduler: Annotated[str | None, typer.Option(help="A dask.distributed scheduler to run the jobs on.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this job. May be repeated.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Also run the jobs that are unchanged.")] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Promote a model even if it is worse than the last.")
    ] = False,
) -> None:
    """Build, measure and promote many models, unattended.

    Example: olive-ext nightly jobs.json
    """
    from olive_ext.nightly.night import run_night

    run_night(jobs, scheduler, only or (), force=force, accept=accept)
