"""The bitcode that a wheel brings gives what numba's own compilation does."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import olive_ext
from olive_ext.quant import rtn
from olive_ext.weights import floats, native
from support.workflows import contents, run


@pytest.fixture(scope="module")
def bitcode(tmp_path_factory):
    """Made in a copy of the package, as setup.py does."""
    root = tmp_path_factory.mktemp("wheel")
    shutil.copytree(Path(olive_ext.__file__).parent, root / "olive_ext", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-P", root / "olive_ext/workflow/precompile.py"], check=True)
    return root / "olive_ext/weights/bitcode"


def start_afresh(monkeypatch, folder):
    monkeypatch.setattr(native, "BITCODE", folder)
    for kernel in (floats.widen, floats.narrow, floats.transpose_into, rtn.quantize_blocks):
        monkeypatch.setattr(kernel, "_variants", {})


@pytest.mark.slow
def test_builds_need_no_compiling_and_give_the_same_bytes(bitcode, llama, monkeypatch, tmp_path):
    workflows = ("llama_v2_cpu", "llama_v2_dml", "llama_v2_dml_fp16")
    monkeypatch.setattr(native, "_MACHINE_CODE", tmp_path / "code")
    start_afresh(monkeypatch, tmp_path / "none")
    by_numba = [contents(run(name, llama.path, f"numba/{name}")) for name in workflows]

    monkeypatch.setattr(native.Kernel, "by_numba", property(lambda _: pytest.fail("numba was asked to compile")))
    for attempt in ("first", "after damage"):
        start_afresh(monkeypatch, bitcode)
        assert [contents(run(name, llama.path, f"{attempt}/{name}")) for name in workflows] == by_numba
        for path in (tmp_path / "code").iterdir():
            path.write_bytes(path.read_bytes()[:-100])


def test_bitcode_that_this_llvm_cannot_read_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_MACHINE_CODE", tmp_path)
    start_afresh(monkeypatch, tmp_path)
    halves = np.random.default_rng(0).standard_normal(100).astype(np.float16)
    arguments = halves.view(np.uint16), False, np.empty(100, np.float32)
    floats.widen.bitcode_file(arguments).write_bytes(b"BC\xc0\xde of a later release")
    floats.widen(*arguments)
    assert np.array_equal(arguments[2], halves)
