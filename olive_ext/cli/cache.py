"""Prints and prunes the cache."""

import time
from pathlib import Path

from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.units import format_size, parse_size
from olive_ext.errors import OliveExtError
from olive_ext.workflow.cache import Cache

_DAY = 86_400


def show_cache(cache_dir: Path, *, as_json: bool) -> None:
    entries = list(Cache(cache_dir).entries())
    if as_json:
        return print_json([vars(entry) | {"path": str(entry.path)} for entry in entries])
    print_table(
        (e.path.name, format_size(e.size), time.strftime("%Y-%m-%d %H:%M", time.localtime(e.last_used)), e.label)
        for e in entries
    )
    say(f"{len(entries)} intermediate models, {format_size(sum(entry.size for entry in entries))}, in {cache_dir}.")


def prune_cache(cache_dir: Path, keep: str | None, days: float | None) -> None:
    try:
        keep_bytes = None if keep is None else parse_size(keep)
    except ValueError as error:
        raise OliveExtError(f"--keep: {error}.") from None
    removed = Cache(cache_dir).prune(keep_bytes=keep_bytes, keep_seconds=None if days is None else days * _DAY)
    say(f"Removed {len(removed)} intermediate models, {format_size(sum(entry.size for entry in removed))}.")
