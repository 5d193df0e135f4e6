"""The `olive-ext` command."""

import sys

import typer

from olive_ext.cli.commands import (
    cache,
    chat,
    doctor,
    embed,
    evaluate,
    generate,
    inspect,
    migrate,
    nightly,
    package,
    preflight,
    report,
    run,
    select,
    serve,
)
from olive_ext.cli.failures import exit_code_of
from olive_ext.common.process import own_process, reserve_stdout

app = typer.Typer(
    help="Turn language models into fast ONNX models.\n\nExample: olive-ext run llama_v2_dml -m MODEL",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
cache_app = typer.Typer(help="See and prune the cache.\n\nExample: olive-ext cache list", no_args_is_help=True)
cache_app.command("list")(cache.list_cache)
cache_app.command()(cache.prune)
app.add_typer(cache_app, name="cache")
for command in (
    *(run.run, preflight.preflight, migrate.migrate, doctor.doctor, inspect.inspect, evaluate.evaluate),
    *(generate.generate, chat.chat, embed.embed, serve.serve, package.package),
    *(select.select, report.report, nightly.nightly),
):
    app.command()(command)


def main() -> None:
    own_process()
    reserve_stdout()
    sys.exit(exit_code_of(app))
