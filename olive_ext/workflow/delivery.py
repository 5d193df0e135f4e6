"""Brings a finished model into a folder where it stands alone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from olive_ext.common.files import files_under
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.manifest import Manifest
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.transforms.source import COMPOSITE, HF, ONNX, Source
from olive_ext.weights.blob import LocalFile
from olive_ext.workflow.build import Builder


def _copy(source: Manifest, names: Sequence[str], output: Path, facts: Mapping[str, Any]) -> None:
    folder, home, known = OutputFolder(output), source.folder, source.files
    folder.refuse_clashes(names, (home / name for name in names))
    copies = {
        name: Companion.verified_copy(home / name, known[name])
        if name in known
        else Companion.copy_of(LocalFile(home / name))
        for name in names
    }
    with folder.staging(copies):
        folder.commit({name: known[name]["xxh3_128"] for name in names if name in known}, facts, flushed=False)


def copy_built(source: Manifest, output: Path, **facts: Any) -> None:
    """Copy one of our folders into `output`, which the caller holds.

    What arrives is checked against the manifest, so the source needs no lock, and may be read-only.
    """
    with suppress(OliveExtError):  # a kind of model that only Olive can open
        facts = {"spec": source.described().model_dump(mode="json"), **facts}
    _copy(source, list(source.files), output, {"provider": source.provider, **facts})


def deliver(builder: Builder, source: Source, output: Path) -> tuple[Source, int, bool]:
    """Check a model of the cache and put it in `output`. Returns it there, its size, and whether it was there."""
    if source.type == HF:
        raise OliveExtError("The workflow ends with a checkpoint, not an ONNX model. End it with a conversion.")
    path = Path(source.location)
    home = path if path.is_dir() else path.parent
    separate = {"external_initializers_file_name", "constant_inputs_file_name"} & set(source.settings)
    if source.type in (ONNX, COMPOSITE) and not separate:
        plan = builder.plan(source, [], final=True)
        built = builder.build(source, plan, output, final=True)
        return built.result, built.size, built.reused
    names = [name for name in files_under(home) if not name.endswith(".lock")]
    _copy(Manifest.of(home), names, output, {"provider": builder.provider.name})
    moved = source.with_settings(model_path=str(output.absolute() / path.relative_to(home)))
    return moved, sum((output / name).stat().st_size for name in names), False
