"""The memory and disk that building a model takes, and the most threads that fit."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware.disk import disk_shortfalls
from olive_ext.hardware.machine import Supply, cores, memory_supplies
from olive_ext.hardware.usage import resident_bytes
from olive_ext.preflight.plan import Plan
from olive_ext.weights import writer
from olive_ext.weights.writer import Effort

# Measured: what loading numba and the compiled loops adds to the process, and what compiling them adds to that.
_KERNELS, _COMPILER, _SCIPY = (160 if sys.platform == "win32" else 112) * MIB, 48 * MIB, 40 * MIB
_BUFFERS = 400 * MIB
"""The most that the writer's threads hold together, however many cores and however much memory there are."""


class DoesNotFit(OliveExtError):
    pass


def memory_supply(max_memory: int | None) -> Supply:
    """The most that this process may hold in all."""
    held = resident_bytes()
    supplies = [Supply(supply.bytes + held, supply.name) for supply in memory_supplies()]
    return min([*supplies, *([Supply(max_memory, "max_memory")] if max_memory is not None else [])])


def _kernel_bytes() -> int:
    if "olive_ext.weights.floats" in sys.modules:
        return _COMPILER
    compiled = any(Path(writer.__file__).with_name("__pycache__").glob("quantize_blocks-*.o"))
    # numba imports SciPy wherever it finds it, once it has a loop of its own to load.
    return _KERNELS + (0 if compiled else _COMPILER) + (_SCIPY if find_spec("scipy") else 0)


def _efforts(plan: Plan) -> Iterator[Effort]:
    """From the fastest to the leanest."""
    asked = [result.step.transform.threads for result in plan.passes if result.step.transform]
    most = min(filter(None, asked), default=cores())
    for threads in range(most, 0, -1):
        yield from (Effort(threads, size * MIB) for size in (96, 32))
    yield from (Effort(1, size * MIB) for size in (8, 2))


@dataclass(frozen=True)
class BuildNeed:
    effort: Effort
    memory: int


def build_need(plan: Plan, limit: int, extra: int = 0) -> BuildNeed:
    """The fastest way to write `plan` within `limit` bytes, or else the leanest. `extra` is yet to be loaded."""
    fixed = resident_bytes() + extra + _kernel_bytes() + plan.context.memory
    for effort in _efforts(plan):
        buffers = writer.working_bytes(plan.layout.recipes, effort)
        if buffers <= _BUFFERS and fixed + buffers <= limit:
            break
    return BuildNeed(effort, fixed + buffers)


def memory_shortfall(what: str, need: int, supply: Supply, remedy: str = "") -> str:
    enough = f"{need * 1.02 // MIB + 1:.0f}MiB"
    usual = (
        f"Set max_memory to {enough} or more."
        if supply.name == "max_memory"
        else f"Free {format_size(need - supply.bytes)} by closing programs, or raise that limit."
    )
    allowed = f"{supply.name} allows {format_size(supply.bytes)}"
    return f"{what} needs {format_size(need)} of memory, and {allowed}. {remedy or usual}"


def fit_build(plan: Plan, folder: Path, max_memory: int | None) -> Effort:
    """How to write `plan` with what the machine has at this moment. Raises if it cannot be done."""
    supply = memory_supply(max_memory)
    need = build_need(plan, supply.bytes)
    problems = disk_shortfalls([(folder, max(plan.nbytes - OutputFolder(folder).unfinished_bytes(), 0))])
    if need.memory > supply.bytes:
        problems.append(memory_shortfall("Writing the model", need.memory, supply))
    if problems:
        raise DoesNotFit(" ".join(problems))
    return need.effort
