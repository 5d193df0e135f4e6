"""Shows the state of the installation."""

from dataclasses import asdict

from olive_ext.cli.options import Json
from olive_ext.cli.tables import print_json, print_table
from olive_ext.common.units import format_size
from olive_ext.errors import OliveExtError


def show_doctor(*, as_json: bool) -> None:
    from olive_ext.preflight.installation import examine

    found = examine()
    if as_json:
        print_json(asdict(found))
    else:
        gpus = [(f"GPU {gpu.index}", f"{gpu.name} ({gpu.vendor}), {format_size(gpu.memory)}") for gpu in found.gpus]
        print_table(
            [
                *found.versions.items(),
                ("providers", ", ".join(found.providers) or "none"),
                *(gpus or [("GPUs", "none found")]),
                *((name, format_size(size)) for name, size in found.memory.items()),
                ("problems", len(found.problems) or "none"),
            ]
        )
    if found.problems:
        raise OliveExtError("\n".join(found.problems))


def doctor(as_json: Json = False) -> None:
    """List providers and GPUs, and find a broken installation.

    Example: olive-ext doctor
    """
    show_doctor(as_json=as_json)
