"""Stock workflows, migrated and then built."""

import json
import os
from pathlib import Path

import pytest
import transformers

from olive_ext.errors import OliveExtError
from olive_ext.migration.workflow import migrate
from olive_ext.olive_integration.start import open_workflow, run_workflow
from olive_ext.runtime import Model
from support import checkpoints, decoding
from support.workflows import command, document, run, saved

RECIPES = Path(os.environ.get("OLIVE_RECIPES") or Path(__file__).parents[3] / "shared/data/olive-recipes")
"""A folder of workflows from microsoft/olive-recipes."""
BUILDER = {"type": "ModelBuilder", "precision": "int4"}
GPTQ = {"type": "gptq", "group_size": 64}


def stock(model, *passes, **settings):
    return document(*passes, **settings) | {"input_model": {"type": "HfModel", "model_path": str(model)}}


def quantized(folder):
    found = {node.name: decoding.attributes(node) for node in decoding.nodes(folder, "MatMulNBits")}
    return {name: (settings["bits"], settings["block_size"]) for name, settings in found.items()}


@pytest.mark.slow
def test_the_command_accounts_for_everything_and_overwrites_nothing(llama):
    passes = [
        {"type": "QUAROT", "seed": 3},
        {"type": "selectiveMixedPrecision", "config": {"algorithm": "k_quant_down"}},
        GPTQ | {"damp_percent": 0.1, "overrides": {"model.layers.1.self_attn.o_proj": {"bits": 8}}},
        {"type": "Rtn", "bits": 8, "lm_head": True, "embeds": True, "group_size": 64},
        BUILDER | {"extra_options": {"enable_cuda_graph": True}},
        {"type": "GraphSurgeries", "surgeries": [{"surgeon": "tieWordEmbeddings"}], "external_data_name": "w.data"},
    ]
    evaluators = {"mmlu": {"type": "LMEvaluator", "tasks": ["mmlu"]}}
    before = stock(llama.path, *passes, provider="CUDA", evaluators=evaluators)
    original = Path(saved(before)).read_bytes()
    done = command("olive-ext", "migrate", "workflow.json", "-o", "new.json")
    assert done.returncode == 0, done.stderr
    words = "QUAROT seed algorithm damp_percent overrides group_size embeds enable_cuda_graph external_data_name"
    assert [word for word in words.split() if word not in done.stdout] == []
    new = json.loads(Path("new.json").read_bytes())
    assert new | {"passes": None} == before | {"passes": None}
    for target in ("workflow.json", "new.json"):
        assert "left as it is" in command("olive-ext", "migrate", "workflow.json", "-o", target).stderr
    assert Path("workflow.json").read_bytes() == original

    new["passes"]["pass4"]["quantization"]["calibration_tokens"] = 256
    found = quantized(run(new))
    wide = {name.removeprefix("/model/layers.") for name, (bits, _) in found.items() if bits == 8}
    assert wide == {"0/mlp/down_proj/MatMul", "1/self_attn/o_proj/MatMul", "/lm_head/MatMul"}
    assert {block for _, block in found.values()} == {64} and Path("out/w.data").exists()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_model_and_a_quantized_head(bits):
    made = checkpoints.make("source", "llama", tie_word_embeddings=True)
    new = migrate(stock(made.path, GPTQ | {"bits": bits, "lm_head": True, "sym": True}, BUILDER)).document
    new["passes"]["pass1"]["quantization"]["calibration_tokens"] = 256
    assert set(quantized(run(new)).values()) == {(bits, 64)}


def test_the_old_four_passes(llama):
    passes = [
        {"type": "OptimumConversion", "components": ["decoder_model", "decoder_with_past_model"]},
        {"type": "OrtTransformersOptimization", "config": {"float16": True, "keep_io_types": False}},
        {"type": "OptimumMerging", "strict": False},
        {"type": "OnnxBlockWiseRtnQuantization", "bits": 8},
    ]
    folder = run(migrate(stock(llama.path, *passes, provider="Dml")).document)
    assert decoding.operators(folder)["If"] == 1 and {block for _, block in quantized(folder).values()} == {128}
    assert decoding.logit_error(folder, llama.model) < 0.05


def test_alternatives_and_unknown_passes_keep_their_places(llama):
    choices = [{"type": "OnnxKQuantQuantization", "bits": bits} for bits in (4, 8)]
    passes = BUILDER | {"precision": "fp32"}, choices, {"type": "OnnxPeepholeOptimizer"}
    migration = migrate(stock(llama.path, *passes, search_strategy=True))
    _, new, last = migration.document["passes"].values()
    assert [(one["type"], one["bits"], one["block_size"]) for one in new] == [
        ("StreamingQuantization", b, 32) for b in (4, 8)
    ]
    assert last == passes[-1] and "stays Olive's own" in migration.passes[-1].fate


def test_a_data_config_is_what_it_calibrates_on(llama):
    Path("script.py").write_text(
        "import torch\nfrom olive.data.registry import Registry\n"
        "@Registry.register_dataset()\ndef mine():\n"
        "    return [({'input_ids': torch.arange(40, 200)}, 0)] * 2\n"
    )
    data = {"name": "mine", "user_script": "script.py", "load_dataset_config": {"type": "mine"}}
    saved(migrate(stock(llama.path, GPTQ | {"data_config": data}, BUILDER)).document)
    run_workflow(open_workflow("workflow.json", output="out"))
    (text,) = Path(".olive-cache/texts").iterdir()
    assert len(text.read_text().splitlines()) == 2 and Model("out").generate([5], max_tokens=1)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([GPTQ | {"bits": 2}, BUILDER], "2 bits"),
        ([GPTQ | {"group_size": -1}, BUILDER], "groups of -1"),
        ([GPTQ | {"groupsize": 32}, BUILDER], "its option 'groupsize'"),
        ([GPTQ | {"data_config": "none"}, BUILDER], "has no 'none'"),
        ([GPTQ], "gives a PyTorch model"),
        ([GPTQ, {"type": "LoRA"}, BUILDER], "'pass1' stands between"),
        ([BUILDER | {"use_qdq": True}], "'use_qdq'"),
        ([{"type": "OnnxPeepholeOptimizer"}], "nothing to migrate"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(llama, passes, message):
    with pytest.raises(OliveExtError, match=message):
        migrate(stock(llama.path, *passes))


def test_numbers_and_switches_in_quotes_and_a_misspelled_input(llama):
    typed = GPTQ | {"bits": 4, "sym": False, "lm_head": False}
    quoted = {name: str(value).lower() for name, value in typed.items()}
    assert migrate(stock(llama.path, quoted, BUILDER)).document == migrate(stock(llama.path, typed, BUILDER)).document
    with pytest.raises(OliveExtError, match="Did you mean 'HfModel'"):
        migrate(document(BUILDER, input_model={"type": "HfModle", "model_path": "any"}))


def test_a_family_without_a_builder_is_refused():
    with pytest.raises(OliveExtError, match="no builder for source, a 'gpt_neox' model"):
        migrate(stock(checkpoints.make("source", "gpt_neox").path, BUILDER))


@pytest.mark.parametrize("program", ["preflight", "doctor"])
@pytest.mark.parametrize("entry", [{"type": "OptimumMerging"}, GPTQ], ids=["cannot run", "does not fit"])
def test_a_stock_workflow_in_trouble_is_pointed_here(llama, program, entry):
    done = command("olive-ext", program, saved(stock(llama.path, entry, max_memory="500MiB")))
    assert done.returncode == 1 and "olive-ext migrate" in done.stderr


@pytest.mark.skipif(not RECIPES.is_dir(), reason="OLIVE_RECIPES names no folder")
@pytest.mark.slow
def test_published_recipes_build_on_a_small_model_of_their_family():
    families = {"SmolLM3": "smollm3", "Qwen2.5": "qwen2", "Distill-Qwen": "qwen2", "Qwen3-": "qwen3", "Phi-": "phi3"}
    families |= {"Mistral-NeMo": "mistral", "translategemma": "gemma3_text", "bert": "bert"}
    chains, refused = {}, []
    for path in sorted(RECIPES.glob("*.json")):
        family = next((kind for word, kind in families.items() if word in path.name), "llama")
        if not (model := Path(family)).exists():
            checkpoints.make(model, family, head_dim=16)
        if family == "bert":
            transformers.AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(
                model := "classifier"
            )
        try:
            new = migrate(json.loads(path.read_bytes()), str(model)).document
        except OliveExtError as error:
            refused.append(str(error))
            continue
        new = {key: value for key, value in new.items() if not key.startswith("evaluator")}  # which need data sets
        chains[json.dumps([family, list(new["passes"].values())])] = new
    reasons = "automatic-speech-recognition", "quant_mode"
    assert [text for text in refused if not any(reason in text for reason in reasons)] == [] and len(chains) > 15
    for new in chains.values():
        for entry in new["passes"].values():
            entry.get("search", {}).pop("max_length", None)  # which is beyond a small model's
            if "calibration" in entry.get("quantization", {}):
                entry["quantization"]["calibration_tokens"] = 256
        folder = run(new)
        assert "classifier" in str(new["input_model"]) or Model(folder, provider="cpu").generate([5, 6], max_tokens=2)
