"""Experts, hybrids and multimodal checkpoints in each layout that they come in, and what is refused about them."""

import json
import re

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import save_file

from olive_ext.checkpoints.describe import describe
from olive_ext.errors import OliveExtError
from olive_ext.graph import decoder as builder
from olive_ext.graph.support import check_support
from olive_ext.providers.releases import needs_of, require_runtime
from olive_ext.providers.table import CPU, CUDA, DIRECTML
from support import checkpoints, decoding
from support.decoding import logit_error
from support.families import CASES, DENSE_GRANITE, EXPERTS
from support.prequantized import words
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, run

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def made(case, **more):
    return checkpoints.make("source", CASES[case][0], **CASES[case][1] | more)


def is_right(source, model=None):
    return logit_error(run("llama_v2_cpu_fp32", source.path), model or source.model) < 1e-4


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "granite-moe", "qwen3.5-moe", "lfm2-moe"])
def test_experts_as_transformers_holds_them(case):
    """It saves them as the Hub has them, unless told not to. Since version 5 that is another layout."""
    source = made(case)
    save_file({name: tensor.clone() for name, tensor in source.model.state_dict().items()}, "source/model.safetensors")
    assert is_right(source)


def test_dense_layers_first_and_shares_that_are_not_normalized():
    source = made("qwen3-moe", norm_topk_prob=False, mlp_only_layers=[], decoder_sparse_step=2)
    assert logit_error(build(source.path, CONVERT, output="plain"), source.model) < 1e-4
    if checkpoints.has_runtime("1.32"):
        assert is_right(source)


def test_sigmoid_shares_that_are_not_normalized():
    assert is_right(made("lfm2-moe", norm_topk_prob=False, use_expert_bias=False, routed_scaling_factor=0.7))


def test_granite_4_with_experts_beside_its_mlp():
    assert is_right(checkpoints.make("source", "granitemoehybrid", **DENSE_GRANITE | EXPERTS))


def test_gpt_oss_in_mxfp4():
    """Its experts are as wide as the model, so no shape tells a matrix from its transpose."""
    source, rng = made("gpt-oss", intermediate_size=64), np.random.default_rng(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            codes = rng.integers(0, 16, (count, outputs, inputs // 32, 32), np.uint8)
            scales = rng.integers(121, 124, codes.shape[:-1], np.uint8)
            tensors[f"{name}_blocks"] = torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4)
            tensors[f"{name}_scales"] = torch.from_numpy(scales)
            meaning = np.ldexp(FP4[codes], scales[..., None].astype(int) - 127).reshape(count, outputs, inputs)
            source.model.get_parameter(name).data = torch.from_numpy(meaning).transpose(1, 2).contiguous()

    source.edit_tensors(pack)
    source.edit_config(quantization_config={"quant_method": "mxfp4"})
    assert is_right(source)
    assert logit_error(build(source.path, CONVERT, OPTIMIZE, provider="Dml", output="dml"), source.model) < 1e-4
    source.edit_tensors(lambda tensors: tensors["model.layers.1.mlp.experts.down_proj_scales"][3, 5].fill_(255))
    with pytest.raises(OliveExtError, match=r"down_proj_blocks.*NaN"):
        build(source.path, CONVERT, output="damaged")


def test_gptq_experts_with_their_biases_of_zeros():
    source = made("mixtral")

    def quantize(tensors, plain):
        for name in [name for name in tensors if ".experts." in name]:
            weight, stem = tensors.pop(name).numpy(), name.removesuffix("weight")
            codes = np.clip(np.rint(weight * 16) + 8, 0, 15)
            if plain:
                tensors[name] = torch.from_numpy((codes - 8) / 16)
                continue
            tensors[f"{stem}qweight"] = words(codes, 4).T.contiguous()
            tensors[f"{stem}qzeros"] = words(np.full((1, len(weight)), 7), 4)
            tensors[f"{stem}scales"], tensors[f"{stem}bias"] = (
                torch.full((1, len(weight)), 1 / 16),
                torch.zeros(len(weight)),
            )

    source.edit_tensors(lambda tensors: quantize(tensors, plain=True))
    source.reload().edit_tensors(lambda tensors: quantize(tensors, plain=False))
    source.edit_config(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert is_right(source)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "case", "vision"),
    [
        ("mistral3", "mistral-no-window", VISION),
        ("mistral3", "ministral3", VISION),
        ("qwen3_5", "qwen3.5", QWEN_VISION),
        ("qwen3_5_moe", "qwen3.5-moe", QWEN_VISION),
        ("gemma4", "gemma4", VISION | {"num_key_value_heads": 1, "head_dim": 16}),
        ("gemma4_unified", "gemma4-unified", {"mm_embed_dim": 16, "output_proj_dims": 16}),
    ],
)
def test_the_text_half(model_type, case, vision, tmp_path):
    text_type, settings = CASES[case]
    checkpoints.skip_if_unknown(text_type)
    text = json.loads(json.dumps(checkpoints.SIZES | settings | {"model_type": text_type, "head_dim": 32}))
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    checkpoints.randomize(model).save_pretrained("source")
    source = checkpoints.Made(tmp_path / "source", model)
    unused = {
        "qwen3.5": "mtp.fc.weight",
        "gemma4": "model.language_model.layers.3.self_attn.k_proj.weight",
    }
    if case in unused:
        source.edit_tensors(lambda tensors: tensors.update({unused[case]: torch.ones(2, 2)}))
    assert is_right(source)
    written = json.loads((tmp_path / "out" / "config.json").read_bytes())
    assert written["model_type"] == text_type and hasattr(transformers, written["architectures"][0])


def test_gemma_4_as_published_and_with_a_table_too_large_for_one_buffer(monkeypatch):
    source = made("gemma4", attention_k_eq_v=True, num_global_key_value_heads=1)
    source.edit_config(drop=["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    monkeypatch.setattr(builder, "_LARGEST_TABLE", 3 * 320 * 32)
    assert is_right(source)
    assert sum("embed_tokens_per_layer" in node.name for node in decoding.nodes("out", "Gather")) == 2


def test_lfm2_as_published():
    source = made("lfm2", conv_bias=False, block_ffn_dim_multiplier=1.5)
    source.edit_config(
        drop=["layer_types", "intermediate_size", "tie_word_embeddings"], block_ff_dim=96, tie_embedding=True
    )
    assert is_right(source)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4", "gpt-oss", "qwen3.5-moe", "lfm2"])
def test_a_long_prompt_in_pieces_and_a_merged_pair(case):
    source, ids = made(case), decoding.tokens(batch=1, length=60)
    with torch.no_grad():
        expected = source.model(torch.from_numpy(ids)).logits.numpy()[:, [6, 49, 50, 59]]
    pair = CONVERT | {"decoder_pair": True}
    for folder in (run("llama_v2_cpu_fp32", source.path), build(source.path, pair, OPTIMIZE, MERGE, output="pair")):
        stepper = decoding.Stepper(folder, 1)
        found = np.concatenate([stepper.step(piece) for piece in np.split(ids, [7, 50, 51], axis=1)], 1)
        assert decoding.error(found, expected) < 1e-4


@pytest.mark.parametrize("provider", ["CPU", "CUDA", "WebGpu"])
def test_the_fused_operators(provider):
    folder = build(made("qwen3.5-moe").path, CONVERT | {"torch_dtype": "float16"}, HALF, provider=provider)
    found = decoding.operators(folder)
    fused = [found[name] for name in ("MoE", "LinearAttention", "CausalConvWithState", "GroupQueryAttention")]
    assert fused == [2, 1, 1, 1] and not found["Scan"]
    types = {
        value.name.rpartition(".")[2]: value.type.tensor_type.elem_type for value in decoding.graph_of(folder).input
    }
    assert types["recurrent_state"] == onnx.TensorProto.FLOAT and types["key"] == onnx.TensorProto.FLOAT16
    folder = build(made("gpt-oss").path, CONVERT, HALF, provider=provider, output="sinks")
    assert [node.input[11][-5:] for node in decoding.nodes(folder, "GroupQueryAttention")] == ["sinks"] * 2


@pytest.mark.slow
@pytest.mark.skipif(not checkpoints.has_runtime("1.28"), reason="CUDA's experts need a newer ONNX Runtime")
@pytest.mark.parametrize("case", ["gpt-oss", "qwen3.5-moe"])
def test_experts_whose_results_are_beyond_float16(case):
    source = made(case)

    def enlarge(tensors):
        for name in [name for name in tensors if re.search(r"layers\.0\.mlp.*down_proj", name)]:
            tensors[name] *= (3e3 if case == "gpt-oss" else 6e4) / tensors[name].abs().max()

    source.edit_tensors(enlarge)
    source.reload()
    for provider in ("CUDA", "WebGpu", *["Dml"] * (case == "gpt-oss")):
        assert logit_error(build(source.path, CONVERT, HALF, provider=provider, output=provider), source.model) < 2e-2
    unguarded = build(source.path, CONVERT, HALF | {"guard_overflow": False}, provider="CUDA")
    assert not np.isfinite(decoding.Stepper(unguarded, 2).step(decoding.tokens())).all()


def test_unfused_experts_are_quantized_in_float16_too():
    folder = build(made("gpt-oss").path, CONVERT | {"torch_dtype": "float16"}, QUANTIZE)
    assert decoding.operators(folder)["QMoE"] == 2


def test_directml_runs_every_expert_and_refuses_what_it_cannot_run(capsys):
    run("llama_v2_dml", made("mixtral").path)
    assert re.search(r"through\s+all\s+4\s+instead\s+of\s+2", capsys.readouterr().out)
    for model_type in ("qwen3_5_text", "gpt_oss"):
        with pytest.raises(OliveExtError, match="llama_v2_webgpu"):
            list(check_support(describe({"model_type": model_type}, "It"), DIRECTML, "It"))


def test_a_runtime_that_is_too_old_is_named():
    needs = needs_of(decoding.nodes(run("llama_v2_cpu_fp32", made("mixtral").path)))
    require_runtime(needs, CPU, "1.24.4")
    with pytest.raises(OliveExtError, match=r"experts.*1\.28 or newer on CUDA.*onnxruntime-gpu"):
        require_runtime(needs, CUDA, "1.27.0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"), r"lacks '.*experts\.2\.w3\.weight'"),
        (lambda t: t.pop("model.layers.0.block_sparse_moe.gate.weight"), r"lacks '.*block_sparse_moe\.gate\.weight'"),
        (lambda t: t.update({"model.layers.0.block_sparse_moe.experts.4.w1.weight": torch.ones(2)}), r"holds '.*s\.4"),
        (lambda t: t.update({"model.layers.0.block_sparse_moe.experts.3.w2.weight": torch.ones(2)}), r"3\.w2.*shape"),
        (lambda t: t["model.layers.0.block_sparse_moe.experts.3.w2.weight"].fill_(np.nan), r"w2.*expert.*NaN"),
    ],
)
def test_damaged_experts(change, message):
    source = made("mixtral")
    source.edit_tensors(change)
    with pytest.raises(OliveExtError, match=message):
        build(source.path, CONVERT)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mixtral", "num_experts_per_tok", 9),
        ("mixtral", "hidden_act", "gelu"),
        ("qwen3_5_text", "linear_num_value_heads", 24),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 32),
        ("qwen3_5_text", "layer_types", ["conv"] * 32),
        ("qwen3_5_text", "linear_conv_kernel_dim", 1),
        ("gemma4_text", "enable_moe_block", True),
        ("gemma4_text", "num_kv_shared_layers", 28),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"0": {"intermediate_size": 8}}),
    ],
)
def test_keys_that_are_refused_by_name(model_type, key, value):
    with pytest.raises(OliveExtError, match=key):
        describe({"model_type": model_type, key: value}, "It")
