"""The list of a built model's files, with its spec. It lies in the model's folder."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
from pydantic import ValidationError

from olive_ext.common.documents import dump_json, parse_json
from olive_ext.common.files import content_digest
from olive_ext.errors import OliveExtError
from olive_ext.formats.paths import relative_name
from olive_ext.formats.spec import STAGES, ModelSpec

MANIFEST = "olive_ext.json"
FORMAT = 2
STAGING, INCOMING, OUTGOING = ".olive-ext.partial", "new", "old"
"""Where a build in progress keeps the files that it brings, and those that it has replaced."""
_TEXTS = (".json", ".jinja", ".md", ".txt", ".yml", ".pbtxt", ".py")
_FIXED_TEXTS = ("tokenizer.json", STAGES)


def _unreadable(path: Path) -> OliveExtError:
    return OliveExtError(f"{path} was written by a newer olive-ext, or is damaged. Upgrade, or use another folder.")


@dataclass(frozen=True)
class Manifest:
    """Empty for a folder that another tool wrote."""

    folder: Path
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    """With the files of an earlier model that could not be removed yet."""
    facts: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path, folder: Path | None = None) -> "Manifest":
        try:
            facts = parse_json(path.read_bytes(), str(path))
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder or path.parent)
        entries, version = facts.pop("files", None), facts.pop("format", None)
        if version not in range(1, FORMAT + 1) or not isinstance(entries, dict):
            raise _unreadable(path)
        if not all(
            isinstance(entry, dict) and ("size" in entry) == ("xxh3_128" in entry) for entry in entries.values()
        ):
            raise _unreadable(path)
        entries = {relative_name(name, str(path)): entry for name, entry in entries.items()}
        return cls(folder or path.parent, entries, facts, version)

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        """That of the model in the folder, which stays the earlier one until a build has moved its graph in."""
        earlier = folder / STAGING / OUTGOING / MANIFEST
        pending = earlier.is_file() and any((folder / STAGING / INCOMING).glob("*.onnx"))
        return cls.read(earlier if pending else folder / MANIFEST, folder)

    def to_json(self) -> dict[str, Any]:
        return {"format": self.format, **self.facts, "files": self.entries}

    @property
    def files(self) -> dict[str, dict[str, Any]]:
        """Each file's size and digest."""
        return {name: entry for name, entry in self.entries.items() if "size" in entry}

    @property
    def provider(self) -> str | None:
        return self.facts.get("provider")

    @cached_property
    def spec(self) -> ModelSpec | None:
        try:
            spec = ModelSpec.model_validate(self.facts["spec"]) if "spec" in self.facts else None
        except ValidationError:
            raise _unreadable(self.folder / MANIFEST) from None
        for name in (*spec.weight_files, *(graph.file for graph in spec.graphs)) if spec else ():
            relative_name(name, str(self.folder / MANIFEST))
        return spec

    def described(self) -> ModelSpec:
        """The spec, which is made from the files if the folder has none."""
        if self.spec:
            return self.spec
        from olive_ext.formats.adapter import adapted_spec

        return adapted_spec(self.folder, self.provider, outdated=self.format == 1)

    @property
    def content(self) -> str | None:
        """One digest for all of the model's files."""
        return xxhash.xxh3_64_hexdigest(dump_json(sorted(self.files.items()))) if self.files else None

    def is_editable(self, name: str) -> bool:
        """Whether a user may change the file on purpose, as with a template or a config."""
        is_text = name.endswith(_TEXTS) and PurePosixPath(name).name not in _FIXED_TEXTS
        return is_text and not (self.spec and name in self.spec.weight_files)

    def size_fault(self, name: str) -> str | None:
        path, built = self.folder / name, self.files[name]["size"]
        if not path.is_file():
            return f"{path} is gone"
        size = path.stat().st_size
        return None if size == built else f"{path} has changed: it has {size} bytes, and was built with {built}"

    def damage(self, names: Iterable[str] | None = None) -> str | None:
        """The first of these files, or of all, that is not as it was built. Reads every byte."""
        for name in self.files if names is None else names:
            if fault := self.size_fault(name):
                return fault
            if content_digest(self.folder / name) != self.files[name]["xxh3_128"]:
                return f"{self.folder / name} has changed"
        return None

    @property
    def fixed_files(self) -> list[str]:
        return [name for name in self.files if not self.is_editable(name)]
