"""Just enough of protobuf's wire format to step over, and to append, tensors too large to hold."""

from collections.abc import Callable
from typing import BinaryIO

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 100

# For each ONNX message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {},
}
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
_LITTLE_ENDIAN_DATA = (RAW_DATA, 4, 10)  # packed float_data and double_data have the layout of raw_data


def _encode(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(out) + bytes([number])


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes in field `number`."""
    return _encode(number << 3 | _BYTES) + _encode(length)


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number does not end")


def without_large_data(
    file: BinaryIO, end: int, threshold: int, refer: Callable[[int, int], bytes], kind: str = "model", depth: int = 0
) -> bytes:
    """The message from here to `end`, with each tensor's large data replaced by `refer(offset, length)`."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} messages deep")
    out = bytearray()
    while file.tell() < end:
        key = _varint(file)
        number, wire_type = key >> 3, key & 7
        if not number or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            raise ValueError("it is not a protobuf message")
        if wire_type == _VARINT:
            out += _encode(key) + _encode(_varint(file))
            continue
        length = _varint(file) if wire_type == _BYTES else 8 if wire_type == _FIXED64 else 4
        start = file.tell()
        if start + length > end:
            raise ValueError("it is cut short")
        if wire_type != _BYTES:
            out += _encode(key) + file.read(length)
        elif length >= threshold and kind == "tensor" and number in _LITTLE_ENDIAN_DATA:
            out += refer(start, length)
            file.seek(start + length)
        else:
            child = _CHILDREN[kind].get(number) if length >= threshold else None
            body = (
                without_large_data(file, start + length, threshold, refer, child, depth + 1)
                if child
                else file.read(length)
            )
            out += field_header(number, len(body)) + body
    return bytes(out)


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """From the numbers and the values of its fields."""

    def encoded(number: int, value: int | str | bytes) -> bytes:
        if isinstance(value, int):
            return _encode(number << 3 | _VARINT) + _encode(value)
        content = value.encode() if isinstance(value, str) else value
        return field_header(number, len(content)) + content

    return b"".join(encoded(*field) for field in fields)
