"""The tensors of a file written by torch.save, read without importing or calling anything that its pickle names."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from olive_ext.checkpoints.repository import check_header_size
from olive_ext.common.documents import explain_impostor
from olive_ext.errors import OliveExtError
from olive_ext.weights.blob import Blob
from olive_ext.weights.layout import Window, transposed
from olive_ext.weights.recipe import Recipe, Stored

_STORAGES = {
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Double": np.float64,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}
_LOCAL_HEADER = struct.Struct("<26xHH")


class _View(NamedTuple):
    storage: tuple[str, str]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Describer(pickle.Unpickler):
    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(io.BytesIO(data))
        self._name = name

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: _View(*args[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return name.removesuffix("Storage")
        raise OliveExtError(
            f"{self._name} asks to run {module}.{name}. Only plain tensors are read from a pickle; "
            "use a safetensors copy of the model."
        )

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        return pid[1], pid[2]


def _recipe(blob: Blob, name: str, view: _View, start: int, available: int) -> Recipe:
    dtype, shape = np.dtype(_STORAGES[view.storage[0]]), tuple(view.shape)
    last = view.offset + sum((size - 1) * stride for size, stride in zip(shape, view.strides, strict=True))
    if all(shape) and (view.offset < 0 or (last + 1) * dtype.itemsize > available):
        raise ValueError(f"'{name}' lies outside its storage")
    start += view.offset * dtype.itemsize
    row_major = np.cumprod((1, *shape[:0:-1]))[::-1]
    if all(size == 1 or stride == plain for size, stride, plain in zip(shape, view.strides, row_major, strict=False)):
        return Stored(blob, start, dtype, shape, name)
    if len(shape) == 2 and view.strides == (1, shape[0]):
        return transposed(Stored(blob, start, dtype, shape[::-1], name))
    if len(shape) == 2 and view.strides[1] == 1 and view.strides[0] > shape[1]:
        skip = view.offset % view.strides[0]
        whole = Stored(blob, start - skip * dtype.itemsize, dtype, (shape[0], view.strides[0]), name)
        if skip + shape[1] <= whole.width:
            return Window(whole, range(shape[0]), range(skip, skip + shape[1]))
    raise OliveExtError(f"'{name}' in {blob.name} is not stored contiguously. Save the model again as safetensors.")


def read_torch_archive(blob: Blob) -> dict[str, Recipe]:
    head = blob.read(256)
    explain_impostor(head, blob.name)
    if head.startswith(b"\x80"):
        raise OliveExtError(f"{blob.name} is in the format of PyTorch before 1.6. Save the model again as safetensors.")
    try:
        with blob.open() as file, zipfile.ZipFile(file) as archive:
            index = next(entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl"))
            check_header_size(index.file_size, blob.name)
            tensors = {}
            for name, view in _Describer(archive.read(index), blob.name).load().items():
                if not isinstance(view, _View):
                    raise OliveExtError(f"'{name}' in {blob.name} is not a tensor. Save the model's state dict alone.")
                entry = archive.getinfo(f"{index.filename.removesuffix('.pkl')}/{view.storage[1]}")
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise OliveExtError(f"{blob.name} has been compressed again. Use the file that torch.save wrote.")
                file.seek(entry.header_offset)
                header = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                tensors[name] = _recipe(blob, name, view, entry.header_offset + header, entry.file_size)
            return tensors
    except OliveExtError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise OliveExtError(f"{blob.name} is cut short or damaged ({error}). Copy or download it again.") from error
