"""An output folder that holds one whole model at a time, beside whatever else the user keeps there.

A build is written to a staging folder inside it. Data files have their content's digest in their names, so they move
in beside the old ones, and replacing the graph is the one step that changes the model. If a config or tokenizer
changes too, the old graph is taken away first, so that the folder never holds a mixture that would load.
"""

import filecmp
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from olive_ext.common.console import say
from olive_ext.common.documents import dump_json, read_json
from olive_ext.common.files import content_digest, files_under, flush_to_disk, locked, write_atomically
from olive_ext.errors import OliveExtError, some
from olive_ext.formats.companions import Companion
from olive_ext.formats.manifest import INCOMING, MANIFEST, OUTGOING, STAGING, Manifest
from olive_ext.formats.paths import relative_name

_SET_ASIDE = "replaced"
_UNFINISHED = ".olive-ext.unfinished"
_STOCK_DESCRIPTION = "model_config.json"


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / STAGING
        self._new, self._old = self._work / INCOMING, self._work / OUTGOING
        self._journal = self._work / "journal.json"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder, and finish or clear away what a killed run left."""
        with locked(self.path):
            if self._journal.is_file():
                self._finish()
            self._clear()
            yield

    def _clear(self) -> None:
        self._journal.unlink(missing_ok=True)  # first, so that a half-cleared staging is never taken as whole
        if self._work.exists():
            shutil.rmtree(self._work, ignore_errors=True)

    def unfinished_bytes(self) -> int:
        """The disk that an unfinished build takes, which the next one uses or frees."""
        total = 0
        for path in (self.path / _UNFINISHED).rglob("*"):
            with suppress(FileNotFoundError):  # a run is at work there
                total += path.stat().st_size if path.is_file() else 0
        return total

    def discard_unfinished(self) -> None:
        shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)

    @contextmanager
    def unfinished(self, key: str, *, resume: bool) -> Iterator[Path]:
        """A folder for the build `key`. Unlike the staging folder, it outlasts a failure or a kill."""
        folder = self.path / _UNFINISHED / key
        if not (resume and folder.is_dir()):
            self.discard_unfinished()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except BaseException:
            say(f"What is done so far stays in {folder.parent}. The same command goes on from there.")
            raise
        self.discard_unfinished()

    def files(self) -> list[str]:
        """The files of the model that is there."""
        return list(Manifest.of(self.path).entries)

    def _is_stock_output(self) -> bool:
        """Stock Olive describes its model beside it."""
        with suppress(OliveExtError):
            described = {} if (self.path / MANIFEST).exists() else read_json(self.path / _STOCK_DESCRIPTION)
            is_model = str(described.get("type")).lower() in ("onnxmodel", "compositemodel")
            return is_model and isinstance(described.get("config"), dict) and "model_path" in described["config"]
        return False

    def refuse_clashes(self, names: Collection[str], inputs: Iterable[Path]) -> None:
        """Refuse to write `names` if that would change an input or a file of the user's."""
        ours = self.files()
        at_risk = {(self.path / name).resolve() for name in (*names, *ours)}
        if endangered := [str(path) for path in inputs if path.resolve() in at_risk]:
            raise OliveExtError(
                f"Writing to {self.path} would replace the input {some(endangered, 2)}. Choose another -o."
            )
        others = [name for name in names if name not in ours and (self.path / name).exists()]
        if others and not self._is_stock_output():
            raise OliveExtError(
                f"{self.path} already has {some(others)}, which no run put there. Move them, or choose another -o."
            )

    def _edits_to_keep(self) -> list[str]:
        """The user's edits of files that the staged model has as they were built. Any other edit is refused."""
        manifest, kept = Manifest.of(self.path), []
        for name in filter(manifest.is_editable, manifest.files):
            mine, new = self.path / name, self._new / name
            if not mine.is_file() or not manifest.damage([name]) or (new.is_file() and filecmp.cmp(mine, new, False)):
                continue
            if not new.is_file() or content_digest(new) != manifest.files[name]["xxh3_128"]:
                raise OliveExtError(
                    f"{mine} was edited, and the new model {'brings another' if new.is_file() else 'has none'}. "
                    "Move it away and edit the new one, or choose another -o."
                )
            kept.append(name)
        return kept

    def _to_set_aside(self, names: Iterable[str]) -> list[str]:
        """What would be overwritten though no run of ours wrote it so. Damaged tensor data is not worth keeping."""
        manifest = Manifest.of(self.path)
        strangers = [name for name in names if name not in manifest.entries and (self.path / name).is_file()]
        texts = (name for name in manifest.fixed_files if name.endswith((".json", ".onnx")))
        changed = [name for name in texts if (self.path / name).is_file() and manifest.damage([name])]
        return [
            name
            for name in (*strangers, *changed)
            if not ((self._new / name).is_file() and filecmp.cmp(self.path / name, self._new / name, shallow=False))
        ]

    @contextmanager
    def staging(self, companions: Mapping[str, Companion] | None = None) -> Iterator[Path]:
        """A folder for the next model, with `companions` already in it."""
        self._new.mkdir(parents=True)
        try:
            for name, companion in (companions or {}).items():
                (self._new / name).parent.mkdir(parents=True, exist_ok=True)
                companion.write(self._new / name)
            if companions:
                self._edits_to_keep()  # which refuses before the weights are written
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
        kept, aside = self._edits_to_keep(), self._to_set_aside(files)
        for name in kept:
            (self._new / name).unlink()
        spare = next(name for n in count(1) if not (self.path / (name := f"{_SET_ASIDE}_{n}")).exists())
        manifest = Manifest(self.path, files, dict(facts))
        write_atomically(self._new / MANIFEST, dump_json(manifest.to_json()))
        moves = {"earlier": self.files(), "aside": {name: f"{spare}/{name}" for name in aside}}
        write_atomically(self._journal, dump_json(manifest.to_json() | moves))
        self._finish()
        if kept:
            say(f"Your edits of {some(kept)} are kept.")
        if aside:
            say(f"No run wrote {some(aside)} as found. Look in {self.path / spare} if you need them.")

    def _finish(self) -> None:
        """On a thread of its own, which Ctrl-C does not reach."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._move_in).result()

    def _move_in(self) -> None:
        """Every step can be repeated, so the next run finishes what a killed one began."""
        journal, where = Manifest.read(self._journal), str(self._journal)
        earlier = [relative_name(name, where) for name in journal.facts["earlier"]]
        aside = {relative_name(a, where): relative_name(b, where) for a, b in journal.facts.get("aside", {}).items()}
        waiting = [name for name in journal.entries if (self._new / name).is_file()]
        graphs = [name for name in waiting if name.endswith(".onnx")]
        unseen = [n for n in waiting if n not in graphs and not n.endswith((".json", ".jinja"))]
        fresh = [name for name in unseen if not (self.path / name).exists()]
        changed = [
            name
            for name in waiting
            if name not in (*graphs, *fresh)
            and not ((self.path / name).exists() and filecmp.cmp(self.path / name, self._new / name, shallow=False))
        ]
        obsolete = [name for name in earlier if name not in journal.entries]
        changed += [name for name in obsolete if name.endswith((".json", ".jinja"))]
        done: list[tuple[Path, Path]] = []

        def move(source: Path, target: Path) -> None:
            if source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                done.append((source, target))

        def take_away(name: str) -> None:
            move(self.path / name, self.path / aside[name] if name in aside else self._old / name)

        def exchange(*names: str) -> None:
            for name in (name for name in names if (self._new / name).exists() or name in obsolete):
                take_away(name)
                move(self._new / name, self.path / name)

        try:
            exchange(*fresh, MANIFEST)
            if changed or aside or len(graphs) > 1:
                for name in (*graphs, *(name for name in obsolete if name.endswith(".onnx"))):
                    take_away(name)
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
        self._clear()

    def _retire(self, obsolete: list[str]) -> None:
        for name in obsolete:
            try:
                (self.path / name).unlink(missing_ok=True)
            except PermissionError:  # Windows, while a server has the old data mapped
                manifest = Manifest.of(self.path)
                manifest.entries[name] = {"obsolete": True}
                write_atomically(self.path / MANIFEST, dump_json(manifest.to_json()), scratch=self._work)
                say(f"{self.path / name} is still in use; the next build there removes it.")
