"""Runs one of Olive's own passes inside our cache."""

from contextlib import ExitStack
from typing import Any

from olive.model import ModelConfig

from olive_ext.common.console import say
from olive_ext.common.files import files_under, locked, stamps_named_in
from olive_ext.errors import OliveExtError
from olive_ext.formats.footprint import EXTRA
from olive_ext.hardware.usage import measured
from olive_ext.transforms.source import Source
from olive_ext.workflow import footprint
from olive_ext.workflow.build import Builder
from olive_ext.workflow.cache import Cache, code_digest, digest_of, empty


class StockRunner:
    def __init__(self, builder: Builder, cache: Cache) -> None:
        self.builder, self.cache = builder, cache

    def run(self, instance: Any, system: Any, source: Source, parent: str, held: ExitStack) -> tuple[Source, Any]:
        """The pass's result and its footprint node. `held` keeps the result from being changed."""
        cache, kind, options = self.cache, type(instance).__name__, instance.config.to_json()
        inputs = [list(stamps_named_in(options)), list(stamps_named_in(source.settings))]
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
        node[EXTRA]["reused"] = reused
        return result, node
