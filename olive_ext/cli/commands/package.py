"""Writes a package, and says what to do with it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from olive_ext.cli.options import Built, Devices
from olive_ext.common.console import say
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError


def show_package(
    location: str, target: str, output: Path, name: str | None, provider: str | None, devices: str | None
) -> None:
    from olive_ext.packaging.azureml import azureml_files
    from olive_ext.packaging.bundle import Bundle, write_package
    from olive_ext.packaging.triton import triton_files

    if name and target == "triton":
        raise OliveExtError("--name is an Azure ML endpoint's. In Triton the model is called 'ensemble'.")
    bundle = Bundle.of(location, provider, devices)
    files = triton_files(bundle) if target == "triton" else azureml_files(bundle, name)
    write_package(files, bundle.folder.path, output)
    size, places = format_size(sum(file.size for file in files.values())), ", then ".join(map(str, bundle.devices))
    say(f"Package: {output.absolute()} ({size}, to run on {places}). Its README.md has the commands to deploy it.")


class Target(StrEnum):
    triton = "triton"
    azureml = "azureml"


def package(
    folder: Built,
    target: Annotated[Target, typer.Option("--for", help="Where it is to be deployed.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    name: Annotated[str | None, typer.Option(help="The Azure ML endpoint's name, unique in its region.")] = None,
    provider: Annotated[str | None, typer.Option(help="cpu or cuda. By default, what the model was built for.")] = None,
    devices: Devices = None,
) -> None:
    """Write a folder that deploys the model to Triton or to Azure ML.

    Example: olive-ext package out --for triton -o repository
    """
    show_package(folder, target.value, output, name, provider, devices)
