"""Shows the state of the installation."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from olive_ext.cli.options import Json, WorkflowName
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.hardware.gpus import Gpu


def _problems_of(name: str) -> list[str]:
    from olive_ext.olive_integration.start import open_workflow
    from olive_ext.workflow.forecast import run_preflight
    from olive_ext.workflow.run import builder_for

    try:
        with redirect_stdout(sys.stderr):
            workflow = open_workflow(name)
            return run_preflight(workflow, builder_for(workflow)).problems
    except OliveExtError as error:
        return [str(error)]


def _adapter(gpu: Gpu) -> str:
    sizes = f"{format_size(gpu.memory)}, {format_size(gpu.max_buffer or 0)} in one buffer"
    return f"{gpu.name}, {sizes}" + f" (software: used only with --device-id {gpu.index})" * gpu.is_software


def show_doctor(workflow: str | None, *, as_json: bool) -> None:
    from olive_ext.preflight.installation import examine

    found = examine()
    found.problems.extend(_problems_of(workflow) if workflow else ())
    if as_json:
        print_json(asdict(found))
    else:
        gpus = [(f"GPU {gpu.index}", f"{gpu.name} ({gpu.vendor}), {format_size(gpu.memory)}") for gpu in found.gpus]
        print_table(
            [
                *found.versions.items(),
                ("providers", ", ".join(found.providers) or "none"),
                *(gpus or [("GPUs", "none found")]),
                *((f"WebGPU {gpu.index}", _adapter(gpu)) for gpu in found.webgpu_adapters),
                *((name, format_size(size)) for name, size in found.memory.items()),
                ("problems", len(found.problems) or "none"),
            ]
        )
        for note in found.notes:
            say(f"Note: {note}")
    if found.problems:
        raise OliveExtError("\n".join(found.problems))


def doctor(workflow: WorkflowName = None, as_json: Json = False) -> None:
    """List providers and GPUs, and find a broken installation, or what keeps a workflow from running.

    Example: olive-ext doctor
    """
    show_doctor(workflow, as_json=as_json)
