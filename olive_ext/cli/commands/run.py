"""Runs a workflow."""

from typing import Annotated

import typer

from olive_ext.cli.options import (
    Adapter,
    ConfigPath,
    MaxMemory,
    ModelPath,
    Output,
    Split,
    Task,
    WorkflowName,
    overrides_of,
    workflow_of,
)

Checkpoint = Annotated[
    str | None, typer.Option(help="keep or stream a checkpoint on the Hub. By default, auto: by the free disk.")
]


def run(
    workflow: WorkflowName = None,
    config: ConfigPath = None,
    model: ModelPath = None,
    output: Output = None,
    adapter: Adapter = None,
    task: Task = None,
    max_memory: MaxMemory = None,
    split: Split = None,
    checkpoint: Checkpoint = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of a failure.")] = False,
) -> None:
    """Run a workflow.

    Example: olive-ext run llama_v2_dml -m HuggingFaceTB/SmolLM2-135M-Instruct -o out
    """
    from olive_ext.cli.worker import supervise

    overrides = overrides_of(locals()) | {"checkpoint": checkpoint}
    raise typer.Exit(supervise(workflow_of(workflow, config), overrides, debug=debug))
