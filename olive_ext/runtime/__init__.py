"""Runs built decoders. Nothing here imports torch, Olive or the passes."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a command which needs one module does not pay for all."""
    if name not in ("Chat", "Generation", "Model"):
        raise AttributeError(name)
    from olive_ext.runtime import model

    return getattr(model, name)
