"""The `olive-ext` command."""

import sys

import typer

from olive_ext.cli.commands import answering, building, choosing
from olive_ext.cli.failures import exit_code_of

app = typer.Typer(
    help="Turn language models into fast ONNX models.\n\nExample: olive-ext run llama_v2_dml -m MODEL",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (building, answering, choosing):
    app.add_typer(group.app)


def main() -> None:
    sys.exit(exit_code_of(app))
