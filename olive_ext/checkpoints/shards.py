"""The tensors of a Hugging Face checkpoint, in one file or in the shards that its index lists."""

from olive_ext.checkpoints.locations import refuse_gguf
from olive_ext.checkpoints.repository import Repository
from olive_ext.checkpoints.safetensors import read_safetensors
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.errors import OliveExtError, some
from olive_ext.weights.recipe import Recipe

_FORMATS = {"model.safetensors": read_safetensors, "pytorch_model.bin": read_torch_archive}


def has_weights(repository: Repository) -> bool:
    return any(name in repository.names or f"{name}.index.json" in repository.names for name in _FORMATS)


def read_tensors(repository: Repository) -> dict[str, Recipe]:
    for name, read in _FORMATS.items():
        if name in repository.names:
            return read(repository.file(name))
        index = f"{name}.index.json"
        if index not in repository.names:
            continue
        homes = repository.json(index).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
            raise OliveExtError(f"{index} in {repository.name} has no usable 'weight_map'. Download it again.")
        shards = {shard: read(repository.file(shard, index)) for shard in sorted(set(homes.values()))}
        tensors = {tensor: recipe for shard in shards.values() for tensor, recipe in shard.items()}
        for tensor, shard in homes.items():
            if tensor not in shards[shard]:
                raise OliveExtError(
                    f"Tensor '{tensor}' is missing from {shard}, where {index} puts it. The files of "
                    f"{repository.name} do not belong together; download them again."
                )
            tensors[tensor] = shards[shard][tensor]
        return tensors
    refuse_gguf(repository)
    others = [name for name in repository.names if name.endswith((".safetensors", ".bin", ".h5", ".msgpack"))]
    found = f" It has {some(others)}: shards need their index, and other formats are not read." if others else ""
    raise OliveExtError(
        f"{repository.name} has no model.safetensors, pytorch_model.bin or index of their shards.{found}"
    )
