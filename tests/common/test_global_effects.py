"""What using the package as a library leaves alone."""

import pytest

from support.workflows import python

UNSET = dict.fromkeys(("CI", "ORT_DISABLE_TELEMETRY", "OLIVE_EXT_TELEMETRY", "OLIVE_EXT_HOOK"))


def test_a_model_leaves_stdout_logging_and_signals_alone(quantized):
    script = f"""
import logging, os, signal, sys
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return sys.stdout, sys.stderr, list(logging.root.handlers), logging.root.level, handlers
before, seen = state(), []
sys.setprofile(lambda *_: seen.append(1) if (sys.stdout, logging.root.manager.disable) != (before[0], 0) else None)
os.dup2 = lambda *_: seen.append(2)
from olive_ext.runtime import Model
Model({str(quantized)!r}).generate("a", max_tokens=2)
sys.setprofile(None)
print(state() == before, seen)
"""
    assert python(script).split() == ["True", "[]"]


@pytest.mark.parametrize(
    ("imports", "settings", "expected"),
    [
        ("onnxruntime, olive_ext.runtime", {}, "1"),
        ("olive_ext.runtime, onnxruntime", {}, "1"),
        ("onnxruntime_genai", {}, "1"),
        ("json", {}, "None"),
        ("onnxruntime", {"OLIVE_EXT_TELEMETRY": "1"}, "None"),
        ("onnxruntime", {"OLIVE_EXT_HOOK": "0"}, "None"),
    ],
)
def test_telemetry_is_off_by_the_time_that_the_runtime_loads(imports, settings, expected):
    """The runtime itself never loads here: a finder behind the hook reports the C library's environment."""
    script = f"""
import os, subprocess, sys
def report():
    show = "import os; print(os.getenv('ORT_DISABLE_TELEMETRY'))"
    subprocess.run([sys.executable, "-c", show], stdin=subprocess.DEVNULL)
    os._exit(0)
class Finder:
    def find_spec(self, name, *_):
        return report() if name.startswith("onnxruntime") else None
sys.meta_path.insert(len(sys.meta_path) - 1, Finder())
import {imports}
report()
"""
    assert python(script, env=UNSET | settings).strip() == expected


def test_the_hook_has_an_off_switch():
    script = "import sys; print(sum('olive_ext' in type(finder).__module__ for finder in sys.meta_path))"
    assert [python(script, env={"OLIVE_EXT_HOOK": value}).strip() for value in (None, "0")] == ["1", "0"]
