"""What earlier runs built, and whether it is still there unchanged.

A finished model lives only in its output folder; the cache has a record of it. Models that a stock pass or an
evaluator needs on the way live in the cache itself. A record is written last, so a failure leaves none.
"""

import functools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import Timeout

import olive_ext
from olive_ext.common.files import files_under, locked, make_folder, stamps
from olive_ext.common.versions import library_versions


def digest_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())[:16]


@functools.cache
def code_digest() -> str:
    """Differs after any edit to this package, and any upgrade of a library that shapes its output."""
    sources = sorted(path for path in Path(olive_ext.__file__).parent.rglob("*") if path.suffix in (".py", ".txt"))
    return digest_of(library_versions(), [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources])


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    size: int
    last_used: float


class Cache:
    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir.absolute() / "olive_ext"

    def folder_for(self, key: str) -> Path:
        return self.root / "models" / key

    @contextmanager
    def workspace(self, key: str, *, resume: bool) -> Iterator[Path]:
        """A locked folder that goes when the block ends well. With `resume`, it outlasts a failure or a kill."""
        folder, done = self.folder_for(key), False
        with locked(folder):
            try:
                if not resume:
                    empty(folder)
                yield folder
                done = True
            finally:
                if done or not resume:
                    empty(folder)
        with suppress(OSError):  # another run has taken it
            folder.rmdir()

    def _record(self, folder: Path) -> Path:
        return self.root / "records" / f"{digest_of(folder.resolve())}.json"

    def _read(self, record: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(record.read_bytes()))
        except OSError, ValueError:
            return {}

    def recall(self, folder: Path, key: str) -> dict[str, Any] | None:
        """What was remembered with the build `key`, if `folder` still holds it."""
        record = self._read(self._record(folder))
        if record.get("key") != key or stamps(folder, list(record["stamps"])) != record["stamps"]:
            return None
        with suppress(OSError):  # a read-only cache
            self._record(folder).touch()
        return dict(record["facts"])

    def remember(self, folder: Path, key: str, names: list[str], label: str, facts: dict[str, Any]) -> None:
        """Call it with `folder` locked. A record that a kill cuts short is not valid JSON, and so counts as none."""
        record = self._record(folder)
        make_folder(record.parent)
        content = {"key": key, "folder": str(folder.resolve()), "label": label, "facts": facts}
        record.write_text(json.dumps(content | {"stamps": stamps(folder, names)}, default=str))

    def entries(self) -> Iterator[Entry]:
        """The models in the cache, the least recently used first."""
        found = []
        for folder in self.root.glob("models/*"):
            record = self._record(folder)
            with suppress(FileNotFoundError):  # a run is changing it
                size = sum((folder / name).stat().st_size for name in files_under(folder))
                used = (record if record.exists() else folder).stat().st_mtime
                found.append(Entry(folder, self._read(record).get("label", "unfinished"), size, used))
        return iter(sorted(found, key=lambda entry: entry.last_used))

    def prune(self, *, keep_bytes: int | None = None, keep_seconds: float | None = None) -> list[Entry]:
        """Remove models that no run is using, oldest first, until both limits hold. With neither, remove them all."""
        entries, removed = list(self.entries()), []
        total = sum(entry.size for entry in entries)
        for entry in entries:
            too_big = keep_bytes is not None and total > keep_bytes
            too_old = keep_seconds is not None and time.time() - entry.last_used > keep_seconds
            if too_big or too_old or (keep_bytes is None and keep_seconds is None):
                with suppress(Timeout):
                    with locked(entry.path, wait=False):
                        self._record(entry.path).unlink(missing_ok=True)
                        empty(entry.path)
                    with suppress(OSError):  # a run has just taken it
                        entry.path.rmdir()
                    total -= entry.size
                    removed.append(entry)
        for record in self.root.glob("records/*.json"):
            if not Path(self._read(record).get("folder", record / "none")).is_dir():
                record.unlink(missing_ok=True)
        return removed


def empty(folder: Path) -> None:
    """Remove everything in a locked folder of the cache but its lock."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix != ".lock":
            path.unlink()
