"""Prints our build's speed beside PyTorch's and Optimum's."""

from pathlib import Path

from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.console import remark, say
from olive_ext.errors import OliveExtError
from olive_ext.selection.evaluate_speed import compare_speed, read_prompts
from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SPEED, shown, title_of

_COLUMNS = SPEED, FIRST_TOKEN, "load_seconds", MEMORY


def show_speed(model: str, reference: str | None, text: Path | None, *, as_json: bool) -> None:
    prompts, timings = read_prompts(text), {}
    for runner, timing in compare_speed(model, reference, prompts):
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
                *(shown(name, timing[name]) for name in _COLUMNS),
                *(f"{timing['joules_per_token'].get(source, float('nan')):.3f}" for source in sources),
            )
            for runner, timing in timed.items()
        ]
        print_table([("", "on", *map(title_of, _COLUMNS), *(f"J/token, {source}" for source in sources)), *rows])
        for runner, timing in timings.items():
            if "absent" in timing:
                say(f"{runner} was not timed. {timing['absent']}")
        if not sources:
            say("Energy was not measured: there is no NVIDIA card with NVML's counter, and no readable RAPL counter.")
    if timings["PyTorch"].get("failed"):
        raise OliveExtError(f"PyTorch could not run {reference}. {timings['PyTorch']['absent']}")
