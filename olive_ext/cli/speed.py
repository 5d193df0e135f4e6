"""Prints our build's speed beside PyTorch's and Optimum's."""

from pathlib import Path

from olive_ext.cli.tables import print_json, print_table
from olive_ext.console import remark, say
from olive_ext.errors import OliveExtError
from olive_ext.selection.figures import FIRST_TOKEN, MEMORY, SPEED, shown, title_of
from olive_ext.selection.racing import race, read_prompts

_COLUMNS = SPEED, FIRST_TOKEN, "load_seconds", MEMORY


def show_speed(model: str, reference: str | None, text: Path | None, *, as_json: bool) -> None:
    prompts, laps = read_prompts(text), {}
    for runner, lap in race(model, reference, prompts):
        laps[runner] = lap
        if "absent" not in lap:
            remark(f"Timed {runner} on {len(prompts)} prompts.")
    timed = {runner: lap for runner, lap in laps.items() if "absent" not in lap}
    sources = list(dict.fromkeys(source for lap in timed.values() for source in lap["joules_per_token"]))
    if as_json:
        print_json({"format": 1, "prompts": len(prompts), "runners": laps})
    else:
        rows = [
            (
                runner,
                lap["device"],
                *(shown(name, lap[name]) for name in _COLUMNS),
                *(f"{lap['joules_per_token'].get(source, float('nan')):.3f}" for source in sources),
            )
            for runner, lap in timed.items()
        ]
        print_table([("", "on", *map(title_of, _COLUMNS), *(f"J/token, {source}" for source in sources)), *rows])
        for runner, lap in laps.items():
            if "absent" in lap:
                say(f"{runner} was not timed. {lap['absent']}")
        if not sources:
            say("Energy was not measured: there is no NVIDIA card with NVML's counter, and no readable RAPL counter.")
    if laps["PyTorch"].get("failed"):
        raise OliveExtError(f"PyTorch could not run {reference}. {laps['PyTorch']['absent']}")
