"""Experts and hybrids: quantizing, scoring and calibrating them."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from test_quality import measured

from olive_ext.graph.quantization.sites import find_sites
from olive_ext.layerwise import quality
from olive_ext.layerwise.cut import SegmentedGraph
from olive_ext.layerwise.experts import Mixture
from olive_ext.transforms.source import source_at
from olive_ext.weights.compare import Comparer
from support import checkpoints, decoding
from support.families import CASES
from support.gpu import GPU, INT4, needs_gpu
from support.providers import assert_right_on
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, run

CALIBRATE = QUANTIZE | {"calibration": ["awq", "clip", "gptq"], "calibration_tokens": 256, "threads": 1}


def make(case, **changes):
    model_type, settings = CASES[case]
    return checkpoints.make("source", model_type, **settings | changes)


@pytest.mark.parametrize("case", ["qwen3-moe", "gpt-oss"])
def test_our_mixture_equals_onnx_runtimes(case):
    folder = build(make(case).path, CONVERT, OPTIMIZE)
    model: ir.Model = source_at(str(folder), prefer_checkpoint=False).open(Comparer(True)).model.graphs["model"]
    mixture = Mixture(*[site for site in find_sites(model) if site.is_expert][:2])
    rng, node = np.random.default_rng(0), mixture.first.node
    values = {
        mixture.features: 4 * rng.standard_normal((1, 9, mixture.first.matrix.width), "f4"),
        mixture.scores: rng.standard_normal((9, mixture.first.experts), "f4"),
    }
    (expected,) = SegmentedGraph(model).part([node], node.outputs).load(1).run(values).values()
    found = mixture.run(values, lambda site, expert, x: x @ site.matrix.read_rows(site.rows_of(expert)).T)
    assert decoding.error(found, expected) < 1e-5


@pytest.mark.parametrize(("case", "provider"), [("granite-moe", "CPU"), ("gpt-oss", "CPU"), ("mixtral", "CUDA")])
def test_experts_become_qmoe_and_routers_stay_exact(case, provider):
    made, errors = make(case, num_experts_per_tok=4), []  # all of them, so that no choice flips
    for bits in (4, 8):
        passes = CONVERT, OPTIMIZE if provider == "CPU" else HALF, QUANTIZE | {"bits": bits}
        folder = build(made.path, *passes, provider=provider)
        mixtures = decoding.nodes(folder, "QMoE")
        assert [decoding.attributes(node)["expert_weight_bits"] for node in mixtures] == [bits] * 2
        assert all((len(node.input) > 11) == (provider == "CPU") for node in mixtures)
        assert sum("/router/" in node.name for node in decoding.nodes(folder, "MatMul")) == 2
        errors.append(measured(folder, made.path)["kl"].value)
    assert errors[0] < 0.1 and errors[1] < errors[0] / 30


def test_each_expert_gets_its_own_column_scales():
    made = make("granite-moe")
    with torch.no_grad():
        for layer in made.model.model.layers:
            first, second = (w for w in layer.block_sparse_moe.parameters() if w.ndim == 3)
            for expert in range(len(first)):
                first[expert, second.shape[2] + expert :: 4] *= 8
                second[expert, :, expert::4] /= 8
    made.model.save_pretrained(made.path)
    only = QUANTIZE | {"nodes_to_include": ["*/experts/*"]}
    on, off = (measured(build(made.path, CONVERT, only | {"balance_columns": b}), made.path) for b in (True, False))
    assert on["kl"].value < 0.5 * off["kl"].value


def test_the_bytes_do_not_depend_on_the_threads():
    made = make("qwen3-moe")
    one, four = (build(made.path, CONVERT, OPTIMIZE, QUANTIZE | {"threads": n}, output=str(n)) for n in (1, 4))
    assert contents(one) == contents(four)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3.5-moe", "lfm2", "gemma4"])
def test_states_and_shared_caches_are_cut_and_calibrated(case, monkeypatch, capsys):
    monkeypatch.setattr(quality, "_PART_BYTES", 1)
    made = make(case)
    plain, calibrated = (
        measured(build(made.path, CONVERT, OPTIMIZE, options), made.path) for options in (QUANTIZE, CALIBRATE)
    )
    assert "weights alone" not in capsys.readouterr().out
    assert 0 < calibrated["kl"].value < plain["kl"].value


def test_an_expert_that_sees_few_tokens_or_none_is_no_worse_for_calibration():
    made = make("mixtral", num_local_experts=64, num_experts_per_tok=1)
    only = {"nodes_to_include": ["*/experts/*"]}
    plain, calibrated = (
        measured(build(made.path, CONVERT, options | only), made.path)["kl"].value
        for options in (QUANTIZE, CALIBRATE | {"calibration_tokens": 64})
    )
    assert calibrated < 1.15 * plain


@needs_gpu
@pytest.mark.parametrize("case", ["granite-moe", "gpt-oss"])
def test_quantized_experts_are_right_on_a_gpu(case):
    folder = run(INT4, make(case).path)
    assert len(decoding.nodes(folder, "QMoE")) == 2
    assert_right_on(GPU.kind, folder)
