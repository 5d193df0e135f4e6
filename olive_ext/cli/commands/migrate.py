"""Rewrites a stock workflow."""

from pathlib import Path
from typing import Annotated

import typer

from olive_ext.cli.tables import print_table
from olive_ext.common.console import say
from olive_ext.errors import OliveExtError


def migrate(
    workflow: Annotated[str, typer.Argument(metavar="WORKFLOW", help="A workflow of Olive's own passes.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new workflow file.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="Another model, in place of its own.")] = None,
) -> None:
    """Rewrite a workflow of Olive's own passes into streaming ones.

    Example: olive-ext migrate recipe.json -o streaming.json
    """
    from olive_ext.common.documents import read_settings
    from olive_ext.migration.workflow import migrate as migrated
    from olive_ext.workflow.file import find_workflow

    path, output = find_workflow(workflow), output.expanduser()
    if output.exists():
        what = "is the original" if output.samefile(path) else "exists already"
        raise OliveExtError(f"{output} {what}, and is left as it is. Choose another -o.")
    migration = migrated(read_settings(path), model)
    migration.save(output)
    for stock in migration.passes:
        say(f"{stock.name} ({stock.type}): {stock.fate}")
        if stock.fates:
            print_table(stock.fates, "  ")
    for note in migration.notes:
        say(note)
    say(f"Wrote {output}. Check it with `olive-ext preflight`, and build it with `olive run --config`.")
