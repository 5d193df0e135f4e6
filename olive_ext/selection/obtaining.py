"""The command lines that get a choice's best model into a folder."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from olive_ext.selection.choosing import Choice
from olive_ext.selection.groups import ANY, NAMES, Scope
from olive_ext.workflow.file import shipped_workflows

_join = subprocess.list2cmdline if os.name == "nt" else shlex.join


class Asked(NamedTuple):
    """As the user typed them."""

    footprints: Sequence[str]
    options: Sequence[str]
    """Those of the budget."""
    scope: Scope


def rebuild_command(choice: Choice) -> str | None:
    """Stock Olive does not record its workflow."""
    if choice.lost is None or not (run := choice.lost.run).workflow or not run.model:
        return None
    workflow = run.workflow if run.workflow in shipped_workflows() else f"{run.workflow}.json"
    return _join(["olive-ext", "run", workflow, "-m", run.model, *(["-a", run.adapter] if run.adapter else [])])


def commands(choice: Choice, asked: Asked, others: Sequence[Choice]) -> list[str]:
    """`others` are the choices that the same footprints gave, from which the command must tell this one."""
    if choice.best is None:
        return []
    run, options = choice.best.run, list(asked.options)
    if choice.prefer != choice.limits.budget.prefer:
        options += ["--prefer", choice.prefer]
    for key, name in NAMES.items():
        if key == "machine" and not choice.pick:  # a rebuild is measured on the machine that runs it
            continue
        if choice.pick and (wanted := getattr(asked.scope, key)) and (wanted == ANY or "@" in wanted):
            options += [f"--{key}", wanted]
        elif getattr(asked.scope, key) or any(name(other.group.run) != name(run) for other in others):
            options += [f"--{key}", run.machine if key == "machine" else name(run)]
    select = _join(["olive-ext", "select", *(asked.footprints if choice.pick else ()), *options, "-o", "best"])
    if choice.pick:
        return [select]
    return [rebuild, select] if (rebuild := rebuild_command(choice)) else []
