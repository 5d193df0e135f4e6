"""The one writer: moves recipes' bytes to their places in files, in chunks, on several threads.

Every chunk has a fixed place, so the bytes depend on neither the number of threads nor the chunk size.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from olive_ext.common.files import flush_to_disk
from olive_ext.common.units import MIB
from olive_ext.weights.joint import Joint, Output
from olive_ext.weights.recipe import PIECE, Recipe, bands
from olive_ext.weights.resumption import Resumption

_PLAIN_CHUNK = 4 * PIECE
_MIN_STRIDED_ROWS = 1024
_THREAD_OVERHEAD = 3 * MIB
_ALLOCATOR_SLACK = 1.2
_POLL_SECONDS = 0.1


class Place(NamedTuple):
    file: str
    offset: int


@dataclass(frozen=True)
class Effort:
    threads: int
    band_bytes: int = 96 * MIB
    """How much of a transposed matrix one thread holds. A matrix that fits is read in a single sweep."""


class _Chunk(NamedTuple):
    task: Recipe | Joint
    rows: range
    columns: range


def task_of(recipe: Recipe) -> Recipe | Joint:
    return recipe.joint if isinstance(recipe, Output) else recipe


def tasks_of(recipes: Iterable[Recipe]) -> list[Recipe | Joint]:
    return list(dict.fromkeys(task_of(recipe) for recipe in recipes if recipe.size))


def matrix_of(task: Recipe | Joint) -> Recipe:
    return task.source if isinstance(task, Joint) else task


def _chunk_shape(task: Recipe | Joint, effort: Effort) -> tuple[int, int]:
    matrix = matrix_of(task)
    elements = effort.band_bytes // matrix.dtype.itemsize if matrix.strided else _PLAIN_CHUNK
    rows = max(1, elements // matrix.width)
    if isinstance(task, Joint):
        columns = matrix.width
    else:
        rows = min(matrix.height, max(rows, _MIN_STRIDED_ROWS if matrix.strided else 1))
        columns = min(matrix.width, max(1, elements // rows))
    count = -(-matrix.height // rows)
    return -(-matrix.height // count), columns


def _left_behind(task: Recipe | Joint) -> int:
    """How many of a thread's results may wait to be written while it goes on. Those of a quantizer are small."""
    return 2 if isinstance(task, Joint) and not task.source.strided else 0


def _chunks(tasks: list[Recipe | Joint], effort: Effort) -> Iterator[tuple[int, _Chunk]]:
    for index, task in enumerate(tasks):
        matrix = matrix_of(task)
        height, width = _chunk_shape(task, effort)
        for rows in bands(range(matrix.height), height):
            for columns in bands(range(matrix.width), width):
                yield index, _Chunk(task, rows, columns)


def working_bytes(recipes: Iterable[Recipe], effort: Effort) -> int:
    """The most memory that `write` can hold: every thread on one of the largest chunks."""
    needs: list[int] = []
    for task in tasks_of(recipes):
        rows, columns = _chunk_shape(task, effort)
        need = task.working_bytes(rows) if isinstance(task, Joint) else task.working_bytes(rows, columns)
        need += _left_behind(task) * _bytes_of(task) * rows // matrix_of(task).height
        needs += [need + _THREAD_OVERHEAD] * min(effort.threads, -(-matrix_of(task).size // (rows * columns)))
    return int(sum(sorted(needs)[-effort.threads :]) * _ALLOCATOR_SLACK)


def _results(chunk: _Chunk) -> Iterator[tuple[Recipe, int, np.ndarray]]:
    """Each run of bytes in a chunk: its tensor, its offset in that tensor, and its values."""
    task, rows, columns = chunk
    if isinstance(task, Joint):
        for output, values in zip(task.outputs, task.compute(rows), strict=True):
            row_bytes = output.nbytes // output.shape[0]
            _expect(output, values, len(rows) * row_bytes)
            yield output, rows.start * row_bytes, values
        return
    values = task.read(rows, columns)
    _expect(task, values, len(rows) * len(columns) * task.dtype.itemsize)
    runs = [(rows.start, values)] if len(columns) == task.width else zip(rows, values, strict=True)
    for row, run in runs:
        yield task, (row * task.width + columns.start) * task.dtype.itemsize, run


def _expect(recipe: Recipe, values: np.ndarray, nbytes: int) -> None:
    if values.dtype != recipe.dtype or values.nbytes != nbytes:
        raise AssertionError(f"{recipe.label} gave {values.nbytes} bytes of {values.dtype}, not {nbytes}")


class _Queue:
    """Hands out the chunks in order, and knows how many tasks at the front are wholly written."""

    def __init__(self, tasks: list[Recipe | Joint], effort: Effort) -> None:
        self._chunks, self._count = _chunks(tasks, effort), len(tasks)
        self._latest = 0
        self._open: list[int] = []

    def take(self) -> tuple[int, _Chunk | None]:
        self._latest, chunk = next(self._chunks, (self._count, None))
        self._open.append(self._latest)
        return self._latest, chunk

    def finish(self, index: int) -> None:
        self._open.remove(index)

    @property
    def done(self) -> int:
        return min(self._open, default=self._latest)


def _bytes_of(task: Recipe | Joint) -> int:
    return sum(output.nbytes for output in task.outputs) if isinstance(task, Joint) else task.nbytes


def write(
    folder: Path,
    places: Mapping[Recipe, Place],
    effort: Effort,
    advance: Callable[[int], None],
    resumption: Resumption | None = None,
    behind: Callable[[int], None] = lambda _: None,
) -> None:
    """Write each recipe at its place in files that exist under `folder`. `advance` is told of the bytes done, and
    `behind`, on a thread of its own, of how many tasks at the front are done."""
    tasks, skipped = tasks_of(places), resumption.skipped if resumption else 0
    if skipped:
        advance(sum(map(_bytes_of, tasks[:skipped])))
    queue, unflushed = _Queue(tasks[skipped:], effort), set[str]()
    turn, stop = threading.Lock(), threading.Event()

    open_file: dict[str, BinaryIO] = {}

    def put(index: int, results: list[tuple[Recipe, int, np.ndarray]]) -> None:
        """Runs on one thread. A file takes one write at a time, and the system would make the others spin."""
        done, names = 0, set()
        for recipe, offset, values in results:
            if place := places.get(recipe):
                if place.file not in open_file:
                    closing.close()
                    open_file.clear()
                    open_file[place.file] = closing.enter_context((folder / place.file).open("r+b"))
                file = open_file[place.file]
                file.seek(place.offset + offset)
                done += file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
                file.flush()
                names.add(place.file)
        results.clear()
        with turn:
            advance(done)
            unflushed.update(names)
            queue.finish(index)
            if resumption:
                resumption.on_done(queue.done)

    def work() -> None:
        under_way: list[Future[None]] = []
        while not stop.is_set():
            with turn:
                index, chunk = queue.take()
            if chunk is None:
                break
            under_way.append(scribe.submit(put, index, list(_results(chunk))))
            while len(under_way) > _left_behind(chunk.task):
                under_way.pop(0).result()
        for future in under_way:
            future.result()

    def flush_behind() -> None:
        """Lets the disk work while the processor does, so that little is left for the final flush."""
        stopped = False
        while not stopped:
            if (stopped := stop.wait(_POLL_SECONDS)) and not resumption:  # or else all that was done is recorded
                break
            with turn:
                names, done = list(unflushed), queue.done
                unflushed.clear()
            for name in names:
                flush_to_disk(folder / name)
            if resumption and names:
                resumption.record(done)
            behind(skipped + done)

    with ExitStack() as closing, ThreadPoolExecutor(1) as scribe, ThreadPoolExecutor(effort.threads + 1) as pool:
        try:
            flusher = pool.submit(flush_behind)
            pending = {pool.submit(work) for _ in range(effort.threads)}
            while pending:  # in short waits, because Windows cannot interrupt a long one
                finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
        finally:
            stop.set()
    flusher.result()
