"""A job's folder: its runs, the model that was last accepted, and the last one that could chat."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from olive_ext.errors import OliveExtError
from olive_ext.formats.footprint import unique_stamp
from olive_ext.formats.manifest import MANIFEST, Manifest
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.nightly.jobs import Retention
from olive_ext.workflow.delivery import copy_built

MODEL, FOOTPRINTS, LOG = "model", "footprints", "log.txt"
_RECORD, _FORMAT = "nightly", 1
_RUN_NAME = "????????T??????Z_??????"
_DAY = 86_400


class JobFolder:
    def __init__(self, night_folder: Path, name: str) -> None:
        self.path = night_folder / "jobs" / name
        self.accepted = self.path / "accepted"
        self.last_chatting = self.path / "last_chatting"
        """It stays until a model that answers is promoted."""

    def record(self) -> dict[str, Any] | None:
        """Of the accepted model, without a look at its files."""
        with suppress(OliveExtError, OSError):
            return Manifest.of(self.accepted).facts.get(_RECORD)
        return None

    def last_accepted(self) -> dict[str, Any] | None:
        """Its record is part of its manifest, so that a model and its figures change in one step."""
        with OutputFolder(self.accepted).held():  # which finishes a promotion that a kill cut short
            manifest = Manifest.of(self.accepted)
            record = manifest.facts.get(_RECORD)
            return record and record | {"intact": manifest.damage(manifest.fixed_files) is None}

    def new_run(self) -> Path:
        run = self.path / "runs" / unique_stamp()
        run.mkdir(parents=True)
        return run

    def promote(self, run: Path, record: dict[str, Any]) -> None:
        with OutputFolder(self.accepted).held():
            copy_built(
                Manifest.of(run / MODEL), self.accepted, **{_RECORD: {"format": _FORMAT, "run": run.name, **record}}
            )

    def model_of(self, run: str) -> Path:
        return self.path / "runs" / run / MODEL

    def keep_chatting(self, *copies: Path) -> None:
        """Puts the first whole one of a model's copies beyond retention's reach."""
        for manifest in map(Manifest.of, copies):
            if manifest.files and manifest.damage(manifest.fixed_files) is None:
                with OutputFolder(self.last_chatting).held():
                    return copy_built(manifest, self.last_chatting)

    def prune(self, retention: Retention, spared: str | None = None) -> None:
        """The accepted model is a copy of its own, and always stays. So does the run named `spared`."""
        runs = sorted((self.path / "runs").glob(_RUN_NAME), key=_started, reverse=True)
        whole = [run for run in runs if (run / MODEL / MANIFEST).is_file()][: retention.models]
        for run in (run for run in runs if run.name != spared):
            with suppress(OSError):  # Windows, while something has it open; the next night tries again
                if time.time() - _started(run) > retention.days * _DAY:
                    shutil.rmtree(run)
                elif run not in whole and (run / MODEL).exists():
                    shutil.rmtree(run / MODEL)


def _started(run: Path) -> float:
    return ((run / LOG) if (run / LOG).exists() else run).stat().st_mtime
