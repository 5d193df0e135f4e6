"""Prints a model's quality."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.imports import fast_imports
from olive_ext.common.privacy import silence_libraries

_ROWS = {
    "kl": ("KL divergence", "{:.4f} +- {:.4f}"),
    "top_agreement": ("same top token", "{:.1%} +- {:.1%}"),
    "perplexity": ("perplexity", "{:.2f} +- {:.2f}"),
    "reference_perplexity": ("the reference's", "{:.2f} +- {:.2f}"),
}


def show_quality(
    model: str, reference: str | None, text: Path | None, tokens: int, cache: Path, *, as_json: bool
) -> None:
    silence_libraries()
    with fast_imports():
        from olive_ext.transforms.source import source_at
        from olive_ext.workflow.cache import Cache
        from olive_ext.workflow.evaluation import evaluate

    with redirect_stdout(sys.stderr):
        against = source_at(reference, prefer_checkpoint=True) if reference else None
        result = evaluate(
            source_at(model, prefer_checkpoint=not Path(model).exists()), against, text, tokens, Cache(cache)
        )
    if as_json:
        figures = {name: asdict(figure) for name, figure in result.figures.items()}
        return print_json({"format": 1, "scored_tokens": result.scored_tokens, **figures})
    found = [(*_ROWS[name], result.figures[name]) for name in _ROWS if name in result.figures]
    rows = [(title, layout.format(figure.value, figure.error)) for title, layout, figure in found]
    print_table([*rows, ("scored tokens", result.scored_tokens)])
