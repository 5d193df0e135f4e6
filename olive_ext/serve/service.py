"""Keeps a model stepping on a thread of its own, behind a queue of limited depth."""

import threading
from pathlib import Path
from typing import Any

from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import USUAL_CONTEXT
from olive_ext.runtime.folder import BuiltModel, read_folder
from olive_ext.runtime.generation import Generation
from olive_ext.runtime.model import Model

MAX_BATCH, MAX_QUEUE = 32, 128


class Busy(OliveExtError):
    pass


def usual_context(folder: BuiltModel) -> int:
    return min(folder.spec.context, USUAL_CONTEXT)


def load_for_serving(
    location: str | Path | BuiltModel, context: int | None = None, max_batch: int | None = None, **placing: Any
) -> Model:
    folder = location if isinstance(location, BuiltModel) else read_folder(location)
    return Model(folder, context=context or usual_context(folder), max_batch=max_batch or MAX_BATCH, **placing)


class Service:
    def __init__(self, model: Model, max_queue: int = MAX_QUEUE) -> None:
        self.model, self._max_queue = model, max_queue
        self.places = max_queue + model.max_batch
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="generation", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while not self._closed:
            self._wake.clear()
            if not self.model.scheduler.advance() and not self._closed:
                self._wake.wait()

    def running(self) -> list[Generation]:
        return [one for one in self.model.scheduler.cache.generations() if not one.finish_reason]

    def waiting(self) -> list[Generation]:
        return [one for one in list(self.model.scheduler.waiting) if not one.finish_reason]

    def require_room(self, count: int = 1) -> None:
        if count > self.places:
            raise OliveExtError(f"{count} answers are asked for at once, and this server takes {self.places} at most.")
        if self._closed:
            raise Busy("The server is shutting down.")
        if len(self.waiting()) + len(self.running()) + count > self.places:
            raise Busy(f"The server is busy, and its queue of {self._max_queue} is full. Try again shortly.")

    def submit(self, *generations: Generation) -> None:
        self.require_room(len(generations))
        self.model.scheduler.waiting.extend(generations)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        for generation in (*self.running(), *self.waiting()):
            generation.finish("error", OliveExtError("The server was shut down."))
