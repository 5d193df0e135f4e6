"""Summarises a model."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from olive_ext.cli.options import Json
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.privacy import silence_libraries
from olive_ext.common.process import fast_imports
from olive_ext.common.units import format_size
from olive_ext.errors import some


def _row(key: str, value: Any) -> tuple[str, str]:
    def text(item: Any) -> str:
        if isinstance(item, dict):
            return ", ".join(f"{name} {text(inner)}" for name, inner in item.items())
        if isinstance(item, list):
            return some(item, 4) or "none"
        return format_size(item) if key.endswith("_bytes") else f"{item:,}" if isinstance(item, int) else str(item)

    return key.removesuffix("_bytes").replace("_", " "), text(value)


def show_summary(location: str, *, as_json: bool) -> None:
    silence_libraries()
    with fast_imports():
        from olive_ext.workflow.summary import summarize

    with redirect_stdout(sys.stderr):
        summary = summarize(location)
    if as_json:
        return print_json(summary)
    graphs = summary.pop("graphs", {})
    print_table(_row(key, value) for key, value in summary.items())
    for name, graph in graphs.items():
        say(f"graph {name}")
        print_table((_row(key, value) for key, value in graph.items()), "  ")


def inspect(
    path: Annotated[str, typer.Argument(help="A checkpoint or ONNX model: a folder, a file or a Hub id.")],
    as_json: Json = False,
) -> None:
    """Summarise a model of any size without reading its weights.

    Example: olive-ext inspect out
    """
    show_summary(path, as_json=as_json)
