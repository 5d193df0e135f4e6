"""Runs a night's jobs."""

from pathlib import Path
from typing import Annotated

import typer


def nightly(
    jobs: Annotated[Path, typer.Argument(metavar="JOBS.json", help="The models, the workflows and their limits.")],
    scheduler: Annotated[str | None, typer.Option(help="A dask.distributed scheduler to run the jobs on.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this job. May be repeated.")] = None,
    provider: Annotated[str | None, typer.Option(help="Run only the jobs that build for this provider.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Also run the jobs that are unchanged.")] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Promote a model even if it is worse than the last.")
    ] = False,
) -> None:
    """Build, measure and promote many models, unattended.

    Example: olive-ext nightly jobs.json
    """
    from olive_ext.nightly.night import run_night

    run_night(jobs, scheduler, only or (), provider, force=force, accept=accept)
