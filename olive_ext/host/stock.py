"""Runs one of Olive's own passes inside our cache, and brings a cached model to the output folder."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from olive.model import ModelConfig

from olive_ext.console import say
from olive_ext.errors import OliveExtError
from olive_ext.hardware.usage import measured
from olive_ext.stamps import files_under, stamp
from olive_ext.workflow import footprint
from olive_ext.workflow.build import Builder
from olive_ext.workflow.cache import Cache, code_digest, digest_of, empty
from olive_ext.workflow.folder import ModelFolder, locked
from olive_ext.workflow.source import COMPOSITE, HF, ONNX, Source


def _stamps_in(options: Any) -> Iterator[str]:
    """The stamps of the scripts and data files that a pass's options name."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _stamps_in(value)
    elif isinstance(options, str) and 0 < len(options) < 255 and "\0" not in options:
        path = Path(options)
        files = [path] if path.is_file() else sorted(path.glob("*")) if path.is_dir() else []
        yield from (stamp(file) for file in files if file.is_file() and file.suffix != ".lock")


class StockRunner:
    def __init__(self, builder: Builder, cache: Cache) -> None:
        self.builder, self.cache = builder, cache

    def run(self, instance: Any, system: Any, source: Source, parent: str, held: ExitStack) -> tuple[Source, Any]:
        """The pass's result and its footprint node. `held` keeps the result from being changed."""
        cache, kind, options = self.cache, type(instance).__name__, instance.config.to_json()
        inputs = [list(_stamps_in(options)), list(_stamps_in(source.settings))]
        key = digest_of(code_digest(), self.builder.provider.name, kind, options, parent, source.to_json(), inputs)
        folder = cache.folder_for(key)
        held.enter_context(locked(folder))
        described = None if self.builder.rebuild else cache.recall(folder, key)
        reused = described is not None
        with measured() as usage:
            if described is None:
                say(f"Running Olive's {kind}.")
                empty(folder)
                (folder / "models").mkdir()
                try:
                    model = ModelConfig.from_json(source.to_json())
                    described = system.run_pass(instance, model, str(folder / "models")).to_json()
                except BaseException as error:
                    empty(folder)
                    if not isinstance(error, Exception) or isinstance(error, OSError | MemoryError):
                        raise
                    cause = str(error).strip().partition("\n")[0]
                    raise OliveExtError(f"Olive's {kind} failed with {type(error).__name__}: {cause}") from error
        names = [name for name in files_under(folder) if not name.endswith(".lock")]
        if not reused:
            cache.remember(folder, key, names, f"{source.location}: {kind}", described)
        result, size = Source.of(described), sum((folder / name).stat().st_size for name in names)
        node = footprint.pass_node((parent, key), kind, options, usage, result, size)
        node[footprint.EXTRA]["reused"] = reused
        return result, node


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
    folder, names = ModelFolder(output), [name for name in files_under(home) if not name.endswith(".lock")]
    folder.refuse_clashes(names, ())
    with folder.staging() as staging:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home / name, staging / name)
        folder.commit({}, {"provider": builder.provider.name})
    moved = source.with_settings(model_path=str(output.absolute() / path.relative_to(home)))
    return moved, sum((output / name).stat().st_size for name in names), False
