"""Byte sizes and durations as people write and read them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hours?)\s*", re.IGNORECASE)


def parse_size(value: str | int) -> int:
    """Bytes in `value`, such as 512MiB or "1.5 GB"."""
    match = _SIZE.fullmatch(str(value))
    if not match:
        raise ValueError(f"'{value}' is not a size; write it like 512MiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_duration(value: object) -> float:
    """Seconds in `value`, such as 90s, "30 min" or 1.5h. A bare number could be any of those."""
    match = _DURATION.fullmatch(str(value))
    if not match:
        raise ValueError(f"'{value}' is not a duration; write it with a unit, like 90s, 30m or 2h")
    return float(match[1]) * 60 ** "smh".index(match[2][0].lower())


def format_size(size: float) -> str:
    for unit, name, digits in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 0)):
        if size >= unit:
            return f"{size / unit:.{digits}f} {name}"
    return f"{size:.0f} B"
