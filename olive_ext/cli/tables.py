"""Plain aligned tables and JSON, which read the same at a terminal and in a log."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from olive_ext.common.console import say


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(document: Any) -> None:
    say(json.dumps(document, indent=2))
