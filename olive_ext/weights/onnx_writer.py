"""Lays models out as files, which gives their exact sizes, and writes them."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import onnx

from olive_ext.common.files import content_digest, flush_to_disk
from olive_ext.common.units import GIB, MIB
from olive_ext.errors import OliveExtError
from olive_ext.formats import wire
from olive_ext.weights import writer
from olive_ext.weights.digest import TrailingDigest
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.resumption import Resumption
from olive_ext.weights.skeleton import SMALL_TENSOR, Skeleton, token_of
from olive_ext.weights.writer import Effort, Place

_PROTOBUF_LIMIT = 2 * GIB - MIB
_DIGEST_LETTERS = 12
_PAGE, _VECTOR = 4096, 64


@dataclass(frozen=True)
class Storage:
    external: bool = True
    """False keeps the weights inside the .onnx file, if protobuf's limit allows it."""
    one_file: bool = True
    data_name: str | None = None
    """By default the name holds a digest of the content, so new data never overwrites data that is in use."""
    threshold: int = SMALL_TENSOR


class Layout:
    """Where every byte of some models goes. Models in one layout share their equal weights."""

    def __init__(self, skeletons: Mapping[str, Skeleton], storage: Storage) -> None:
        self.skeletons = skeletons
        self.storage = storage
        self.places: dict[Recipe, Place] = {}
        self.data_sizes: dict[str, int] = {}
        self._stem = next(iter(skeletons)) if len(skeletons) == 1 else "model.onnx"
        self._graph_bytes = sum(skeleton.proto.ByteSize() for skeleton in skeletons.values())
        recipes = [recipe for skeleton in skeletons.values() for recipe in _in_order_of_use(skeleton)]
        self._inline = not storage.external and self._graph_bytes + sum(r.nbytes for r in recipes) < _PROTOBUF_LIMIT
        if storage.data_name and (self._inline or not storage.one_file):
            other = "save_as_external_data" if self._inline else "all_tensors_to_one_file"
            raise OliveExtError(f"'external_data_name' has no effect with '{other}' false. Remove one of them.")
        for recipe in recipes:
            if self._inline or recipe.nbytes < storage.threshold:
                self._graph_bytes += recipe.nbytes
            elif recipe not in self.places:
                name = f"{self._stem}.{0 if storage.one_file else len(self.places)}.partial"
                alignment = _PAGE if recipe.nbytes >= MIB else _VECTOR
                offset = -(-self.data_sizes.get(name, 0) // alignment) * alignment
                self.places[recipe] = Place(name, offset)
                self.data_sizes[name] = offset + recipe.nbytes
                self._graph_bytes += 72  # its reference to the file
        self.recipes = list(dict.fromkeys(recipes))

    @property
    def nbytes(self) -> int:
        return self._graph_bytes + sum(self.data_sizes.values())

    def write(
        self, folder: Path, effort: Effort, advance: Callable[[int], None], resumption: Resumption | None = None
    ) -> dict[str, str]:
        """Write the graphs and their data under `folder`, through to the disk. Returns each data file's digest."""
        unfinished = resumption.folder if resumption else folder
        for name in self.data_sizes:
            (unfinished / name).touch()
        if len(self.data_sizes) == 1:
            trailing = TrailingDigest(unfinished / next(iter(self.data_sizes)), self.places)
            writer.write(unfinished, self.places, effort, advance, resumption, trailing.follow)
        else:
            trailing = None
            writer.write(unfinished, self.places, effort, advance, resumption)
        finished = {name: self._finish(unfinished / name, folder, trailing) for name in self.data_sizes}
        final_names = {name: final for name, (final, _) in finished.items()}
        for name, skeleton in self.skeletons.items():
            self._write_graph(folder / name, skeleton, final_names, effort, advance)
        return dict(finished.values())

    def _finish(self, path: Path, folder: Path, trailing: TrailingDigest | None) -> tuple[str, str]:
        name = path.name
        if path.stat().st_size != self.data_sizes[name]:
            raise AssertionError(f"{path} has {path.stat().st_size} bytes, not {self.data_sizes[name]}")
        with ThreadPoolExecutor(1) as pool:
            flushed = pool.submit(flush_to_disk, path)
            digest = trailing.finish() if trailing else content_digest(path)
            flushed.result()
        chosen = self.storage.data_name if self.storage.one_file else None
        final = chosen or f"{self._stem}.{digest[:_DIGEST_LETTERS]}.data"
        path.replace(folder / final)
        return final, digest

    def _write_graph(
        self, path: Path, skeleton: Skeleton, names: dict[str, str], effort: Effort, advance: Callable[[int], None]
    ) -> None:
        proto = onnx.ModelProto()
        proto.CopyFrom(skeleton.proto)
        appended: list[tuple[bytes, Recipe]] = []
        for index, token in reversed(_placeholders(skeleton)):
            tensor, recipe = proto.graph.initializer[index], skeleton.recipes[token]
            tensor.ClearField("external_data")
            if place := self.places.get(recipe):
                for key, value in (("location", names[place.file]), ("offset", place.offset)):
                    tensor.external_data.add(key=key, value=str(value))
                tensor.external_data.add(key="length", value=str(recipe.nbytes))
                continue
            tensor.ClearField("data_location")
            if recipe.nbytes < SMALL_TENSOR:
                tensor.raw_data = recipe.array().tobytes()
            else:
                appended.insert(0, (tensor.SerializeToString(), recipe))
                del proto.graph.initializer[index]

        # Protobuf merges repeated messages, so a large inline tensor is streamed in as one more piece of the graph.
        rounds: list[dict[Recipe, Place]] = []
        with path.open("wb") as file:
            file.write(proto.SerializeToString(deterministic=True))
            for head, recipe in appended:
                head += wire.field_header(wire.RAW_DATA, recipe.nbytes)
                for field in (wire.INITIALIZER, wire.GRAPH):
                    head = wire.field_header(field, len(head) + recipe.nbytes) + head
                file.write(head)
                if all(recipe in places for places in rounds):
                    rounds.append({})
                next(places for places in rounds if recipe not in places)[recipe] = Place(path.name, file.tell())
                file.seek(recipe.nbytes, os.SEEK_CUR)
        for places in rounds:
            writer.write(path.parent, places, effort, advance)
        flush_to_disk(path)


def _in_order_of_use(skeleton: Skeleton) -> list[Recipe]:
    """So a checkpoint is read layer by layer, while the output grows at its end."""
    graph = skeleton.proto.graph
    first_use = {name: index for index, node in reversed(list(enumerate(graph.node))) for name in node.input}
    ordered = sorted(_placeholders(skeleton), key=lambda entry: first_use.get(graph.initializer[entry[0]].name, 0))
    return [skeleton.recipes[token] for _, token in ordered]


def _placeholders(skeleton: Skeleton) -> list[tuple[int, str]]:
    tokens = enumerate(map(token_of, skeleton.proto.graph.initializer))
    return [(index, token) for index, token in tokens if token]
