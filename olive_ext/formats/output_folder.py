"""An output folder that holds one whole model at a time, beside whatever else the user keeps there.

A build is written to a staging folder inside it. Data files have their content's digest in their names, so they move
in beside the old ones, and replacing the graph is the one step that changes the model. If a config or tokenizer
changes too, the old graph is taken away first, so that the folder never holds a mixture that would load.
"""

import filecmp
import shutil
import signal
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from olive_ext.common.console import say
from olive_ext.common.documents import dump_json
from olive_ext.common.files import content_digest, files_under, flush_to_disk, locked
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.companions import Companion
from olive_ext.formats.manifest import FORMAT, MANIFEST, read_manifest, relative_name

_WORK = ".olive-ext.partial"


def _write_whole(path: Path, document: Mapping[str, Any]) -> Path:
    draft = path.with_suffix(".draft")
    draft.write_bytes(dump_json(document))
    flush_to_disk(draft)
    return draft.replace(path)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and termination back until the block is over."""
    held: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    handlers = {kind: signal.signal(kind, lambda number, _: held.append(number)) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
    if held:
        signal.raise_signal(held[0])


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / _WORK
        self._new, self._old = self._work / "new", self._work / "old"
        self._journal = self._work / "journal.json"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder, and finish or clear away what a killed run left."""
        with locked(self.path):
            if self._journal.is_file():
                with _uninterrupted():
                    self._move_in()
            self._clear()
            yield

    def _clear(self) -> None:
        self._journal.unlink(missing_ok=True)  # first, so that a half-cleared staging is never taken as whole
        if self._work.exists():
            shutil.rmtree(self._work, ignore_errors=True)

    def files(self) -> list[str]:
        """The files of the model that is there."""
        return list(read_manifest(self.path / MANIFEST)["files"])

    def _replaceable(self, names: Iterable[str]) -> set[str]:
        """Our own files, and those of an earlier output of stock Olive, which describes itself beside them."""
        from_stock = (self.path / "model_config.json").is_file() and not (self.path / MANIFEST).exists()
        return {*self.files(), *(names if from_stock else ())}

    def refuse_clashes(self, names: Collection[str], inputs: Iterable[Path]) -> None:
        """Refuse to write `names` if that would change an input or a file of the user's."""
        replaceable = self._replaceable(names)
        at_risk = {(self.path / name).resolve() for name in (*names, *replaceable)}
        if endangered := [str(path) for path in inputs if path.resolve() in at_risk]:
            raise OliveExtError(
                f"Writing to {self.path} would replace the input {some(endangered, 2)}. Choose another -o."
            )
        if others := [name for name in names if name not in replaceable and (self.path / name).exists()]:
            raise OliveExtError(
                f"{self.path} already has {some(others)}, which no run put there. Move them, or choose another -o."
            )

    @contextmanager
    def staging(self, companions: Mapping[str, Companion] | None = None) -> Iterator[Path]:
        """A folder for the next model, with `companions` already in it."""
        self._new.mkdir(parents=True)
        try:
            for name, companion in (companions or {}).items():
                (self._new / name).parent.mkdir(parents=True, exist_ok=True)
                companion.write(self._new / name)
            yield self._new
        finally:
            self._clear()

    def commit(self, digests: Mapping[str, str], facts: Mapping[str, Any], *, flushed: bool = True) -> None:
        """Make the staged files the folder's model. `digests` has those that are hashed, and perhaps on the disk."""
        files = {}
        for name in files_under(self._new):
            if name not in digests or not flushed:
                flush_to_disk(self._new / name)
            digest = digests.get(name) or content_digest(self._new / name)
            files[name] = {"size": (self._new / name).stat().st_size, "xxh3_128": digest}
        _write_whole(self._new / MANIFEST, {"format": FORMAT, **facts, "files": files})
        with _uninterrupted():
            _write_whole(self._journal, {"format": FORMAT, "files": files, "earlier": self.files()})
            self._move_in()
            self._clear()

    def _move_in(self) -> None:
        """Every step can be repeated, so the next run finishes what a killed one began."""
        journal = read_manifest(self._journal)
        wanted, earlier = journal["files"], [relative_name(name, str(self._journal)) for name in journal["earlier"]]
        waiting = [name for name in wanted if (self._new / name).is_file()]
        graphs = [name for name in waiting if name.endswith(".onnx")]
        fresh = [name for name in waiting if name not in graphs and not (self.path / name).exists()]
        changed = [
            name
            for name in waiting
            if name not in (*graphs, *fresh) and not filecmp.cmp(self.path / name, self._new / name, shallow=False)
        ]
        obsolete = [name for name in earlier if name not in wanted]
        done: list[tuple[Path, Path]] = []

        def move(source: Path, target: Path) -> None:
            if source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                done.append((source, target))

        def exchange(*names: str) -> None:
            for name in (name for name in names if (self._new / name).exists()):
                move(self.path / name, self._old / name)
                move(self._new / name, self.path / name)

        try:
            exchange(*fresh, MANIFEST)
            if changed or len(graphs) > 1:
                for name in (*graphs, *(name for name in obsolete if name.endswith(".onnx"))):
                    move(self.path / name, self._old / name)
            exchange(*changed)
            for name in graphs:
                move(self._new / name, self.path / name)
        except OSError as error:
            for source, target in reversed(done):
                target.replace(source)
            if isinstance(error, PermissionError):
                raise OliveExtError(
                    f"The model in {self.path} cannot be replaced ({error}), and is unchanged. "
                    "Close the program that has it open, or choose another -o."
                ) from error
            raise
        self._retire(sorted(obsolete, key=lambda name: not name.endswith(".onnx")))

    def _retire(self, obsolete: list[str]) -> None:
        for name in obsolete:
            try:
                (self.path / name).unlink(missing_ok=True)
            except PermissionError:  # Windows, while a server has the old data mapped
                manifest = read_manifest(self.path / MANIFEST)
                manifest["files"][name] = {"obsolete": True}
                _write_whole(self._work / MANIFEST, manifest).replace(self.path / MANIFEST)
                say(f"{self.path / name} is still in use; the next build there removes it.")
