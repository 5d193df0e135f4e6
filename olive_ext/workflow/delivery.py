"""Brings a finished model into a folder where it stands alone."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from olive_ext.common.files import content_digest, files_under
from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import MANIFEST, model_files, read_manifest
from olive_ext.formats.output_folder import ModelFolder
from olive_ext.transforms.source import COMPOSITE, HF, ONNX, Source
from olive_ext.workflow.build import Builder


def _copy(home: Path, names: Sequence[str], output: Path, facts: Mapping[str, Any]) -> None:
    folder, expected, digests = ModelFolder(output), model_files(home), {}
    folder.refuse_clashes(names, (home / name for name in names))
    with folder.staging() as staging:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home / name, staging / name)
            digests[name] = content_digest(staging / name)
            if name in expected and digests[name] != expected[name]["xxh3_128"]:
                raise OliveExtError(f"{home / name} has changed since it was built. Build it again.")
        folder.commit(digests, facts, flushed=False)


def copy_built(home: Path, output: Path, **facts: Any) -> None:
    """Copy one of our folders into `output`, which the caller holds. What arrives is checked against the manifest."""
    _copy(home, list(model_files(home)), output, {"provider": read_manifest(home / MANIFEST).get("provider"), **facts})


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
    _copy(home, names, output, {"provider": builder.provider.name})
    moved = source.with_settings(model_path=str(output.absolute() / path.relative_to(home)))
    return moved, sum((output / name).stat().st_size for name in names), False
