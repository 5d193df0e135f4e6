"""The error that users see as a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable
from importlib.machinery import PathFinder

DEBUG = "OLIVE_EXT_DEBUG"
_EXTRAS = {
    **dict.fromkeys(("olive", "torch", "transformers", "onnxscript", "sentencepiece", "tiktoken", "sympy"), "olive"),
    "plotly": "report",
    "onnxruntime_genai": "cpu, directml or cuda",
}
"""The packages that a light install lacks, each with the extra that brings it."""


class OliveExtError(ValueError):
    """Names a cause and a remedy. It is a ValueError because Olive's engine swallows most other kinds."""


class Unscorable(OliveExtError):
    """The model may be sound, but is not of a kind whose quality can be measured."""


def _lacking(package: str, subject: str) -> str:
    extra = _EXTRAS[package]
    example = f'pip install ".[{extra.partition(",")[0]}]"'
    return f"{subject} needs {package}, which is not installed. Add the extra {extra}, as in: {example}"


def require_package(package: str, subject: str) -> None:
    if PathFinder.find_spec(package) is None:
        raise OliveExtError(_lacking(package, subject))


def explain(error: BaseException) -> str:
    if isinstance(error, OliveExtError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return _lacking(error.name, "This")
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Close other programs, or set a lower max_memory."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full, or cannot hold a file this large ({error.strerror}). Any earlier output is unchanged. "
            "Free some space, or use another volume with -o."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Check the path and its permissions."
    return f"Unexpected {type(error).__name__}: {error}. Set {DEBUG}=1 for the traceback, and report it."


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
