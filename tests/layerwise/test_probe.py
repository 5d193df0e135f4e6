"""The probe, and how a target size is spent."""

from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, get_available_providers
from test_quality import measured

from olive_ext.errors import Unscorable
from olive_ext.graph.quantization import mixing, rope_tables
from olive_ext.hardware.devices import gpus_for
from olive_ext.hardware.webgpu import has_plugin
from olive_ext.layerwise import probe
from olive_ext.providers.table import CUDA, DIRECTML, WEBGPU
from olive_ext.transforms import quantization
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.run import builder_for
from support import checkpoints, decoding
from support.families import CASES
from support.providers import assert_right_on
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, run, workflow_of

WIDE = {"hidden_size": 256, "intermediate_size": 768}


def test_large_activations_are_found_where_the_weights_do_not_show_them(own_llama):
    def enlarge(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name] *= 0.3
            tensors[name][::16] *= 12

    own_llama.edit_tensors(enlarge)
    on, off = (
        measured(build(own_llama.path, CONVERT, OPTIMIZE, QUANTIZE | {"probe": flag}), own_llama.path)["kl"].value
        for flag in (True, False)
    )
    assert on < 0.5 * off


@pytest.mark.parametrize("provider", ["CPU", "CUDA", "Dml", "WebGpu"])
def test_a_large_input_of_the_mlps_last_matrix_is_scaled_for_every_provider(own_llama, provider):
    def enlarge(tensors):
        for name in (name for name in tensors if "up_proj" in name):
            tensors[name] *= 0.05
            tensors[name][::32] *= 60

    own_llama.edit_tensors(enlarge)
    only = QUANTIZE | {"nodes_to_include": ["*/mlp/*"], "eight_bit_nodes": ["*/gate_proj/*", "*/up_proj/*"]}
    first = CONVERT, OPTIMIZE if provider == "CPU" else HALF
    built = (
        build(own_llama.path, *first, only | {"balance_columns": flag, "accuracy_level": 0}, provider=provider)
        for flag in (True, False)
    )
    on, off = (measured(folder, own_llama.path)["kl"].value for folder in built)
    assert on < 0.5 * off


def test_16_bit_scales_are_right_in_a_session_without_optimizations(llama):
    folder = build(llama.path, CONVERT, OPTIMIZE, QUANTIZE | {"target_size": "same", "accuracy_level": 0})
    scales = [one for one in decoding.graph_of(folder).initializer if one.name.endswith("_scales")]
    assert {one.data_type for one in scales} == {TensorProto.BFLOAT16}
    ids, plain = decoding.tokens(batch=1), SessionOptions()
    expected, plain.graph_optimization_level = decoding.onnx_logits(folder, ids), GraphOptimizationLevel.ORT_DISABLE_ALL
    with patch.object(decoding, "session", return_value=InferenceSession(folder / "model.onnx", plain)) as opened:
        assert decoding.error(decoding.onnx_logits(folder, ids), expected) < 1e-4
    assert opened.called


def test_16_bit_scales_buy_a_better_model_at_the_same_size():
    made = checkpoints.make("source", "llama", vocab_size=2000, **WIDE)
    same, usual = (
        measured(build(made.path, CONVERT, OPTIMIZE, QUANTIZE | options), made.path)["kl"].value
        for options in ({"target_size": "same"}, {})
    )
    assert 0 < same < usual


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_the_sensitive_matrix_gets_8_bits_in_whichever_layer_it_is(layer):
    made = checkpoints.make("source", "llama", num_hidden_layers=4)

    def quieten(tensors):
        for name in (name for name in tensors if "down_proj" in name or "o_proj" in name):
            tensors[name] *= 1 if f"{layer}.mlp" in name else 0.05

    made.edit_tensors(quieten)
    folder = build(made.path, CONVERT, OPTIMIZE, QUANTIZE | {"eight_bit_share": 0.21})
    wide = {node.name for node in decoding.nodes(folder, "MatMulNBits") if decoding.attributes(node)["bits"] == 8}
    assert {f"/model/layers.{layer}/mlp/{name}_proj/MatMul" for name in ("up", "down")} <= wide


def test_an_interrupted_build_does_not_probe_again(monkeypatch):
    made, passes = checkpoints.make("source", CASES["mixtral"][0], **CASES["mixtral"][1]), (CONVERT, OPTIMIZE, QUANTIZE)
    clean = contents(build(made.path, *passes, output="clean"))
    stopping = patch.object(quantization, "scaled", side_effect=[DEFAULT, KeyboardInterrupt], wraps=quantization.scaled)
    with stopping, pytest.raises(KeyboardInterrupt):
        build(made.path, *passes)
    monkeypatch.delattr(probe, "probe")
    assert contents(build(made.path, *passes)) == clean


def test_a_model_that_cannot_be_run_is_still_built_and_says_so(llama, monkeypatch, capsys):
    def refuse(*_):
        raise Unscorable("No such operator.")

    monkeypatch.setattr(probe, "probe", refuse)
    folder = build(llama.path, CONVERT, OPTIMIZE, QUANTIZE | {"target_size": "same"})
    assert "weights alone, and so less well. No such operator." in capsys.readouterr().out
    assert decoding.logit_error(folder, llama.model) < 0.5


@pytest.mark.parametrize("workflow", ["llama_v2_cpu", "llama_v2_dml", "llama_v2_webgpu"])
def test_the_default_stays_within_q4_k_m_and_the_preflight_knows_its_size(workflow):
    made = checkpoints.make("source", "llama", num_hidden_layers=4, vocab_size=8000, tie_word_embeddings=True, **WIDE)
    weights = {name: w.numel() for name, w in made.model.model.named_parameters() if w.ndim == 2}
    q6_k = [name for name in weights if "embed" in name or name.endswith(("v_proj.weight", "down_proj.weight"))]
    q6_k = [name for name in q6_k if not name.startswith(("layers.0", "layers.1"))]
    peer = sum(size * (210 if name in q6_k else 144) / 256 for name, size in weights.items()) + 16 * 8000
    loaded = workflow_of(workflow, made.path)
    planned = run_preflight(loaded, builder_for(loaded)).plan.nbytes
    size = sum(path.stat().st_size for path in run(workflow, made.path).iterdir())
    assert 0.93 * peer < size <= peer and size == pytest.approx(planned, rel=0.03)


@pytest.fixture
def refined_head(monkeypatch):
    """Half of a small model's 320 tokens."""
    options = mixing.Mixer._of_table
    monkeypatch.setattr(
        mixing.Mixer,
        "_of_table",
        lambda self, sites: [s for s in options(self, sites) if s[sites[-1]].refined == 160][:1],
    )


@pytest.mark.parametrize(("provider", "tied"), [("CPU", True), ("Dml", True), ("WebGpu", True), ("CPU", False)])
def test_a_refined_head_is_all_but_exact_for_its_first_and_last_tokens(provider, tied, refined_head):
    made = checkpoints.make("source", "llama", tie_word_embeddings=tied)

    def quieten(tensors):  # or the layers would enlarge the little that is left in a tied embedding
        for name in (name for name in tensors if "down_proj" in name or "o_proj" in name):
            tensors[name] *= 0.05

    made.edit_tensors(quieten)
    made = made.reload()
    only = {"nodes_to_include": ["/lm_head/*", *["*embed_tokens*"] * tied], "target_size": "same", "accuracy_level": 0}
    folder = build(made.path, CONVERT, OPTIMIZE if provider == "CPU" else HALF, QUANTIZE | only, provider=provider)
    ids = decoding.tokens(150, batch=1)
    found, expected = decoding.onnx_logits(folder, ids), decoding.torch_logits(made.model, ids)
    errors = np.square(found - expected).reshape(-1, 320).mean(0)
    assert max(errors[:160].mean(), errors[-3:].mean()) < 0.05 * errors[160:-3].mean()
    assert errors[160:-3].mean() < 0.02 * np.square(expected).mean()


@pytest.mark.parametrize("wide", [["q"], ["v"], ["k", "v", "o"], ["up", "down"]])
def test_8_bit_planes_join_their_neighbours_matmul_on_directml(wide):
    made = checkpoints.make("source", "qwen2", hidden_size=256, num_attention_heads=2, num_key_value_heads=1)
    options = {"eight_bit_nodes": [f"*/{name}_proj/*" for name in wide], "block_size": 128, "balance_columns": False}
    options |= {"probe": False, "accuracy_level": 0}
    packed, plain = (
        build(made.path, CONVERT, OPTIMIZE, QUANTIZE | options, provider=name, output=name) for name in ("Dml", "CPU")
    )
    assert len(decoding.nodes(packed, "MatMulNBits")) == 2 * 4 + 2
    ids = decoding.tokens(batch=1)
    assert decoding.error(decoding.onnx_logits(packed, ids), decoding.onnx_logits(plain, ids)) < 2e-3


def test_rotary_tables_that_are_computed_at_load_equal_the_stored_ones(monkeypatch):
    made = checkpoints.make("source", "llama", max_position_embeddings=1 << 16)
    passes, ids = (CONVERT, OPTIMIZE, QUANTIZE | {"target_size": "same"}), decoding.tokens(batch=1)
    computed = build(made.path, *passes, output="computed")
    monkeypatch.setattr(rope_tables, "MIB", 1 << 40)
    stored = build(made.path, *passes, output="stored")
    assert decoding.weight_bytes(stored) - decoding.weight_bytes(computed) >= 1 << 22
    assert decoding.error(decoding.onnx_logits(computed, ids), decoding.onnx_logits(stored, ids)) < 1e-2


@pytest.mark.parametrize("provider", [DIRECTML, CUDA, WEBGPU], ids=lambda provider: provider.kind)
def test_a_mixed_model_with_a_refined_head_is_right_on_the_gpu(provider, refined_head, monkeypatch):
    if not (has_plugin() if provider is WEBGPU else provider.name in get_available_providers()):
        pytest.skip(f"needs {provider.title}")
    if not gpus_for(provider):
        pytest.skip("needs a GPU")
    monkeypatch.setattr(rope_tables, "MIB", 0)
    made = checkpoints.make("source", "qwen2", tie_word_embeddings=True, hidden_size=256, num_attention_heads=2)
    wide = ["*.0/*/v_proj/*", "*.0/*/o_proj/*", "*.1/*/k_proj/*", "*.1/*/up_proj/*"]
    passes = CONVERT, HALF, QUANTIZE | {"eight_bit_nodes": wide, "target_size": "same"}
    assert_right_on(provider.kind, build(made.path, *passes, provider=provider.name.removesuffix("ExecutionProvider")))


@pytest.mark.parametrize("provider", ["WebGpu", "CUDA"])
def test_zero_points_that_are_not_stored_take_nothing_of_the_budget(provider):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 6, "num_local_experts": 8}
    made, target = checkpoints.make("source", "mixtral", **sizes), 27_000_000
    folder = build(made.path, CONVERT, HALF, QUANTIZE | {"target_size": target, "probe": False}, provider=provider)
    assert 0.975 < sum(path.stat().st_size for path in folder.iterdir()) / target <= 1
