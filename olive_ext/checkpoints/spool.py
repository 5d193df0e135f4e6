"""Downloads blocks ahead of a build's reading, over several connections, and keeps each on disk while it is needed.

The order of reading only steers the download. A read that it did not foresee is still answered.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

import xxhash

from olive_ext.checkpoints.remote import RemoteFile
from olive_ext.checkpoints.schedule import Block, Sweep, blocks_over, size_of
from olive_ext.common.files import content_digest
from olive_ext.common.interruption import INTERRUPTED
from olive_ext.errors import OliveExtError

CONNECTIONS = 8
_MOST_SAMPLES = 16
"""Reads of an absent block go straight to the server, until there are this many or they are a quarter of it."""


class Spool:
    def __init__(self, folder: Path, files: Iterable[RemoteFile]) -> None:
        self._folder, self._files = folder, list(files)
        self._turn = threading.Condition()
        self._present: dict[Block, Path] = {}
        """The least recently used first."""
        self._wanted: deque[Block] = deque()
        self._in_reserve: deque[Block] = deque()
        self._coming: set[Block] = set()
        """Wanted, or on their way."""
        self._requested: set[Block] = set()
        self._opened: set[Block] = set()
        self._sampled: Counter[Block] = Counter()
        self._sweep, self._held = Sweep([]), set[Block]()
        self._done: int | None = None
        self._failure: BaseException | None = None
        self._threads = [threading.Thread(target=self._download, daemon=True) for _ in range(CONNECTIONS)]

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.iterdir():  # what an interrupted run left, which a power cut may have damaged
            *numbers, digest = path.name.split("-")
            if digest == content_digest(path):
                index, start, stop = map(int, numbers)
                self._present[Block(self._files[index], start, stop)] = path
            else:
                path.unlink()
        for file in self._files:
            file.spooled = self._read_into
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._fail(OliveExtError("The download was stopped."))
        patience = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(patience - time.monotonic(), 0))
        for file in self._files:
            file.spooled = None

    def follow(self, sweep: Sweep, hold: Collection[Block]) -> None:
        """Start a pass whose progress is not told. `hold` stays for the next, and the rest once it is no longer new."""
        with self._turn:
            self._sweep, self._held, self._in_reserve = sweep, set(hold), deque(hold)
            self._requested, self._opened, self._sampled = set(), set(), Counter()
            self._turn.notify_all()

    def follow_writer(self, sweep: Sweep) -> None:
        """Start the last pass, of which `release` tells."""
        with self._turn:
            self.follow(sweep, ())
            self.release(0)
            for block in sweep.blocks[:1]:
                self._read_ahead(block)

    def release(self, steps: int) -> None:
        """That many steps are done."""
        with self._turn:
            if steps == self._done:
                return
            self._done = steps
            for block in [block for block in self._present if self._sweep.last_use.get(block, -1) < steps]:
                self._remove(block)

    def _remove(self, block: Block) -> None:
        with suppress(PermissionError):  # Windows, while it is being read
            self._present[block].unlink()
            del self._present[block]

    def _make_room(self) -> None:
        passing = [block for block in self._present if block not in self._held]
        excess = size_of(passing) + self._sweep.read_ahead - self._sweep.window  # with room for those on their way
        for block in passing[:-CONNECTIONS]:
            if excess <= 0:
                break
            self._remove(block)
            excess -= block.size

    def _fail(self, error: BaseException) -> None:
        with self._turn:
            self._failure = self._failure or error
            self._turn.notify_all()

    def _check(self) -> None:
        if INTERRUPTED.is_set():
            raise KeyboardInterrupt
        if self._failure:
            raise self._failure

    def _is_absent(self, block: Block) -> bool:
        return block not in self._present and block not in self._coming

    def _read_ahead(self, block: Block) -> None:
        for later in self._sweep.ahead_of(block):
            if later not in self._requested and self._is_absent(later):
                self._wanted.append(later)
                self._coming.add(later)
            self._requested.add(later)
        self._turn.notify_all()

    def _next(self) -> Block:
        with self._turn:
            while True:
                self._check()
                if self._wanted:
                    return self._wanted.popleft()
                if not self._in_reserve:
                    self._turn.wait()
                elif self._is_absent(block := self._in_reserve.popleft()):
                    self._coming.add(block)
                    return block

    def _fetch(self, block: Block) -> Path:
        name, digest = f"{self._files.index(block.file)}-{block.start}-{block.stop}", xxhash.xxh3_128()
        with (self._folder / name).open("wb") as file:

            def keep(content: bytes) -> None:
                self._check()
                digest.update(content)
                file.write(content)

            block.file.copy_range(block.start, block.stop, keep)
        return (self._folder / name).replace(self._folder / f"{name}-{digest.hexdigest()}")

    def _download(self) -> None:
        try:
            while True:
                path = self._fetch(block := self._next())
                with self._turn:
                    self._present[block] = path
                    self._coming.remove(block)
                    if self._done is None:
                        self._make_room()
                    self._turn.notify_all()
        except BaseException as error:  # the readers raise it
            self._fail(error)

    def _open(self, block: Block, length: int) -> BinaryIO | None:
        """Waits for the block, unless so little of it is read that a request for that part is the cheaper."""
        with self._turn:
            self._check()
            if self._is_absent(block):
                self._sampled[block] += max(4 * length, block.size // _MOST_SAMPLES)
                if self._sampled[block] < block.size:
                    return None
            while True:
                if self._is_absent(block):
                    self._wanted.appendleft(block)
                    self._coming.add(block)
                    self._turn.notify_all()
                if block not in self._opened:
                    self._opened.add(block)
                    self._read_ahead(block)
                if block in self._present:
                    self._present[block] = self._present.pop(block)
                    return self._present[block].open("rb")
                self._turn.wait(0.1)
                self._check()

    def _read_into(self, file: RemoteFile, start: int, target: memoryview) -> None:
        stop = start + len(target)
        whole = Block(file, start, stop)
        is_vector = whole in self._sweep.last_use or whole in self._present
        for block in [whole] if is_vector else blocks_over(file, start, stop):
            first = max(start, block.start)
            part = target[first - start : min(stop, block.stop) - start]
            if (source := self._open(block, len(part))) is None:
                file.read_into(first, part)
                continue
            with source:
                source.seek(first - block.start)
                if source.readinto(part) != len(part):  # type: ignore[attr-defined]
                    raise OliveExtError(f"{source.name} shrank while it was being read. Run again.")
