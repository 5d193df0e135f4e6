"""Opens what the user names: a folder, or a model on the Hub."""

import re
from pathlib import Path

from olive_ext.checkpoints.repository import LocalRepository, Repository
from olive_ext.errors import OliveExtError, nearest

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?", re.ASCII)


def open_repository(location: str, revision: str | None = None) -> Repository:
    path = Path(location).expanduser()
    if path.is_dir():
        return LocalRepository(path)
    if path.exists():
        raise OliveExtError(f"{location} is a file. Give the folder that holds the model.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    no_folder = f"There is no folder '{location}'.{nearest(path.name, siblings)}"
    hub_id = _HUB_ID.fullmatch(location)
    if not hub_id:
        raise OliveExtError(no_folder)
    from olive_ext.checkpoints.hub import open_hub

    return open_hub(hub_id[1], revision, no_folder)
