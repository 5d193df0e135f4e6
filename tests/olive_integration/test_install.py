"""What an installation consists of, editable or not."""

from pathlib import Path

from olive_ext.olive_integration.patches import PASS_MODULES
from olive_ext.transforms.registry import TRANSFORMS
from olive_ext.workflow.file import shipped_workflows
from support.workflows import python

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
