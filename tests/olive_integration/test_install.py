"""What an installation consists of, editable or not."""

from pathlib import Path

import pytest

from olive_ext.olive_integration.patches import PASS_MODULES
from olive_ext.transforms.registry import TRANSFORMS
from olive_ext.workflow.file import shipped_workflows
from support.workflows import command, python

CHECKOUT = Path(__file__).parents[2]


def test_the_hook_is_installed_and_imports_nothing_else():
    loaded = python(
        "import sys; print(*(m for m in sys.modules if m.startswith(('olive', 'numpy', 'typing'))))"
    ).split()
    assert sorted(loaded) == ["olive_ext", "olive_ext.olive_integration", "olive_ext.olive_integration.hook"]


def test_passes_and_workflows_live_inside_the_package():
    script = "from importlib.util import find_spec as f; print(bool(f('passes')), bool(f('olive_ext.passes.merging')))"
    assert python(script).split() == ["False", "True"]
    assert set(shipped_workflows()) == {path.stem for path in (CHECKOUT / "workflows").glob("*.json")}
    assert [name.lower() for name in PASS_MODULES] == list(TRANSFORMS)


def test_a_checkout_in_the_current_folder_does_not_hide_the_passes():
    script = "import olive_ext.passes, olive_ext.workflow.file as f; print('llama_v2_dml' in f.shipped_workflows())"
    assert python(script, cwd=CHECKOUT).split() == ["True"]


def test_every_option_is_in_the_reference():
    page = (CHECKOUT / "docs" / "passes.md").read_text("utf-8")
    assert [name for kind in TRANSFORMS.values() for name in kind.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "llama_v2_dml", "-o", "out"], None),
        (["run", "llama_v2_cpu_calibrated"], "Add the extra olive"),
        (["preflight", "llama_v2_search"], "Add the extra olive"),
    ],
)
def test_a_light_install_builds_and_names_the_extra_that_it_lacks(llama, arguments, advice):
    Path("sitecustomize.py").write_text(
        "from importlib.machinery import PathFinder as P\n"
        "absent, find = {'olive', 'torch', 'transformers', 'plotly', 'requests', 'onnxruntime_genai'}, P.find_spec\n"
        "P.find_spec = staticmethod(lambda name, *more: None if name in absent else find(name, *more))\n"
    )
    light = {"PYTHONPATH": str(Path.cwd())}
    done = command("olive-ext", *arguments, "-m", llama.path, env=light)
    assert done.returncode == bool(advice) and (advice or "") in done.stderr
    if not advice:
        assert command("olive-ext", "generate", "out", "-p", "a", "--provider", "cpu", env=light).returncode == 0
