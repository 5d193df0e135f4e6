"""Calibrated quantization: its maths, its results, its sizes and its resuming."""

import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from test_quality import measured

from olive_ext.errors import OliveExtError
from olive_ext.layerwise import sequential, texts
from olive_ext.quant import gptq
from olive_ext.quant.allocation import allocate
from olive_ext.quant.blockwise import QuantSpec, round_to_nearest
from olive_ext.workflow.file import find_workflow, read_workflow
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.run import builder_for
from support import checkpoints, decoding
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, document, run, workflow_of

ALL = QUANTIZE | {"calibration": ["awq", "clip", "gptq"], "calibration_tokens": 1024, "threads": 1}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """As in trained models, a few features are much larger than the rest."""
    made = checkpoints.make(tmp_path_factory.mktemp("uneven"), "llama", hidden_size=128, intermediate_size=200)

    def enlarge(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name] *= 0.4
            tensors[name][::16] *= 8

    made.edit_tensors(enlarge)
    return made.reload()


@pytest.mark.parametrize("seed", range(4))
def test_gptq_equals_the_textbook_recursion(seed):
    rng, (rows, width) = np.random.default_rng(seed), (7, 150)
    x = rng.standard_normal((400, width)) @ rng.standard_normal((width, width)) * rng.uniform(0.2, 3, width)
    weights, spec = rng.standard_normal((rows, width)).astype("f4"), QuantSpec(4, 32, 6, np.dtype("f4"))
    _, scales, zeros = round_to_nearest(weights, spec)
    hessian = gptq.Hessian.of(torch.from_numpy((x.T @ x).astype("f4")), 0.1, 2.0)
    codes = gptq.round_in_turn(torch.from_numpy(weights), hessian, spec, scales, zeros, np.ones(width, "f4"))

    energy = np.square(x).sum(0)
    inverse = np.linalg.inv(x.T @ x + np.diag(0.1 * energy + 2.0))
    current, expected = weights.astype("f8"), np.repeat(zeros, 32, 1)
    for k in np.argsort(-energy):
        scale, zero = scales[:, k // 32], zeros[:, k // 32].astype(int)
        expected[:, k] = np.clip(np.rint(current[:, k] / scale) + zero, 0, 15)
        current -= np.outer((current[:, k] - (expected[:, k] - zero) * scale) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert (codes == expected).mean() > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_fitted_scales_go_most_of_the_way_to_the_least_squares_ones(seed):
    rng, width, spec = np.random.default_rng(seed), 150, QuantSpec(4, 32, 5, np.dtype("f4"))
    x = rng.standard_normal((400, width)) * rng.uniform(0.2, 3, width)
    weights, factors = rng.standard_normal((7, width)).astype("f4"), rng.uniform(0.5, 2, width).astype("f4")
    _, scales, zeros = round_to_nearest(weights, spec, gains=1 / factors)
    hessian, target = gptq.Hessian.of(torch.from_numpy((x.T @ x).astype("f4")), 1e-6, 0.0), torch.from_numpy(weights)
    codes = gptq.round_in_turn(target, hessian, spec, scales, zeros, factors)
    fitted = gptq.fitted_scales(target, hessian, spec, codes, scales, zeros, factors, torch.bfloat16)

    steps = (codes.astype(int) - np.repeat(zeros, 32, 1))[:, :width] * factors
    for row, wanted in enumerate(weights @ x.T):
        by_block = np.add.reduceat(x * steps[row], np.arange(0, width, 32), axis=1)
        best = np.linalg.lstsq(by_block, wanted)[0]
        before, after, least = (np.square(by_block @ own - wanted).sum() for own in (scales[row], fitted[row], best))
        assert after - least < 0.2 * (before - least)


@pytest.mark.parametrize("seed", range(10))
def test_allocation_keeps_to_its_budget_and_is_near_the_best(seed):
    rng = np.random.default_rng(seed)
    choices = [[(size, sensitivity * 0.5**size) for size in range(1, 5)] for sensitivity in rng.lognormal(0, 2, 6)]
    budget = int(rng.integers(6, 25))
    chosen = [options[index] for options, index in zip(choices, allocate(choices, budget), strict=True)]
    best = min(sum(h for _, h in mix) for mix in itertools.product(*choices) if sum(s for s, _ in mix) <= budget)
    assert sum(size for size, _ in chosen) <= budget and sum(sensitivity for _, sensitivity in chosen) == pytest.approx(
        best
    )


def test_each_method_beats_plain_rounding(uneven):
    def divergence(*methods):
        quantize = ALL | {"calibration": list(methods)} if methods else QUANTIZE | {"probe": False}
        folder = build(uneven.path, CONVERT, HALF, quantize, provider="Dml")
        return measured(folder, uneven.path)["kl"].value

    plain, alone = divergence(), [divergence(method) for method in ("awq", "clip", "gptq")]
    assert max(alone) < 0.9 * plain
    assert divergence("awq", "clip", "gptq") < 0.5 * plain


def test_a_processor_without_bfloat16_gives_a_model_as_good(uneven, monkeypatch):
    usual = measured(build(uneven.path, CONVERT, ALL), uneven.path)["kl"].value
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert measured(build(uneven.path, CONVERT, ALL, output="wide"), uneven.path)["kl"].value < 1.25 * usual


def test_balancing_helps_where_small_columns_meet_large_features(own_llama):
    def unbalance(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.mlp.up_proj.weight"][::4] *= 8
            tensors[f"model.layers.{layer}.mlp.down_proj.weight"][:, ::4] /= 8

    own_llama.edit_tensors(unbalance)
    only = QUANTIZE | {"nodes_to_include": ["*down_proj*"], "probe": False}
    on, off = (
        measured(build(own_llama.path, CONVERT, only | {"balance_columns": b}), own_llama.path) for b in (True, False)
    )
    assert on["kl"].value < 0.5 * off["kl"].value


def test_the_last_mlp_of_a_deep_model_can_have_8_bits(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", num_hidden_layers=8)
    products = decoding.nodes(build(made.path, CONVERT, QUANTIZE | {"last_mlp_bits": 8}), "MatMulNBits")
    wide = [node.name.split("/")[-2] for node in products if decoding.attributes(node)["bits"] == 8]
    assert wide == ["up_proj", "down_proj", "lm_head"]


@pytest.mark.parametrize("workflow", ["llama_v2_dml_calibrated", "llama_v2_cpu_calibrated"])
def test_the_shipped_workflows(uneven, workflow):
    workflow = read_workflow(find_workflow(workflow))
    workflow["passes"]["quantize"]["calibration_tokens"] = 2048
    loaded = workflow_of(workflow, uneven.path)
    report = run_preflight(loaded, builder_for(loaded))
    assert report.plan.context.memory > 0 and not Path(".olive-cache").exists()
    plain = copy.deepcopy(workflow)
    plain["passes"]["quantize"] = QUANTIZE | {"probe": False}
    folder, usual = run(workflow, uneven.path), run(plain, uneven.path, "usual")
    assert measured(folder, uneven.path)["kl"].value < 0.7 * measured(usual, uneven.path)["kl"].value
    assert decoding.weight_bytes(folder) == pytest.approx(decoding.weight_bytes(usual), rel=0.03)
    assert all(len(node.input) == 4 for node in decoding.nodes(folder, "MatMulNBits"))
    assert decoding.genai_tokens(folder, [5, 6, 7], 3)
    assert not [path for path in Path(".olive-cache/olive_ext/models").rglob("*") if path.is_file()]


def test_a_target_size_is_met_and_spent_on_the_sensitive(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", hidden_size=512, intermediate_size=1024)
    made.edit_tensors(lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(0.01))
    sizes, divergences = [], []
    for target in (3_400_000, 4_400_000):
        folder = build(made.path, CONVERT, HALF, QUANTIZE | {"target_size": target}, provider="CUDA")
        in_planes = build(made.path, CONVERT, HALF, QUANTIZE | {"target_size": target}, provider="Dml", output="dml")
        sizes += [sum(path.stat().st_size for path in built.iterdir()) / target for built in (folder, in_planes)]
        divergences.append(measured(folder, made.path)["kl"].value)
    assert all(0.93 < size <= 1 for size in sizes) and divergences[1] < 0.7 * divergences[0]
    faint = [decoding.attributes(n) for n in decoding.nodes(folder, "MatMulNBits") if "layers.1/mlp" in n.name]
    assert [(found["bits"], found["block_size"]) for found in faint] == [(4, 128)] * 3
    with pytest.raises(OliveExtError, match=r"takes at least 2\.\d MiB"):
        build(made.path, CONVERT, HALF, QUANTIZE | {"target_size": "1MiB"}, provider="CUDA")


@pytest.mark.parametrize("damage", [False, True])
def test_an_interrupted_calibration_resumes_to_the_same_bytes(uneven, monkeypatch, capsys, damage):
    passes, fits, real = (CONVERT, OPTIMIZE, ALL | {"target_size": "same"}), itertools.count(), sequential.fit
    clean = contents(build(uneven.path, *passes, output="clean"))

    def fit_until_stopped(*arguments):
        if next(fits) == 9:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(sequential, "fit", fit_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        build(uneven.path, *passes)
    if damage:
        next(Path(".olive-cache").rglob("1.codes")).write_bytes(b"")
    assert contents(build(uneven.path, *passes)) == clean
    assert next(fits) == 10 + (15 if damage else 8)
    assert ("Resuming" in capsys.readouterr().out) != damage


@pytest.mark.slow
def test_the_users_text_counts_and_cannot_be_evaluated_on(uneven):
    Path("mine.txt").write_text(texts.EVALUATION_TEXT.read_text("utf-8"), "utf-8")
    passes = CONVERT, ALL | {"calibration_data": "mine.txt", "calibration_tokens": 4096}
    first = contents(build(uneven.path, *passes))
    with pytest.raises(OliveExtError, match="calibrated on passages of"):
        measured("out", uneven.path, tokens=4096)
    Path("mine.txt").write_text(texts.CALIBRATION_TEXT.read_text("utf-8"), "utf-8")
    assert contents(build(uneven.path, *passes)) != first
    with pytest.raises(OliveExtError, match="no text file"):
        build(uneven.path, CONVERT, ALL | {"calibration_data": "nowhere.txt"})


def test_a_pair_cannot_be_calibrated(uneven):
    with pytest.raises(OliveExtError, match="one unmerged decoder"):
        run(document(CONVERT | {"decoder_pair": True}, ALL), uneven.path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_a_model_as_good(uneven):
    found = {}
    for device in ("cpu", "auto"):
        options = ALL | {"calibration_device": device, "target_size": "same"}
        found[device] = measured(build(uneven.path, CONVERT, HALF, options, provider="Dml"), uneven.path)["kl"].value
    assert torch.cuda.max_memory_allocated() > 0
    assert found["auto"] == pytest.approx(found["cpu"], rel=0.25)
