"""Shows what a workflow needs."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from olive_ext.cli.commands.run import Checkpoint
from olive_ext.cli.options import (
    Adapter,
    ConfigPath,
    DeviceId,
    Json,
    MaxMemory,
    ModelPath,
    Output,
    Split,
    Task,
    WorkflowName,
    overrides_of,
    workflow_of,
)
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.units import format_size


def show_preflight(
    name: str, overrides: dict[str, Any], context: int | None, batch: int, device_id: int | None, *, as_json: bool
) -> None:
    from olive_ext.olive_integration.start import open_workflow

    workflow = open_workflow(name, **overrides)
    from olive_ext.hardware.gpus import find_gpus
    from olive_ext.workflow.forecast import run_preflight
    from olive_ext.workflow.run import builder_for

    with redirect_stdout(sys.stderr):
        report = run_preflight(workflow, builder_for(workflow), context, batch, device_id)
    report.gpus = report.gpus or find_gpus()
    facts = report.to_json()
    if as_json:
        print_json(facts)
        return report.require_fit()
    say(f"To build {workflow.name} for {workflow.provider.title} from {workflow.source.location}")
    rows = [(p.name, p.type, format_size(p.memory), format_size(p.disk), p.basis) for p in report.passes]
    if report.download:
        rows.append(("download", "", "", format_size(report.download.kept + report.download.spool), ""))
    total = ("in all", "", format_size(report.memory), format_size(report.disk), "")
    print_table([("pass", "type", "memory", "disk", "basis"), *rows, total], "  ")
    if running := report.running:
        say(f"To run it, at a context of {running.context} and a batch of {running.batch}")
        parts = {"weights": running.weights, "KV cache": running.kv_cache, "working memory": running.working}
        print_table([(part, format_size(size)) for part, size in (parts | {"in all": running.total}).items()], "  ")
    say("This machine has")
    machine = facts["machine"]
    supplies = machine["memory"] | {f"free disk for {path}": free for path, free in machine["free_disk"].items()}
    supplies |= {f"GPU {gpu.index}, {gpu.name}": gpu.memory for gpu in report.gpus}
    if running and running.supply and running.max_buffer:
        supplies |= {f"one buffer of {running.supply.name}": running.max_buffer}
    supplies |= {"max_memory": workflow.max_memory} if workflow.max_memory else {}
    print_table([(what, format_size(size)) for what, size in supplies.items()], "  ")
    for note in report.plan.context.notes if report.plan else ():
        say(note)
    if running:
        say(running.verdict)
    report.require_fit()
    if report.download:
        say(report.download.verdict)
    say(f"The build fits. {report.duration}".rstrip())


def preflight(
    workflow: WorkflowName = None,
    config: ConfigPath = None,
    model: ModelPath = None,
    output: Output = None,
    adapter: Adapter = None,
    task: Task = None,
    max_memory: MaxMemory = None,
    split: Split = None,
    checkpoint: Checkpoint = None,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens that the model will hold when it runs.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences that it will run at once.")] = 1,
    device_id: DeviceId = None,
    as_json: Json = False,
) -> None:
    """Show what a workflow needs, beside what this machine has.

    Example: olive-ext preflight llama_v2_dml -m HuggingFaceTB/SmolLM2-1.7B-Instruct --context 8192
    """
    overrides = overrides_of(locals()) | {"checkpoint": checkpoint}
    show_preflight(workflow_of(workflow, config), overrides, context, batch, device_id, as_json=as_json)
