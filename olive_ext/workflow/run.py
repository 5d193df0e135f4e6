"""Runs a workflow from preflight to summary."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from olive_ext.checkpoints.repository import files_used
from olive_ext.common.console import say
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.footprint import EXTRA, Node, save_footprint
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.usage import peak_bytes
from olive_ext.preflight.report import Report
from olive_ext.workflow.build import Builder
from olive_ext.workflow.cache import Cache, digest_of
from olive_ext.workflow.config import Workflow
from olive_ext.workflow.footprint import built_nodes, input_node, label_of
from olive_ext.workflow.forecast import run_preflight


@dataclass
class Outcome:
    folder: Path
    size: int
    reused: bool
    nodes: list[Node]


def builder_for(workflow: Workflow) -> Builder:
    return Builder(workflow.provider, Cache(workflow.cache), workflow.max_memory, workflow.clean_cache)


def forecast(workflow: Workflow, builder: Builder, context: int | None = None) -> Report:
    """For a search it covers the first candidate, which may fail like any other without ending the run."""
    try:
        return run_preflight(workflow, builder, context)
    except OliveExtError:
        if not workflow.is_search or len(workflow.steps) == 1:
            raise
        return run_preflight(replace(workflow, steps=workflow.steps[:-1]), builder, context)


def admit(workflow: Workflow, builder: Builder) -> Report:
    """The preflight at the start of every run, which raises if the run cannot fit."""
    say(f"Planning {workflow.name} for {workflow.provider.title}: {workflow.source.location}")
    report = forecast(workflow, builder)
    if report.download and report.download.verdict not in report.problems:
        say(report.download.verdict)
    if workflow.is_search:  # each candidate is checked in its turn
        return report
    report.require_fit()
    say(f"Preflight: up to {format_size(report.memory)} of memory and {format_size(report.disk)} of disk. It fits.")
    if report.duration:
        say(report.duration)
    return report


def source_id(report: Report) -> str:
    return digest_of([(blob.name, blob.stamp) for blob in files_used(report.repositories)])


def first_node(workflow: Workflow, report: Report) -> Node:
    revision = report.repositories[0].revision if report.repositories else None
    return input_node(source_id(report), workflow, revision)


def run_streaming(workflow: Workflow, started: float | None = None) -> None:
    """Run a workflow of streaming passes alone. They need nothing of Olive's, whose import would double the time."""
    started, builder = started or time.time(), builder_for(workflow)
    with OutputFolder(workflow.output).held():
        report = admit(workflow, builder)
        assert report.plan is not None
        built = builder.build(workflow.source, report.plan, workflow.output, final=True, download=report.download)
    first = first_node(workflow, report)
    nodes = [first, *built_nodes(first["model_id"], built)]
    nodes[-1][EXTRA]["label"] = label_of(workflow.steps)
    conclude(workflow, report, Outcome(built.folder, built.size, built.reused, nodes), started)


def record(workflow: Workflow, nodes: list[Node]) -> str:
    try:
        return str(save_footprint(workflow.footprints, workflow.name, nodes))
    except OSError as error:  # the exit code tells of the model alone
        return f"not saved: {error}"


def conclude(workflow: Workflow, report: Report, outcome: Outcome, started: float) -> None:
    footprint = record(workflow, outcome.nodes)
    say(f"Model:       {outcome.folder.absolute()}{' (already up to date)' if outcome.reused else ''}")
    say(f"Size:        {format_size(outcome.size)}")
    say(f"Time:        {time.time() - started:.1f} s")
    say(f"Peak memory: {format_size(peak_bytes())}")
    say(f"Footprint:   {footprint}")
    if report.running and not report.running.fits:
        say(f"Note:        {report.running.verdict}")
