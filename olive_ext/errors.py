"""The error that users see as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class OliveExtError(ValueError):
    """Names a cause and a remedy. It is a ValueError because Olive's engine swallows most other kinds."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence suggesting the known word closest to `word`, with a leading space; empty if none is close."""
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean '{spellings[close[0]]}'?" if close else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names and a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
