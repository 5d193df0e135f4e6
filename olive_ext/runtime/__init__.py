"""Runs built decoders. Nothing here imports torch, Olive or the passes."""

from typing import Any


def __getattr__(name: str) -> Any:
    """The passes use this package's names and formulas, and should not pay for its imports."""
    if name not in ("Chat", "Generation", "Model"):
        raise AttributeError(name)
    from olive_ext.runtime import model

    return getattr(model, name)
