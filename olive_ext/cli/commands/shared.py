"""Parameters that several groups of commands have."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")]
Built = Annotated[str, typer.Argument(metavar="DIR", help="A built model's folder.")]
Provider = Annotated[str | None, typer.Option(help="cpu, cuda or dml. By default, the best that works.")]
Devices = Annotated[str | None, typer.Option(help="A device for each stage of a split model, such as cuda:0,cpu.")]
