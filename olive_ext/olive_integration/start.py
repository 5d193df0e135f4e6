"""Opens a workflow, and runs it by the shorter of the two routes."""

from typing import Any

from olive_ext.common.privacy import silence_libraries
from olive_ext.common.process import fast_imports
from olive_ext.workflow.file import find_workflow, read_workflow


def open_workflow(name: str, **overrides: Any) -> Any:
    silence_libraries()
    path = find_workflow(name)
    document = read_workflow(path)
    with fast_imports():
        from olive_ext.olive_integration.opening import load_with_data
        from olive_ext.workflow.config import Overrides

    return load_with_data(document, path.stem, Overrides(**overrides))


def run_workflow(workflow: Any, started: float | None = None) -> None:
    from olive_ext.workflow.run import run_streaming

    if not workflow.needs_engine:
        return run_streaming(workflow, started)
    from olive_ext.olive_integration.hook import install

    install()
    with fast_imports():
        from olive_ext.olive_integration.run import run_with_engine

    run_with_engine(workflow, started=started)
