"""Runs at every Python start, from olive_ext.pth, and waits for Olive to be imported. OLIVE_EXT_HOOK=0 turns it off.

Olive has no plugin interface, so three of its modules are patched as they load, and one of Optimum's. The `olive run`
command gets more: its script's one import is answered with our launcher, which imports Olive only if it is needed.

ONNX Runtime starts its telemetry as it is imported, and cannot stop it later. So that is the one other import that
the hook looks at: it sets the switch for the C library alone.
"""

import os
import sys

TYPE_CHECKING = False  # `typing` alone would triple this module's cost
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PATCHED = {
    "olive.package_config": "register_passes",
    "olive.telemetry.telemetry": "silence_telemetry",
    "olive.workflows.run.run": "guard_workflows",
    "optimum.utils.normalized_config": "unbind_optimums_configs",
}
LAUNCHER_PATH = ("olive", "olive.cli", "olive.cli.launcher")
_RUNTIMES = ("onnxruntime", "onnxruntime_genai")


def _is_olive_run() -> bool:
    # A Windows launcher is a zip file, and may give its inner __main__.py as the script.
    script = sys.argv[0].removesuffix("__main__.py").rstrip("\\/") if sys.argv else ""
    name = os.path.basename(script).lower()  # noqa: PTH119
    return name in ("olive", "olive.exe", "olive-script.py") and sys.argv[1:2] == ["run"]


def _patch(module: ModuleType) -> None:
    from olive_ext.olive_integration import patches

    getattr(patches, PATCHED[module.__name__])(module)


class _Hook:
    """A finder for sys.meta_path, and the loader of the launcher's stand-ins."""

    def __init__(self, launcher: str | None) -> None:
        self.launcher, self.stands_in = launcher, launcher is not None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _RUNTIMES and os.environ.get("OLIVE_EXT_TELEMETRY") != "1":
            os.putenv("ORT_DISABLE_TELEMETRY", os.environ.get("ORT_DISABLE_TELEMETRY", "1"))
        if name not in PATCHED and name not in LAUNCHER_PATH:
            return None
        from importlib.machinery import ModuleSpec, PathFinder

        from olive_ext.common.privacy import silence_libraries

        silence_libraries()
        if name in LAUNCHER_PATH:
            self.stands_in = self.stands_in and _is_olive_run()
            return ModuleSpec(name, self, is_package=True) if self.stands_in else None  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["main"] = self._launch

    def _launch(self) -> Any:
        self.stands_in = False
        for name in LAUNCHER_PATH:
            del sys.modules[name]
        from importlib import import_module

        return import_module(str(self.launcher)).main()


def start(launcher: str) -> None:
    """For olive_ext.pth. `launcher` is the module whose `main` stands in for `olive run`."""
    if os.environ.get("OLIVE_EXT_HOOK") != "0":
        install(launcher)


def install(launcher: str | None = None) -> None:
    """Safe to call again, and after Olive has been imported."""
    if not any(isinstance(finder, _Hook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Hook(launcher))
        for name in PATCHED:
            if name in sys.modules:
                _patch(sys.modules[name])
