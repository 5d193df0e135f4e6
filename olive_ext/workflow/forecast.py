"""Walks a workflow's passes for its preflight."""

import sys
from itertools import groupby
from pathlib import Path

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.locations import pinned
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError, require_package
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.devices import Device
from olive_ext.hardware.disk import disk_shortfalls
from olive_ext.hardware.gpus import find_gpus
from olive_ext.hardware.usage import resident_bytes
from olive_ext.preflight.download import plan_download
from olive_ext.preflight.needs import build_need, memory_shortfall, memory_supply
from olive_ext.preflight.report import PassNeed, Report
from olive_ext.preflight.running import running_need
from olive_ext.preflight.stock import OLIVE_IMPORT, stock_cost
from olive_ext.preflight.stock_faults import MIGRATE, MIGRATED, why_it_cannot_run
from olive_ext.transforms.registry import TRANSFORMS, Step
from olive_ext.weights.compare import Comparer
from olive_ext.workflow.build import Builder
from olive_ext.workflow.config import Workflow

_UNPLANNED = 300 * MIB
"""What streaming passes add to the process when their input does not exist yet, at their leanest."""
_MARGIN = 1.05


def _input_size(workflow: Workflow, builder: Builder, report: Report) -> int:
    """The size of the input as a stock pass holds it; that of its files for a kind that only Olive can open."""
    try:
        with pinned(builder.pins):
            opened = workflow.source.open(Comparer(thorough=False))
    except OliveExtError:
        path = Path(workflow.source.location)  # the stock pass may read it well, and otherwise gives its own error
        files = [path] if path.is_file() else path.glob("*") if workflow.source.location else ()
        return sum(file.stat().st_size for file in files if file.is_file())
    report.repositories = opened.repositories
    if isinstance(opened.model, Checkpoint):
        return 4 * sum(recipe.size for recipe in set(opened.model.tensors.values()))
    return opened.model.weight_bytes


def _add_planned(workflow: Workflow, builder: Builder, steps: list[Step], report: Report, engine: int) -> int:
    alone = len(steps) == len(workflow.steps)
    plan = report.plan = builder.plan(workflow.source, steps, final=alone)
    report.repositories = plan.repositories
    target = workflow.cache if workflow.needs_engine else workflow.output
    if alone:
        builder.refuse_clashes(plan, workflow.output)
    disk = 0 if builder.is_current(workflow.source, plan, target) else plan.nbytes
    writing = build_need(plan, report.supply.bytes, engine).memory
    for result in plan.passes:
        last = result is plan.passes[-1]
        memory = max(int(result.usage.peak * _MARGIN) + engine, writing if last else 0)
        report.passes.append(PassNeed(result.step.name, result.step.type, memory, disk if last else 0, "planned"))
    report.writes += [(target, disk), *([(workflow.cache, plan.context.disk)] if disk and plan.context.disk else [])]
    return plan.layout.nbytes


def _add_download(workflow: Workflow, builder: Builder, report: Report) -> None:
    plan = None if workflow.needs_engine else report.plan
    if plan and builder.is_current(workflow.source, plan, workflow.output):
        return
    download = plan_download(report.repositories, plan, workflow.output, workflow.checkpoint, report.writes)
    if download:
        from olive_ext.checkpoints.hub import cache_folder

        report.download = download
        report.writes += [(cache_folder(), download.kept), (workflow.output, download.spool)]


def _memory_problems(report: Report) -> list[str]:
    over = [need for need in report.passes if need.memory > report.supply.bytes]
    stock = [need for need in over if need.type.lower() not in TRANSFORMS]
    if not stock:
        return [memory_shortfall("The build", report.memory, report.supply)] if over else []
    return [
        memory_shortfall(
            f"Olive's own {need.type}",
            need.memory,
            report.supply,
            f"{MIGRATE}, whose streaming passes need under 1 GiB." if need.type.lower() in MIGRATED else "",
        )
        for need in stock
    ]


def run_preflight(
    workflow: Workflow, builder: Builder, context: int | None = None, batch: int = 1, device_id: int | None = None
) -> Report:
    """Reads configs and headers, and writes nothing. Streaming passes after a stock one are checked again in turn."""
    if workflow.needs_engine:
        require_package("olive", "A workflow with a search or an evaluator")
    report = Report(memory_supply(workflow.max_memory), find_gpus() if workflow.provider.is_gpu else [])
    engine = OLIVE_IMPORT if workflow.needs_engine and "olive.engine" not in sys.modules else 0
    size = None
    for streaming, group in groupby(workflow.steps, lambda step: step.transform is not None):
        steps = list(group)
        if streaming and size is None:
            size = _add_planned(workflow, builder, steps, report, engine)
            continue
        size = _input_size(workflow, builder, report) if size is None else size
        for step in steps:
            if streaming:
                memory, basis, disk = _UNPLANNED, "assumed", size if step is steps[-1] else 0
            else:
                cost, is_measured = stock_cost(step.type)
                memory, basis = cost.fixed + int(cost.memory * size), "measured" if is_measured else "assumed"
                disk = size = int(cost.size * size)
            report.passes.append(PassNeed(step.name, step.type, resident_bytes() + engine + memory, disk, basis))
            final = streaming and step is workflow.steps[-1]
            report.writes.append((workflow.output if final else workflow.cache, disk))
    if workflow.steps[-1].transform is None or (
        workflow.needs_engine and report.plan and len(report.plan.passes) == len(workflow.steps)
    ):
        report.writes.append((workflow.output, size or 0))

    _add_download(workflow, builder, report)
    faults = filter(None, (why_it_cannot_run(step.type) for step in workflow.steps))
    taken = (workflow.output, -min(OutputFolder(workflow.output).unfinished_bytes(), report.disk))
    shortfalls = disk_shortfalls([*report.writes, taken])
    advice = [report.download.verdict] if shortfalls and report.download else []
    report.problems = [*faults, *_memory_problems(report), *shortfalls, *advice]
    if report.plan and len(report.plan.passes) == len(workflow.steps):
        report.running = running_need(report.plan, Device(workflow.provider, device_id), context, batch)
    return report
