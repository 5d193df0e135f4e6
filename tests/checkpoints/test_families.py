"""Every family and feature against transformers, on the CPU's graph and on DirectML's."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from olive_ext.checkpoints.describe import describe
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.rope import ROPE_TYPES
from support import checkpoints, decoding
from support.decoding import logit_error
from support.families import CASES, HYBRIDS, TRAINED, long_rope, rope
from support.workflows import CONVERT, HALF, OPTIMIZE, build, run

NEWER = list(CASES)[list(CASES).index("ministral3") :]


def has_experts(case):
    return bool(CASES[case][1].get("num_experts_per_tok"))


def builds_for_cuda(case):
    return not has_experts(case) or checkpoints.has_runtime("1.28")


@pytest.mark.parametrize("case", CASES)
def test_logits_and_generation_match_transformers(case, tmp_path):
    model_type, settings = CASES[case]
    made = checkpoints.make(tmp_path / "source", model_type, **settings)
    assert logit_error(build(made.path, CONVERT, output="plain"), made.model) < 1e-4
    assert logit_error(run("llama_v2_cpu_fp32", made.path, "cpu"), made.model) < 1e-4
    folders = ["plain", "cpu"]
    if case not in HYBRIDS:
        folders.append(build(made.path, CONVERT, OPTIMIZE, provider="Dml", output="dml32"))
        assert logit_error("dml32", made.model) < 1e-4
        assert logit_error(run("llama_v2_dml_fp16", made.path, "dml16"), made.model) < 2e-2
    if builds_for_cuda(case):
        assert logit_error(build(made.path, CONVERT, HALF, provider="CUDA", output="cuda16"), made.model) < 2e-2
    if "longrope" in case:
        return  # the switch has tests of its own
    for folder in folders[1:]:
        assert logit_error(folder, made.model, buffer=32) < 1e-4
    prompt = decoding.tokens()[0, : decoding.PROMPT]
    expected = decoding.torch_tokens(made.model, prompt, 12)
    for folder in folders:
        assert decoding.without_end(decoding.genai_tokens(folder, prompt, 12)) == expected, folder


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case in NEWER)) for case in CASES])
def test_int4_workflows_and_tokenizer(case, tmp_path):
    made = checkpoints.make(tmp_path / "source", CASES[case][0], **CASES[case][1])
    for workflow in (
        "llama_v2_cpu",
        *["llama_v2_cuda"] * builds_for_cuda(case),
        *["llama_v2_dml"] * (case not in HYBRIDS),
    ):
        ids = decoding.tokens()
        found, expected = (
            decoding.onnx_logits(run(workflow, made.path, workflow), ids),
            decoding.torch_logits(made.model, ids),
        )
        # In so small a model, rounding also changes which experts a token gets.
        least = 0.8 if has_experts(case) else 0.9
        assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > least
    assert len(decoding.genai_tokens("llama_v2_cpu", [5, 6, 7], 4)) > 0
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(made.path)
    for text in checkpoints.TEXT:
        assert decoding.genai_encode("llama_v2_cpu", text) == tokenizer(text).input_ids


@pytest.mark.parametrize("seed", range(10))
def test_random_config_combinations(seed, tmp_path):
    rng = random.Random(seed)
    model_type = rng.choice(["llama", "mistral", "qwen2", "qwen3", "gemma2", "granite", "smollm3"])
    kv_heads = rng.choice([1, 2, 3])
    heads, head_size = kv_heads * rng.choice([1, 2, 3]), rng.choice([8, 12, 16, 32])
    settings = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * head_size,
        "intermediate_size": rng.randrange(20, 130),
        "num_hidden_layers": rng.choice([1, 2, 4]),
        "tie_word_embeddings": rng.random() < 0.5,
        "rope_theta": rng.choice([50.0, 1e4, 1e6]),
        "rms_norm_eps": rng.choice([1e-6, 1e-2]),
    }
    settings |= rng.choice([{}, rope("linear", factor=2.0), rope("yarn", factor=4.0, beta_fast=2, **TRAINED)])
    if model_type in ("llama", "mistral", "qwen3", "gemma2"):
        settings["head_dim"] = rng.choice([8, 16, 20, 48])
    if model_type in ("mistral", "gemma2"):
        settings["sliding_window"] = rng.randrange(2, 15)
    if model_type in ("llama", "qwen3", "granite"):
        settings["attention_bias"] = rng.random() < 0.5
    made = checkpoints.make(
        tmp_path / "source", model_type, rng.choice([torch.float16, torch.bfloat16]), seed, **settings
    )
    for provider in ("CPU", "Dml"):
        assert logit_error(build(made.path, CONVERT, OPTIMIZE, provider=provider, output=provider), made.model) < 1e-4


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_are_those_of_transformers(model_type):
    checkpoints.skip_if_unknown(model_type)
    # Granite 4's defaults call for layers that the builder lacks.
    bare = {"layer_types": ["attention"] * 32} if model_type == "granitemoehybrid" else {}
    bare |= {"rope_theta": 5e5} if model_type == "olmo3" else {}  # whose default changed in transformers 5
    full = json.loads(transformers.AutoConfig.for_model(model_type, **bare).to_json_string())
    assumed, stated = describe({"model_type": model_type, **bare}, "bare"), describe(full, "full")
    assert replace(assumed, layers=()) == replace(stated, layers=())
    for pair in zip(assumed.layers, stated.layers, strict=True):  # pytest takes minutes to tell whole decoders apart
        assert pair[0] == pair[1]


def test_longrope_after_the_switch_and_in_a_long_buffer(tmp_path):
    made = checkpoints.make(tmp_path / "source", "phi3", **long_rope(8))
    ids = decoding.tokens(batch=1)
    with torch.no_grad():
        long = made.model(torch.from_numpy(ids)).logits.numpy()
    # A cache that is filled again past the switch, as generation does.
    assert decoding.error(decoding.Stepper(run("llama_v2_cpu_fp32", made.path), 1).step(ids), long[:, -1:]) < 1e-4
    # In a buffer that reaches past the switch, the real length still chooses.
    folder = build(made.path, CONVERT, OPTIMIZE, provider="Dml", output="dml")
    assert logit_error(folder, made.model, buffer=32) < 1e-4
    assert decoding.error(decoding.Stepper(folder, 1, 32).step(ids), long[:, -1:]) < 1e-4


def test_directml_gets_fused_attention_only_where_it_is_honoured(tmp_path):
    made = checkpoints.make(tmp_path / "source", CASES["gemma3"][0], **CASES["gemma3"][1])
    folder = run("llama_v2_dml", made.path)
    (fused,) = decoding.nodes(folder, "GroupQueryAttention")
    assert set(decoding.attributes(fused)) == {"num_heads", "kv_num_heads", "scale"}
    assert decoding.operators(folder)["Softmax"] == 1


def test_the_table_in_the_docs_is_true():
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text("utf-8")
    table = page.partition("| --- |")[2].partition("\n\n")[0]
    rows = {m[1]: m[2] for m in re.finditer(r"^\|[^|]+\| `(\w+)`[^|]*\|(.*)$", table, re.MULTILINE)}
    assert set(rows) == set(FAMILIES) == {model_type for model_type, _ in CASES.values()}
    for model_type, row in rows.items():
        limited = FAMILIES[model_type].slides is not None
        assert ("refused" in row) == (FAMILIES[model_type].recurrence is not None), model_type
        assert ("standard operators" in row) == limited, model_type
    assert all(f"`{kind}`" in page for kind in ROPE_TYPES)
