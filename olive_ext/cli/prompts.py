"""The ways in which a prompt reaches the command line."""

import re
import sys
from pathlib import Path
from typing import Any

from olive_ext.common.documents import decode_text
from olive_ext.common.units import MIB, format_size
from olive_ext.errors import OliveExtError

_MAX_FILE = 64 * MIB


def read_file(name: str) -> str:
    with open(sys.stdin.fileno() if name == "-" else Path(name).expanduser(), "rb", closefd=name != "-") as file:
        data = file.read(_MAX_FILE + 1)
    if len(data) > _MAX_FILE:
        raise OliveExtError(f"{name} is larger than {format_size(_MAX_FILE)}, the limit for a text file.")
    return decode_text(data, "Standard input" if name == "-" else name)


def read_prompt(text: str | None, file: str | None, ids: str | None, system: str | None, *, raw: bool) -> Any:
    if sum(given is not None for given in (text, file, ids)) != 1:
        raise OliveExtError("Give one of --prompt, --prompt-file and --token-ids.")
    if system is not None and (raw or ids is not None):
        raise OliveExtError("--system needs the chat template, which --raw and --token-ids leave out.")
    if ids is not None:
        numbers = re.findall(r"[^\s,;\[\]]+", ids)
        if wrong := next((number for number in numbers if not re.fullmatch("[0-9]{1,9}", number)), None):
            raise OliveExtError(f"--token-ids takes whole numbers, such as 1,450,7483, and '{wrong}' is none.")
        return list(map(int, numbers))
    if file is not None:  # a space at the end may matter to a text that is continued
        text = read_file(file).rstrip("\n" if raw else None)
    if not text:
        raise OliveExtError("The prompt is empty.")
    return text if system is None else [{"role": "system", "content": system}, {"role": "user", "content": text}]


def read_prefix(path: Path) -> Any:
    """One matrix, as numpy or PEFT's prompt tuning saves it."""
    import numpy as np

    try:
        if path.suffix != ".safetensors":
            return np.asarray(np.load(path, allow_pickle=False), np.float32)
        from olive_ext.checkpoints.safetensors import read_safetensors
        from olive_ext.weights.blob import LocalFile

        (matrix,) = read_safetensors(LocalFile(path)).values()
        return matrix.array().astype(np.float32)
    except (ValueError, EOFError) as error:
        raise OliveExtError(f"{path} must hold one matrix of embeddings: {error}") from None
