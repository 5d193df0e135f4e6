"""Measures a model's quality, or its speed beside PyTorch's and Optimum's."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from olive_ext.cli.options import CacheDir, Json
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import remark, say
from olive_ext.common.privacy import silence_libraries
from olive_ext.common.process import fast_imports
from olive_ext.errors import OliveExtError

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


def show_speed(model: str, reference: str | None, text: Path | None, provider: str | None, *, as_json: bool) -> None:
    from olive_ext.selection.evaluate_speed import compare_speed, read_prompts
    from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SPEED, shown, title_of

    columns = SPEED, FIRST_TOKEN, "load_seconds", MEMORY
    prompts, timings = read_prompts(text), {}
    for runner, timing in compare_speed(model, reference, prompts, provider):
        timings[runner] = timing
        if "absent" not in timing:
            remark(f"Timed {runner} on {len(prompts)} prompts.")
    timed = {runner: timing for runner, timing in timings.items() if "absent" not in timing}
    sources = list(dict.fromkeys(source for timing in timed.values() for source in timing["joules_per_token"]))
    if as_json:
        print_json({"format": 1, "prompts": len(prompts), "runners": timings})
    else:
        rows = [
            (
                runner,
                timing["device"],
                *(shown(name, timing[name]) for name in columns),
                *(f"{timing['joules_per_token'].get(source, float('nan')):.3f}" for source in sources),
            )
            for runner, timing in timed.items()
        ]
        print_table([("", "on", *map(title_of, columns), *(f"J/token, {source}" for source in sources)), *rows])
        for runner, timing in timings.items():
            if "absent" in timing:
                say(f"{runner} was not timed. {timing['absent']}")
        if not sources:
            say("Energy was not measured: there is no NVIDIA card with NVML's counter, and no readable RAPL counter.")
    if timings["PyTorch"].get("failed"):
        raise OliveExtError(f"PyTorch could not run {reference}. {timings['PyTorch']['absent']}")


def evaluate(
    model: Annotated[str, typer.Argument(help="A built decoder: its folder or its .onnx file.")],
    reference: Annotated[str | None, typer.Option(help="The checkpoint to compare with: a Hub id or a folder.")] = None,
    text: Annotated[
        Path | None, typer.Option(help="A text or .jsonl file; with --speed, a prompt in each line.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, max=1 << 20, help="The most tokens of the text to run.")] = 4096,
    speed: Annotated[bool, typer.Option("--speed", help="Time it beside PyTorch and Optimum instead.")] = False,
    provider: Annotated[str | None, typer.Option(help="With --speed, where our build runs.")] = None,
    cache_dir: CacheDir = Path(".olive-cache"),
    as_json: Json = False,
) -> None:
    """Measure quality, or speed, against the checkpoint.

    Example: olive-ext evaluate out --reference HuggingFaceTB/SmolLM2-135M-Instruct
    """
    if speed:
        return show_speed(model, reference, text, provider, as_json=as_json)
    if provider:
        raise OliveExtError("--provider needs --speed. Quality is measured on the CPU, a few layers at a time.")
    show_quality(model, reference, text, tokens, cache_dir, as_json=as_json)
