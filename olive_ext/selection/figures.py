"""The figures that a candidate can have."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from olive_ext.common.units import format_size


class Figure(NamedTuple):
    title: str
    group: str
    higher_is_better: bool
    show: Callable[[float], str]


SIZE, MEMORY, KL, SPEED, FIRST_TOKEN = "size_bytes", "memory_bytes", "kl", "tokens_per_second", "first_token_seconds"
FIGURES = {
    SIZE: Figure("size", "cost", False, format_size),
    MEMORY: Figure("memory", "cost", False, format_size),
    KL: Figure("KL", "quality", False, "{:.4f}".format),
    "perplexity": Figure("perplexity", "quality", False, "{:.2f}".format),
    "top_agreement": Figure("same top token", "quality", True, "{:.1%}".format),
    SPEED: Figure("tokens/s", "speed", True, "{:.1f}".format),
    FIRST_TOKEN: Figure("first token", "speed", False, "{:.3f} s".format),
    "load_seconds": Figure("load", "speed", False, "{:.2f} s".format),
}


def title_of(name: str) -> str:
    """Another evaluator's metric goes by its own name."""
    return FIGURES[name].title if name in FIGURES else name


def shown(name: str, value: float) -> str:
    return FIGURES[name].show(value) if name in FIGURES else f"{value:.4g}"


def summary(figures: Mapping[str, float], estimates: Collection[str]) -> str:
    named = (name for name in (SIZE, MEMORY, KL, SPEED) if name in figures)
    return ", ".join(f"{title_of(name)} {'~' * (name in estimates)}{shown(name, figures[name])}" for name in named)
