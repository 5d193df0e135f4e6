"""Runs built models. Nothing here imports torch, Olive or the passes."""

from importlib import import_module
from typing import Any

_HOMES = {"Chat": "model", "Embedder": "embedder", "Generation": "generation", "Model": "model"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a command which needs one module does not pay for all."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
