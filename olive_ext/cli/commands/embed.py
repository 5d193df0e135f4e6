"""Turns texts into vectors."""

from pathlib import Path
from typing import Annotated, Any

import typer

from olive_ext.cli.options import Built, DeviceId, Json, ProviderName, Threads
from olive_ext.cli.tables import print_json
from olive_ext.common.console import remark
from olive_ext.errors import OliveExtError, some


def _texts(given: list[str] | None, file: str | None) -> list[str]:
    from olive_ext.cli.prompts import read_file

    if bool(given) == (file is not None):
        raise OliveExtError("Give either --text, which may be repeated, or --file.")
    lines = [] if file is None else read_file(file).rstrip().split("\n")
    if lines == [""]:
        raise OliveExtError(f"{'Standard input' if file == '-' else file} holds no text.")
    return given or lines


def show_embeddings(
    location: str, texts: list[str], output: Path | None, placing: dict, options: dict[str, Any], *, as_json: bool
) -> None:
    import numpy as np

    from olive_ext.cli.answers import announce
    from olive_ext.runtime.embedder import Embedder

    if output and (output.suffix != ".npy" or not output.parent.is_dir()):
        raise OliveExtError(f"--output takes a .npy file in a folder that exists, and {output} is none.")
    embedder = Embedder(location, **placing)
    announce(embedder)
    found = embedder.embed(texts, **options)
    if found.truncated:
        numbers = some(str(index + 1) for index in found.truncated)
        remark(f"The model reads {embedder.context} tokens at most, so these texts were cut: {numbers}.")
    if output:
        np.save(output, found.vectors)
    if as_json:
        facts = {"device": embedder.place, "token_counts": found.token_counts, "truncated": found.truncated}
        print_json({"format": 1, **facts, **({} if output else {"embeddings": found.vectors.tolist()})})
    elif not output:
        for vector in found.vectors:
            print(f"[{', '.join(map(str, vector))}]")


def embed(
    folder: Built,
    text: Annotated[list[str] | None, typer.Option(help="A text. May be repeated.")] = None,
    file: Annotated[str | None, typer.Option(help="A file with a text on each line; - is standard input.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npy file for the vectors.")] = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the model's prompts, such as query.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt of your own, to put before each text.")] = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep only this many numbers of each vector.")] = None,
    truncate: Annotated[bool, typer.Option(help="Cut a text that is too long, or refuse it.")] = True,
    provider: ProviderName = None,
    device_id: DeviceId = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Turn texts into vectors, each printed as a line of JSON.

    Example: olive-ext embed out --text "What is machine learning?"
    """
    placing = {"provider": provider, "device_id": device_id, "threads": threads}
    options = {"prompt_name": prompt_name, "prompt": prompt, "dimensions": dimensions, "truncate": truncate}
    show_embeddings(folder, _texts(text, file), output, placing, options, as_json=as_json)
