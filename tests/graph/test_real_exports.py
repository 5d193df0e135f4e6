"""Real exports, beside the stock passes and Optimum's own classes."""

import importlib.util
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.transformer_optimization import OrtTransformersOptimization

from olive_ext.errors import OliveExtError
from support import checkpoints, decoding
from support.decoding import error, session
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, run

needs_optimum = pytest.mark.skipif(not importlib.util.find_spec("optimum"), reason="needs the optimum extra")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_large_leftovers(tmp_path):
    yield
    for path in tmp_path.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def fusions(path):
    """A norm with nothing to add counts the same in either spelling."""
    fused = [n.op_type for n in decoding.nodes(path) if n.domain or n.op_type.endswith("LayerNormalization")]
    # With RelativePositionBias, which only CUDA has, the stock pass's T5 does not load on the CPU.
    return Counter(op_type.removeprefix("Skip") for op_type in fused if op_type != "RelativePositionBias")


def assert_fuses_as_much_as_stock(source, result, options):
    accelerator = AcceleratorSpec("cpu", "CPUExecutionProvider")
    stock = create_pass_from_dict(OrtTransformersOptimization, options, True, accelerator)
    theirs = fusions(stock.run(ONNXModelHandler(shutil.copy(source, "copy.onnx")), "stock").model_path)
    assert theirs and fusions(result) >= theirs
    onnx.checker.check_model(result)


def exported(repo, task, **options):
    from optimum.exporters.onnx import main_export

    source = checkpoints.from_hub(repo, "model.safetensors", "spiece.model")
    main_export(str(source), "export", task=task, do_validation=False, **options)
    return Path("export")


def generated(kind, folder, text, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", padding=len(text) > 1)
    return kind.from_pretrained(folder, **options).generate(**inputs, max_new_tokens=12, do_sample=False).tolist()


def test_minilm(capsys):
    folder = checkpoints.from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    source = folder / "onnx/model.onnx"
    feed = dict(transformers.AutoTokenizer.from_pretrained(folder)(checkpoints.TEXT, padding=True, return_tensors="np"))
    feed = {name: array.astype(np.int64) for name, array in feed.items()}
    real = feed["attention_mask"] == 1

    def states(path):
        return session(path).run(None, feed)[0][real].astype("f4")

    expected = states(source)
    assert error(states(build(source, OPTIMIZE)), expected) < 1e-4
    assert "Fused: 6 Attention" in capsys.readouterr().out
    options = {"model_type": "bert", "num_heads": 12, "hidden_size": 384}
    assert_fuses_as_much_as_stock(source, "out/model.onnx", options)
    assert error(states(build(source, HALF | options, provider="Dml")), expected) < 2e-2
    assert np.corrcoef(states(run("onnx_int8", folder)).ravel(), expected.ravel())[0, 1] > 0.999
    assert decoding.weight_bytes("out") < 0.3 * source.stat().st_size and Path("out/tokenizer.json").exists()


@needs_optimum
@pytest.mark.parametrize(("repo", "heads", "hidden"), [("distilbert/distilgpt2", 12, 768), (SMOL, 9, 576)])
def test_optimums_decoders(repo, heads, hidden):
    from optimum.onnxruntime import ORTModelForCausalLM

    export, ids = exported(repo, "text-generation-with-past"), decoding.tokens()
    expected = decoding.onnx_logits(export, ids)
    assert error(decoding.onnx_logits(build(export, OPTIMIZE), ids), expected) < 1e-4
    options = {"model_type": "gpt2", "num_heads": heads, "hidden_size": hidden}
    assert_fuses_as_much_as_stock(export / "model.onnx", "out/model.onnx", options)
    assert generated(ORTModelForCausalLM, "out", ["Once upon"]) == generated(ORTModelForCausalLM, export, ["Once upon"])
    assert error(decoding.onnx_logits(build(export, HALF), ids), expected) < 2e-2
    assert np.corrcoef(decoding.onnx_logits(run("onnx_int8", export), ids).ravel(), expected.ravel())[0, 1] > 0.99


@needs_optimum
def test_optimums_t5_pair():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    export = exported("google-t5/t5-small", "text2text-generation-with-past", no_post_process=True)
    text = ["translate English to German: The house is wonderful.", "translate English to French: Good morning."]
    expected = generated(ORTModelForSeq2SeqLM, export, text, use_merged=False)
    with pytest.raises(OliveExtError, match="set 'strict' to false"):
        build(export, MERGE)
    merged = build(export, MERGE | {"strict": False}, output="merged")
    onnx.checker.check_model(merged / "decoder_model_merged.onnx")
    assert generated(ORTModelForSeq2SeqLM, merged, text) == expected
    without_past = sum((export / f"{part}_model.onnx").stat().st_size for part in ("encoder", "decoder"))
    assert decoding.weight_bytes(merged) < without_past
    assert generated(ORTModelForSeq2SeqLM, run("optimum_merge", export), text) == expected
    assert len(generated(ORTModelForSeq2SeqLM, build(merged, QUANTIZE | {"bits": 8}), text)) == 2
    build(export, OPTIMIZE, output="parts")
    ids = decoding.tokens(batch=1, length=300)  # past the last bucket of relative positions
    states = (
        session(f"{f}/encoder_model.onnx").run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})[0]
        for f in ("parts", export)
    )
    assert error(*states) < 1e-4
    for part in ("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"):
        assert_fuses_as_much_as_stock(
            export / part, f"parts/{part}", {"model_type": "t5", "num_heads": 8, "hidden_size": 512}
        )


@needs_optimum
def test_our_llama_pair_in_optimums_class(llama):
    from optimum.onnxruntime import ORTModelForCausalLM

    merged = run("optimum_merge", build(llama.path, CONVERT | {"decoder_pair": True}, output="pair"))
    prompt = transformers.AutoTokenizer.from_pretrained(merged)("The quick brown", return_tensors="pt")
    inputs = {name: prompt[name] for name in ("input_ids", "attention_mask")}
    found, expected = (
        model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
        for model in (ORTModelForCausalLM.from_pretrained(merged), llama.model)
    )
    assert found == expected


@needs_optimum
def test_stock_conversion_before_our_passes(llama):
    folder = build(
        llama.path,
        {"type": "OptimumConversion", "extra_args": {"task": "text-generation-with-past"}},
        OPTIMIZE,
        QUANTIZE | {"bits": 8},
    )
    assert decoding.logit_error(folder, llama.model) < 0.1


@needs_optimum
def test_a_t5_whose_heads_are_narrower_than_the_model():
    """As in Flan-T5, the number of heads does not divide the width."""
    from optimum.exporters.onnx import main_export
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    sizes = {"d_model": 32, "num_heads": 3, "d_kv": 8, "d_ff": 48, "num_layers": 2, "vocab_size": 320}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    model = checkpoints.randomize(transformers.T5ForConditionalGeneration(config))
    model.save_pretrained("t5")
    main_export("t5", "export", task="text2text-generation-with-past", do_validation=False, no_post_process=True)
    merged, ids = run("optimum_merge", "export"), torch.from_numpy(decoding.tokens())
    assert fusions(merged / "encoder_model.onnx")["Attention"] == 2
    asked = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        torch.stack(one.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **asked).logits).numpy()
        for one in (ORTModelForSeq2SeqLM.from_pretrained(merged), model)
    )
    assert error(found, expected) < 1e-4
