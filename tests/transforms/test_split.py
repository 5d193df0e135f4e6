"""Stages give the whole model's logits, and are cut by their budgets."""

import json
import re

import numpy as np
import pytest

from olive_ext.common.units import GIB, MIB
from olive_ext.errors import OliveExtError
from olive_ext.hardware.gpus import Gpu
from olive_ext.providers.table import CPU, CUDA
from olive_ext.runtime import Model
from olive_ext.runtime.folder import read_folder
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.run import builder_for
from olive_ext.workflow.summary import summarize
from support import checkpoints
from support.decoding import error
from support.families import CASES
from support.machines import pretend_gpus, pretend_memory
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, command, run, workflow_of


def split(count, **options):
    return {"type": "StreamingSplitModel", "budgets": ["1GiB"] * count, **options}


def logits(folder, **placing):
    backend, ids = Model(folder, **placing)._backend, np.arange(3, 30)[None]
    backend.resize(1, 40, ())
    steps = [(ids[:, :20], 20), *((ids[:, index, None], index + 1) for index in range(20, 27))]
    return np.concatenate([backend.run(0, piece, np.array([length]), None).copy() for piece, length in steps])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("family", "passes", "provider"),
    [
        ("llama", [CONVERT], "CPU"),
        ("qwen2", [CONVERT | {"inputs_embeds": True}, OPTIMIZE, QUANTIZE], "CPU"),
        ("qwen3", [CONVERT, HALF, QUANTIZE], "CUDA"),
        ("gemma2", [CONVERT, OPTIMIZE], "CUDA"),
    ],
)
def test_stages_give_the_whole_models_logits(family, passes, provider, count):
    made = checkpoints.make("source", family, num_hidden_layers=4, head_dim=16, tie_word_embeddings=True)
    whole = build(made.path, *passes, provider=provider, output="whole")
    staged = build(made.path, *passes, split(count), provider=provider)
    assert len(list(staged.glob("*.onnx"))) == count and not (staged / "genai_config.json").exists()
    np.testing.assert_array_equal(logits(staged, devices=["cpu"] * count), logits(whole))


@pytest.mark.parametrize(
    ("case", "passes", "provider"),
    [
        ("qwen3.5-moe", [CONVERT, OPTIMIZE, QUANTIZE], "CPU"),
        ("lfm2", [CONVERT], "CPU"),
        ("gpt-oss", [CONVERT, HALF, QUANTIZE], "CUDA"),
        ("gemma4", [CONVERT, OPTIMIZE, QUANTIZE], "CPU"),
        ("gemma4", [CONVERT, HALF], "CUDA"),
    ],
)
def test_experts_hybrids_and_shared_caches_are_split(case, passes, provider):
    model_type, settings = CASES[case]
    if case == "gpt-oss" and not checkpoints.has_runtime("1.28"):
        pytest.skip("this ONNX Runtime's experts are wrong on CUDA")
    if case == "gemma4":
        settings = settings | {"num_hidden_layers": 6, "layer_types": settings["layer_types"][:2] * 3}
    made = checkpoints.make("source", model_type, **settings)
    whole = build(made.path, *passes, provider=provider, output="whole")
    count = 3 if case == "gemma4" else 2
    staged = build(made.path, *passes, split(count), provider=provider)
    found, expected = logits(staged, devices=["cpu"] * count), logits(whole, provider="cpu")
    # Within one graph, the CPU provider hands float16 results on in float32.
    assert error(found, expected) <= (0 if provider == "CPU" else 4 * np.finfo(np.float16).eps)
    assert read_folder(staged).spec.profile.recurrent == read_folder(whole).spec.profile.recurrent
    with pytest.raises(OliveExtError, match="those from 2 on share caches" if case == "gemma4" else "2 layers cannot"):
        build(made.path, *passes, split(count + 1), provider=provider)


def test_a_built_folder_is_split_by_budgets_and_served_in_batches(quantized, long_llama):
    tight = read_folder(quantized).spec.memory(CPU, 640).total - 200_000
    staged = build(quantized, split(2, budgets=[tight, "1GiB"]))
    stages = [graph.memory for graph in read_folder(staged).spec.graphs]
    assert stages[0].estimate(CPU, 640).total <= tight and stages[0].cache == 2 * stages[1].cache

    def answers(folder):
        model = Model(folder, max_batch=4)
        started = [model.stream([5] * length, max_tokens=length, log_probs=True) for length in (3, 140, 9, 30, 4)]
        return model.max_batch, [one.wait().log_probs for one in started]

    assert answers(staged) == answers(quantized)
    assert summarize(str(staged))["size_bytes"] <= sum(file.stat().st_size for file in staged.iterdir())
    scores = [command("olive-ext", "evaluate", f, "--tokens", 300, "--json").stdout for f in (staged, quantized)]
    assert json.loads(scores[0]) == json.loads(scores[1])


def test_what_cannot_be_split_or_placed_is_refused(long_llama):
    for passes, message in (
        ([CONVERT, split(2, budgets=["1GiB", "9MiB"])], r"Stage 1 needs .* its budget is 9\.0 MiB"),
        ([CONVERT, split(4)], "3 layers cannot be cut into 4"),
        ([CONVERT, split(1)], "'budgets'"),
        ([CONVERT, split(2), QUANTIZE], "Make the split the last pass"),
        ([CONVERT | {"decoder_pair": True}, split(2)], "single decoder"),
    ):
        with pytest.raises(OliveExtError, match=message):
            build(long_llama.path, *passes)
    with pytest.raises(OliveExtError, match="DirectML cannot run a stage"):
        run("llama_v2_dml", long_llama.path, split="1GiB,1GiB")
    staged = run("llama_v2_cuda", long_llama.path, split="1GiB,1GiB")
    for chosen, message in (
        ("cpu", "1 devices were named"),
        ("dml:0,dml:1", "DirectML cannot run a stage"),
        ("cuda:0,cpu", "CUDA"),
        ("cpu,gpu 1", "is not a device"),
    ):
        done = command("olive-ext", "generate", staged, "-p", "a", "--devices", chosen)
        assert done.returncode == 1 and message in done.stderr


def test_stages_on_one_device_are_counted_together(quantized, monkeypatch):
    staged = read_folder(build(quantized, split(2)))
    enough_for_one = max(graph.memory.estimate(CPU, 640).total for graph in staged.spec.graphs)
    pretend_memory(monkeypatch, enough_for_one)
    with pytest.raises(OliveExtError, match="RAM has"):
        Model(staged, devices="cpu,cpu", context=640)


@pytest.mark.parametrize(("cards", "expected"), [(2, "cuda:0,cuda:1"), (1, "cuda:0,cpu")])
def test_the_preflight_proposes_a_split_that_builds(long_llama, monkeypatch, cards, expected):
    workflow, asked = workflow_of("llama_v2_cuda", long_llama.path), {"context": 640, "batch": 1000}
    gpus = [Gpu(index, "NVIDIA", "Card", 360 * MIB, None) for index in range(cards)]
    pretend_gpus(monkeypatch, *gpus)
    pretend_memory(monkeypatch, GIB)
    verdict = run_preflight(workflow, builder_for(workflow), **asked).running.verdict
    assert f"`--devices {expected}`" in verdict
    built = read_folder(run("llama_v2_cuda", long_llama.path, split=re.search(r"--split (\S+)`", verdict)[1]))
    assert built.spec.graphs[0].memory.estimate(CUDA, 640, 1000).total < 360 * MIB


def test_a_proposed_stage_on_the_cpu_is_counted_as_the_runtime_counts_it(long_llama, monkeypatch):
    workflow = workflow_of("llama_v2_cuda", long_llama.path)
    last = read_folder(run("llama_v2_cuda", long_llama.path, split="1GiB,1GiB")).spec.graphs[-1].memory
    need = last.estimate(CPU, 640, 1000).total
    pretend_gpus(monkeypatch, Gpu(0, "NVIDIA", "Card", 360 * MIB, None))
    for ram, proposed in ((need / 0.9 + 3 * MIB, True), ((need - MIB) / 0.9, False)):
        pretend_memory(monkeypatch, int(ram))
        assert bool(run_preflight(workflow, builder_for(workflow), 640, 1000).running.split) == proposed
