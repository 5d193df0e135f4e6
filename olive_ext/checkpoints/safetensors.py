"""The tensors of a safetensors file, from its header alone."""

import ml_dtypes
import numpy as np

from olive_ext.checkpoints.repository import check_header_size
from olive_ext.common.documents import explain_impostor, parse_json
from olive_ext.errors import OliveExtError
from olive_ext.weights.blob import Blob
from olive_ext.weights.recipe import Recipe, Stored

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


def read_safetensors(blob: Blob) -> dict[str, Recipe]:
    with blob.open() as file:
        head = file.read(256)
        explain_impostor(head, blob.name)
        length = int.from_bytes(head[:8], "little")
        check_header_size(length, blob.name)
        if blob.size < 8 + max(length, 2):
            raise OliveExtError(f"{blob.name} is cut short inside its header. Copy or download it again.")
        file.seek(8)
        header = parse_json(file.read(length), f"The header of {blob.name}")
    header.pop("__metadata__", None)
    tensors: dict[str, Recipe] = {}
    for name, entry in header.items():
        damaged = OliveExtError(f"{blob.name} is damaged: its header's entry for '{name}' is wrong. Download it again.")
        try:
            kind, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        except TypeError, KeyError, ValueError:
            raise damaged from None
        if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            raise damaged
        if kind not in _DTYPES:
            raise OliveExtError(f"'{name}' in {blob.name} has the type {kind}, which is not supported.")
        tensors[name] = Stored(blob, 8 + length + start, _DTYPES[kind], shape, name)
        if tensors[name].nbytes != end - start:
            raise damaged
    return tensors
