"""Adds the start-up hook and the loops' bitcode to wheels and editable installs; pyproject.toml holds the rest."""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel


def write_hook(folder):
    # Python runs .pth files in name order, so this follows the `__editable__` one that makes the package importable.
    line = "import olive_ext.olive_integration.hook as hook; hook.start('olive_ext.cli.olive_run')"
    Path(folder, "olive_ext.pth").write_text(f"{line}\n")


class BuildWithHook(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            write_hook(self.build_lib)
        package_root = Path(__file__).parent if self.editable_mode else self.build_lib
        script = Path(package_root, "olive_ext/workflow/precompile.py").absolute()
        subprocess.run([sys.executable, "-B", "-P", script], check=True)


class EditableWithHook(editable_wheel):
    def _install_namespaces(self, installation_dir, pth_prefix):
        super()._install_namespaces(installation_dir, pth_prefix)
        write_hook(installation_dir)


setup(cmdclass={"build_py": BuildWithHook, "editable_wheel": EditableWithHook})
