"""The changes that the hook makes to Olive's and Optimum's modules."""

import functools
from pathlib import Path
from typing import Any

from olive_ext.common.privacy import telemetry_wanted
from olive_ext.providers.table import PROVIDERS

PASS_MODULES = {
    "StreamingOnnxConversion": "conversion",
    "StreamingOrtTransformersOptimization": "optimization",
    "StreamingOptimumMerging": "merging",
    "StreamingQuantization": "quantization",
    "StreamingSplitModel": "splitting",
    "StreamingModelBuilder": "model_builder",
    "StreamingEmbeddingBuilder": "embedding",
}


def register_passes(module: Any) -> None:
    """Add our passes to every table of passes, the default one and any that --package-config gives."""
    table = module.OlivePackageConfig
    look_up = table.get_pass_module_config

    def get_pass_module_config(self: Any, pass_type: str) -> Any:
        for name, file in PASS_MODULES.items():
            if name.lower() not in self.passes:
                self.passes[name.lower()] = module.PassModuleConfig(
                    module_path=f"olive_ext.passes.{file}.{name}",
                    supported_providers=list(PROVIDERS),
                    supported_accelerators=["cpu", "gpu"],
                )
        return look_up(self, pass_type)

    table.get_pass_module_config = get_pass_module_config


def silence_telemetry(module: Any) -> None:
    """Olive sends its heartbeat before it looks at its own switch. Without a logger it has nothing to send with."""

    def without_logger(self: Any) -> None:
        self._logger = self._cache_handler = None

    if not telemetry_wanted():
        module.Telemetry.__init__ = without_logger


def guard_workflows(module: Any) -> None:
    """Send every workflow that has a streaming pass through our engine, whichever way it was started."""
    stock_run = module.run

    @functools.wraps(stock_run)
    def run(
        run_config: Any, list_required_packages: bool = False, package_config: Any = None, tempdir: Any = None
    ) -> Any:
        from olive_ext.workflow.file import read_workflow, uses_streaming

        is_file = isinstance(run_config, str | Path)
        document = read_workflow(Path(run_config)) if is_file else run_config
        if list_required_packages or not isinstance(document, dict) or not uses_streaming(document):
            return stock_run(run_config, list_required_packages, package_config, tempdir)
        from olive_ext.olive_integration.run import run_document

        module.set_tempdir(tempdir)
        return run_document(document, Path(run_config).stem if is_file else "workflow", package_config)

    module.run = run


def unbind_optimums_configs(module: Any) -> None:
    """Optimum 2.1 keeps partials in its exporters' classes. Python 3.14 binds those as methods, so exports fail."""
    with_args = module.NormalizedConfig.with_args.__func__
    module.NormalizedConfig.with_args = classmethod(lambda *args, **kwargs: staticmethod(with_args(*args, **kwargs)))
