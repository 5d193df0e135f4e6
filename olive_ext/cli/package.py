"""Writes a package, and says what to do with it."""

from pathlib import Path

from olive_ext.common.console import say
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError
from olive_ext.packaging.azureml import azureml_files
from olive_ext.packaging.bundle import Bundle, write_package
from olive_ext.packaging.triton import triton_files


def show_package(
    location: str, target: str, output: Path, name: str | None, provider: str | None, devices: str | None
) -> None:
    if name and target == "triton":
        raise OliveExtError("--name is an Azure ML endpoint's. In Triton the model is called 'ensemble'.")
    bundle = Bundle.of(location, provider, devices)
    files = triton_files(bundle) if target == "triton" else azureml_files(bundle, name)
    write_package(files, bundle.folder.path, output)
    size, places = format_size(sum(file.size for file in files.values())), ", then ".join(map(str, bundle.devices))
    say(f"Package: {output.absolute()} ({size}, to run on {places}). Its README.md has the commands to deploy it.")
