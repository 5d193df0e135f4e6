"""Estimates against real runs, refusals, and the machine's supply."""

import json
import math
import re
from pathlib import Path

import psutil
import pytest
import torch

from olive_ext.checkpoints.describe import describe
from olive_ext.common.units import GIB, MIB
from olive_ext.hardware import disk, machine
from olive_ext.hardware.gpus import Gpu, from_sysfs
from olive_ext.preflight import needs
from olive_ext.providers.table import CUDA
from olive_ext.runtime.folder import read_folder
from olive_ext.weights.recipe import Stored
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.run import builder_for
from support import checkpoints
from support.machines import pretend_gpus
from support.workflows import (
    CONVERT,
    HALF,
    OPTIMIZE,
    QUANTIZE,
    command,
    contents,
    document,
    last_footprint,
    run,
    saved,
    workflow_of,
)


def checked(workflow, model, **options):
    loaded = workflow_of(workflow, model)
    return run_preflight(loaded, builder_for(loaded), **options)


@pytest.fixture
def llama_7b(tmp_path):
    """Llama 2 7B's config and header, in a sparse file."""
    if psutil.WINDOWS:
        pytest.skip("files are not sparse by default")
    config, header, end = {"model_type": "llama", "max_position_embeddings": 4096}, {}, 0
    for name, shape in describe(config, "7B").weight_shapes().items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    (tmp_path / "7b").mkdir()
    (tmp_path / "7b/config.json").write_text(json.dumps(config))
    with (tmp_path / "7b/model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return tmp_path / "7b"


@pytest.mark.parametrize(("workflow", "least"), [("llama_v2_dml", 0.8), ("llama_v2_dml_fp16", 0.98), (None, 0.98)])
@pytest.mark.slow
def test_estimates_against_a_real_run(tmp_path, workflow, least):
    """A size budget is an upper bound: the probe finds this random head not worth all of it."""
    workflow = workflow or saved(document(CONVERT, HALF, QUANTIZE, provider="Dml"))
    made = checkpoints.make(tmp_path / "source", "llama", torch.bfloat16, vocab_size=200_000)
    arguments = ("--config", workflow, "-m", made.path, "-o", "out")
    estimate = json.loads(command("olive-ext", "preflight", *arguments, "--json").stdout)
    assert not Path("out").exists()
    assert command("olive", "run", *arguments).returncode == 0
    _, *passes = last_footprint().values()
    assert max(node["olive_ext"]["peak_memory_bytes"] for node in passes) <= estimate["memory"]
    assert least < sum(path.stat().st_size for path in Path("out").iterdir()) / estimate["disk"] < 1.01


@pytest.mark.slow
def test_too_little_max_memory_is_refused_with_a_figure_that_fits(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", vocab_size=300_000)
    arguments = ("run", "llama_v2_cpu_fp32", "-m", made.path, "-o", "out", "--max-memory")
    refused = command("olive-ext", *arguments, "50MiB")
    assert refused.returncode == 1 and not Path("out").exists()
    enough = int(re.search(r"Set max_memory to (\d+)MiB", refused.stderr)[1])
    assert command("olive-ext", *arguments, f"{enough}MiB").returncode == 0
    assert list(last_footprint().values())[-1]["olive_ext"]["peak_memory_bytes"] <= enough * MIB
    assert contents("out") == contents(run("llama_v2_cpu_fp32", made.path, "unbounded"))


def test_less_memory_means_fewer_threads_and_smaller_bands(llama_7b, monkeypatch):
    monkeypatch.setattr(needs, "cores", lambda: 64)
    plan = checked("llama_v2_dml_fp16", llama_7b).plan
    free, least = needs.build_need(plan, 1000 * GIB), needs.build_need(plan, 0)
    assert 1 < free.effort.threads < 64 and free.memory - least.memory < 400 * MIB
    bounded = needs.build_need(plan, least.memory + 100 * MIB)
    assert bounded.effort.threads < free.effort.threads and bounded.memory <= least.memory + 100 * MIB


def test_7b_is_planned_without_reading_a_weight(llama_7b, monkeypatch):
    monkeypatch.setattr(Stored, "read", lambda *_: pytest.fail("a weight was read"))
    pretend_gpus(monkeypatch, Gpu(0, "AMD", "Radeon", 4 * GIB, None))
    found = checked("llama_v2_dml", llama_7b, context=2048, batch=2)
    assert found.running.kv_cache == 2 * 2048 * 32 * 2 * 4096 * 2
    assert 3.6 * GIB < found.running.weights < found.disk < 3.8 * GIB
    assert "but Radeon has 4.00 GiB" in found.running.verdict and not found.problems


def test_the_adapter_that_will_be_used_is_the_one_that_counts(llama, monkeypatch):
    pretend_gpus(monkeypatch, Gpu(1, "AMD", "Radeon", 8 * GIB, 5 * GIB), Gpu(0, "Intel", "Built in", MIB, 3 * GIB))
    assert checked("llama_v2_dml", llama.path).running.supply == (5 * GIB, "Radeon")
    assert checked("llama_v2_dml", llama.path, device_id=0).running.supply == (3 * GIB, "Built in")
    with pytest.raises(ValueError, match="There is no DirectML device 2"):
        checked("llama_v2_dml", llama.path, device_id=2)


def test_a_float32_cache_is_counted_whole_on_a_gpu(llama):
    wide, half = (checked(document(CONVERT, step, provider="CUDA"), llama.path) for step in (OPTIMIZE, HALF))
    assert wide.running.kv_cache == 2 * half.running.kv_cache == 64 * 2 * 2 * 32 * 4
    folder = run(document(CONVERT, OPTIMIZE, provider="CUDA"), llama.path)
    assert read_folder(folder).spec.memory(CUDA, 64).total == wide.running.total


def test_a_model_too_large_for_the_gpu_still_builds(llama, monkeypatch, capsys):
    pretend_gpus(monkeypatch, Gpu(0, "Intel", "Small", MIB, None))
    assert (run("llama_v2_dml", llama.path) / "model.onnx").exists()
    assert "but Small has 1.0 MiB" in capsys.readouterr().out


def test_stock_passes_on_7b_with_16_gb_name_migrate(llama_7b, monkeypatch):
    monkeypatch.setattr(needs, "memory_supplies", lambda: [machine.Supply(16 * 10**9, "available RAM")])
    stock = document({"type": "OnnxConversion"}, {"type": "OrtTransformersOptimization"})
    problems = "\n".join(checked(stock, llama_7b).problems)
    assert problems.count("olive-ext migrate") == 2


def test_too_little_disk_is_refused_at_once(llama, monkeypatch):
    monkeypatch.setattr(disk, "volume_of", lambda _: disk.Volume(1, 1000))
    with pytest.raises(needs.DoesNotFit, match="of disk for out, and 1000 B is free"):
        run(document(CONVERT), llama.path)


def tree(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return Path()


def test_the_tightest_container_limit_counts():
    files = {"proc/self/cgroup": "0::/pod/job\n"}
    for group, limit, cpu in (("pod", "1000", "150000 100000"), ("pod/job", "max", "max 100000")):
        values = {"memory.max": limit, "memory.current": "700", "memory.stat": "inactive_file 200\n", "cpu.max": cpu}
        files |= {f"sys/fs/cgroup/{group}/{name}": value for name, value in values.items()}
    assert (machine.container_memory(tree(files)), machine.container_cores(Path())) == (500, 2)


def test_version_1_containers():
    values = {"limit_in_bytes": "1000", "usage_in_bytes": "300", "stat": "total_inactive_file 100\n"}
    files = {f"sys/fs/cgroup/memory/memory.{name}": value for name, value in values.items()}
    assert machine.container_memory(tree(files | {"proc/self/cgroup": "4:memory:/docker/abc\n"})) == 800


@pytest.mark.skipif(not psutil.WINDOWS, reason="Windows only")
def test_the_commit_limit():
    assert 100 * MIB < machine.commit_headroom() < 10 * psutil.virtual_memory().total


def test_amd_and_intel_cards_on_linux():
    files = {"card0/device/vendor": "0x8086\n", "card1/device/vendor": "0x1002\n", "card1-DP-1/device/vendor": "0x1002"}
    files |= {"card1/device/mem_info_vram_total": "800\n", "card1/device/mem_info_vram_used": "100\n"}
    assert [(g.vendor, g.memory, g.available) for g in from_sysfs(tree(files))] == [
        ("Intel", 0, None),
        ("AMD", 800, 700),
    ]
