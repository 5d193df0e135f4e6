"""Opens what the user names: a folder, or a model on the Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from olive_ext.checkpoints.repository import LocalRepository, Repository
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.paths import relative_name

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?", re.ASCII)

Pins = dict[tuple[str, str | None, str], Repository]
_pins: ContextVar[Pins] = ContextVar("pins")


@contextmanager
def pinned(pins: Pins) -> Iterator[None]:
    """A model on the Hub is opened once for all blocks with these `pins`, so its branch cannot move between them."""
    before = _pins.set(pins)
    try:
        yield
    finally:
        _pins.reset(before)


def _gguf(subject: str) -> OliveExtError:
    return OliveExtError(
        f"{subject} in GGUF, the format of llama.cpp and Ollama, which is not read. Give the Hugging Face checkpoint "
        "that it was made from; its model card names that as the base model."
    )


def refuse_gguf(repository: Repository) -> None:
    """For a repository without weights that can be read."""
    is_ollama = isinstance(repository, LocalRepository) and any(repository.path.glob("blobs/sha256-*"))
    if is_ollama or any(name.lower().endswith(".gguf") or name.startswith("sha256-") for name in repository.names):
        raise _gguf(f"{repository.name} has its weights")


def open_repository(
    location: str, revision: str | None = None, subfolder: str | None = None, token: str | bool | None = None
) -> Repository:
    path = Path(location).expanduser()
    inside = relative_name(subfolder.rstrip("/\\"), "'subfolder'") if subfolder else ""
    if path.is_dir():
        if not (path / inside).is_dir():
            raise OliveExtError(f"{location} has no subfolder '{subfolder}'.")
        return LocalRepository(path / inside)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise _gguf(f"{location} is a model")
    if path.exists():
        raise OliveExtError(f"{location} is a file. Give the folder that holds the model.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    no_folder = f"There is no folder '{location}'.{nearest(path.name, siblings)}"
    hub_id = _HUB_ID.fullmatch(location)
    if not hub_id:
        raise OliveExtError(no_folder)
    from olive_ext.checkpoints.hub import open_hub

    pins, key = _pins.get({}), (hub_id[1], revision, inside)
    if key not in pins:
        pins[key] = open_hub(hub_id[1], revision, no_folder, inside, token)
    return pins[key]
