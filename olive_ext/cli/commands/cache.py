"""Lists and prunes the cache."""

import time
from pathlib import Path
from typing import Annotated

import typer

from olive_ext.cli.options import CacheDir, Json
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import say
from olive_ext.common.units import format_size, parse_size
from olive_ext.errors import OliveExtError

_DAY = 86_400


def show_cache(cache_dir: Path, *, as_json: bool) -> None:
    from olive_ext.workflow.cache import Cache

    entries = list(Cache(cache_dir).entries())
    if as_json:
        return print_json([vars(entry) | {"path": str(entry.path)} for entry in entries])
    print_table(
        (e.path.name, format_size(e.size), time.strftime("%Y-%m-%d %H:%M", time.localtime(e.last_used)), e.label)
        for e in entries
    )
    say(f"{len(entries)} intermediate models, {format_size(sum(entry.size for entry in entries))}, in {cache_dir}.")


def prune_cache(cache_dir: Path, keep: str | None, days: float | None) -> None:
    from olive_ext.workflow.cache import Cache

    try:
        keep_bytes = None if keep is None else parse_size(keep)
    except ValueError as error:
        raise OliveExtError(f"--keep: {error}.") from None
    removed = Cache(cache_dir).prune(keep_bytes=keep_bytes, keep_seconds=None if days is None else days * _DAY)
    say(f"Removed {len(removed)} intermediate models, {format_size(sum(entry.size for entry in removed))}.")


def list_cache(cache_dir: CacheDir = Path(".olive-cache"), as_json: Json = False) -> None:
    """List the intermediate models in the cache.

    Example: olive-ext cache list
    """
    show_cache(cache_dir, as_json=as_json)


def prune(
    cache_dir: CacheDir = Path(".olive-cache"),
    keep: Annotated[str | None, typer.Option(help="Keep the most recently used, up to this size.")] = None,
    older_than: Annotated[float | None, typer.Option(min=0, help="Remove those unused for this many days.")] = None,
) -> None:
    """Remove intermediate models that no run is using; by default, all. Output folders are never touched.

    Example: olive-ext cache prune --keep 20GiB
    """
    prune_cache(cache_dir, keep, older_than)
