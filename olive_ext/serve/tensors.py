"""The bodies of Triton's /infer: named tensors, in JSON or with their bytes behind it."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from olive_ext.common.documents import parse_json
from olive_ext.serve.ensemble import OUTPUTS
from olive_ext.serve.fields import BadField

HEADER_LENGTH = "Inference-Header-Content-Length"


def _strings(data: bytes) -> Iterator[str]:
    start = 0
    while start < len(data):
        (length,) = struct.unpack_from("<I", data, start)
        start += 4 + length
        yield data[start - length : start].decode()


def read_inputs(body: bytes, header_length: str | None) -> tuple[dict[str, Any], list[str]]:
    """The ensemble's fields, and the names of the outputs that are asked for."""
    start = int(header_length) if header_length and header_length.isdecimal() else len(body)
    header = parse_json(body[:start], "The request's body")
    fields: dict[str, Any] = {"id": header.get("id")}
    try:
        for tensor in header["inputs"]:
            size, kind = (tensor.get("parameters") or {}).get("binary_data_size"), tensor["datatype"]
            if size is None:
                fields[str(tensor["name"])] = np.array(tensor["data"], object).ravel().tolist()
                continue
            data, start = body[start : start + size], start + size
            numbers = kind != "BYTES" and np.frombuffer(data, kind.lower().replace("fp", "float"))
            fields[str(tensor["name"])] = list(_strings(data)) if numbers is False else numbers.tolist()
        wanted = [str(tensor["name"]) for tensor in header.get("outputs") or ()]
    except (KeyError, TypeError, AttributeError, ValueError, struct.error) as error:
        raise BadField(f"'inputs' must list tensors, each with a name, datatype and data ({error!r}).", None) from None
    if unknown := next((name for name in wanted if name not in OUTPUTS), None):
        raise BadField(f"There is no output '{unknown}'; there are {', '.join(OUTPUTS)}.", unknown)
    return fields, wanted


def output_tensors(outputs: Mapping[str, Any], wanted: list[str]) -> list[dict[str, Any]]:
    listed = {name: value if isinstance(value, list) else [value] for name, value in outputs.items()}
    return [
        {"name": name, "datatype": OUTPUTS[name], "shape": [len(data)], "data": data}
        for name, data in listed.items()
        if name in wanted or not wanted
    ]
