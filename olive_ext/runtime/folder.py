"""A built model's folder, read at one moment and checked against its manifest."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from olive_ext.common.documents import parse_json
from olive_ext.common.files import stamps
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.configs import CONFIG, GENERATION_CONFIG, end_ids_in, positive
from olive_ext.formats.manifest import Manifest
from olive_ext.formats.spec import GENAI_CONFIG, ModelSpec

TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
_TEXTS = (CONFIG, GENERATION_CONFIG, GENAI_CONFIG, TEMPLATE, "tokenizer_config.json", "special_tokens_map.json")


class Rebuilt(OliveExtError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was rebuilt while it was being read. Load it again.")


@dataclass(frozen=True)
class BuiltModel:
    path: Path
    manifest: Manifest
    spec: ModelSpec
    texts: dict[str, bytes]
    """The configs and the template. They are read at once, so that a later rebuild cannot mix with this model."""
    stamps: dict[str, str | None]
    """Of the files that are read later."""

    @property
    def vocab(self) -> int:
        assert self.spec.vocab
        return self.spec.vocab

    def config(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return parse_json(self.texts[name], str(self.path / name)) if name in self.texts else {}

    def require_unchanged(self) -> None:
        if stamps(self.path, list(self.stamps)) != self.stamps:
            raise Rebuilt(self.path)

    def _refuse(self, damage: str | None) -> None:
        if Manifest.of(self.path).content != self.manifest.content:
            raise Rebuilt(self.path)
        if damage:
            raise OliveExtError(f"{damage}. The folder is damaged, or mixes two models. Copy or build it again.")

    def read_tokenizer(self) -> bytes:
        path, entry = self.path / TOKENIZER, self.manifest.files.get(TOKENIZER)
        if not path.is_file():
            raise OliveExtError(f"{self.path} has no {TOKENIZER}. Copy it there from the checkpoint.")
        content = path.read_bytes()
        if entry and xxhash.xxh3_128_hexdigest(content) != entry["xxh3_128"]:
            self._refuse(f"{path} has changed")
        return content

    @contextmanager
    def verified(self) -> Iterator[None]:
        """For loading the model in the block. Its tensors are hashed meanwhile, on another core."""
        graphs = [graph.file for graph in self.spec.graphs if graph.file in self.manifest.files]
        self._refuse(self.manifest.damage(graphs))
        others = [name for name in self.manifest.fixed_files if name not in graphs]
        with ThreadPoolExecutor(1) as pool:
            damage = pool.submit(self.manifest.damage, others)
            try:
                yield
            except OliveExtError:  # which damage or a rebuild may have caused
                self._refuse(damage.result())
                raise
        self._refuse(damage.result())
        self.require_unchanged()


def _with_edits(folder: BuiltModel) -> ModelSpec:
    """An edited config may add end tokens or shorten the context. It cannot change what the graph is."""
    spec, files = folder.spec, folder.manifest.files
    edited = {
        name: folder.config(name)
        for name in (GENAI_CONFIG, GENERATION_CONFIG, CONFIG)
        if name in folder.texts and xxhash.xxh3_128_hexdigest(folder.texts[name]) != files.get(name, {}).get("xxh3_128")
    }
    for name, config in edited.items():
        config = config["model"] if name == GENAI_CONFIG and isinstance(config.get("model"), dict) else config
        if positive(config, "vocab_size") not in (None, spec.vocab):
            raise OliveExtError(f"{folder.path / name} is another model's. Copy or build the folder again.")
        context = min(positive(config, "context_length", "max_position_embeddings") or spec.context, spec.context)
        ends = tuple(dict.fromkeys((*spec.end_ids, *end_ids_in([config]))))
        spec = spec.model_copy(update={"context": context if name == GENAI_CONFIG else spec.context, "end_ids": ends})
    return spec


def _located(location: str | Path) -> Path:
    path = Path(location).expanduser()
    if path.is_file() and path.suffix == ".onnx" and len(list(path.parent.glob("*.onnx"))) == 1:
        return path.parent
    if not path.is_dir():
        siblings = [entry.name for entry in path.parent.iterdir() if entry.is_dir()] if path.parent.is_dir() else []
        raise OliveExtError(
            f"There is no folder '{location}'.{nearest(path.name, siblings)} Give one that `olive-ext run` built."
        )
    return path


def read_folder(location: str | Path, *, embeds: bool | None = False) -> BuiltModel:
    """Raises unless its model embeds or generates, as asked; None takes either. Only sizes are checked here."""
    path = _located(location)
    manifest, texts = Manifest.of(path), {}
    marks = stamps(path, manifest.fixed_files)
    if fault := next(filter(None, map(manifest.size_fault, manifest.fixed_files)), None):
        if Manifest.of(path).content != manifest.content:
            raise Rebuilt(path)
        raise OliveExtError(f"{fault}. Copy or build the model again.")
    for name in _TEXTS:
        with suppress(FileNotFoundError):
            texts[name] = (path / name).read_bytes()
    spec = manifest.described()
    if embeds and not spec.embedding:
        raise OliveExtError(f"{path} holds no embedding model. Build one with the workflow embeddings.")
    if (embeds is False or not spec.embedding) and (reason := spec.why_not_generative):
        raise OliveExtError(f"{path} {reason}")
    folder = BuiltModel(path, manifest, spec, texts, marks)
    return BuiltModel(path, manifest, _with_edits(folder), texts, marks) if manifest.spec else folder
