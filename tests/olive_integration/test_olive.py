"""The passes inside Olive: called by themselves, beside stock passes, and in a search."""

import json
from pathlib import Path

import olive.workflows
import pytest
from olive.hardware import AcceleratorSpec
from olive.model import HfModelHandler, ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.conversion import OnnxConversion
from olive.passes.onnx.model_builder import ModelBuilder
from olive.passes.onnx.optimum_merging import OptimumMerging
from olive.passes.onnx.rtn_quantization import OnnxBlockWiseRtnQuantization
from olive.passes.onnx.split import SplitModel
from olive.passes.onnx.transformer_optimization import OrtTransformersOptimization

from olive_ext.common.files import stamps_named_in
from olive_ext.errors import OliveExtError
from olive_ext.passes.conversion import StreamingOnnxConversion
from olive_ext.passes.optimization import StreamingOrtTransformersOptimization
from olive_ext.passes.quantization import StreamingQuantization
from olive_ext.transforms.registry import TRANSFORMS
from support import decoding
from support.decoding import logit_error, operators
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, contents, document, last_footprint, run

CPU = AcceleratorSpec("cpu", "CPUExecutionProvider")
RTN = {"type": "OnnxBlockWiseRtnQuantization", "bits": 8, "block_size": 32, "is_symmetric": False}
RTN |= {"nodes_to_include": ["/lm_head/MatMul"]}
PEEPHOLE = {"type": "OnnxPeepholeOptimizer"}


def test_passes_called_by_themselves_return_whole_models(llama):
    model = HfModelHandler(str(llama.path))
    for index, kind in enumerate([StreamingOnnxConversion, StreamingOrtTransformersOptimization]):
        model = create_pass_from_dict(kind, {}, disable_search=True).run(model, f"step{index}")
        assert isinstance(model, ONNXModelHandler)
        assert logit_error(model.model_path, llama.model) < 1e-4
    model = create_pass_from_dict(StreamingQuantization, {"bits": 8}, disable_search=True).run(model, "last")
    assert logit_error(model.model_path, llama.model) < 0.1 and Path("last/tokenizer.json").exists()
    with pytest.raises(OliveExtError, match="Did you mean 'bits'"):
        create_pass_from_dict(StreamingQuantization, {"bit": 8})


def test_a_twin_takes_or_refuses_every_stock_option():
    stock = (OnnxConversion, OrtTransformersOptimization, OptimumMerging, OnnxBlockWiseRtnQuantization, SplitModel)
    twins = [transform for transform in TRANSFORMS.values() if getattr(transform, "twin_of", None)]
    for ours, theirs in zip(twins, (*stock, ModelBuilder), strict=True):
        assert ours.twin_of == theirs.__name__
        unset = ours.spelled_out(dict.fromkeys(theirs.default_config(CPU)))
        assert set(unset) <= {*ours.model_fields, *ours.cannot_honour}


def test_olives_python_api_gives_the_bytes_of_the_command(llama):
    model = {"type": "HfModel", "model_path": str(llama.path)}
    workflow = document(CONVERT, HALF, MERGE, QUANTIZE, provider="Dml", input_model=model, output_dir="api.v1")
    output = olive.workflows.run(workflow)
    assert Path(output.get_best_candidate().model_path) == Path("api.v1").absolute()
    assert contents("api.v1") == contents(run("llama_v2_dml", llama.path))


@pytest.mark.parametrize(
    "passes",
    [[CONVERT, OPTIMIZE, RTN], [CONVERT, RTN, OPTIMIZE], [CONVERT, PEEPHOLE, OPTIMIZE, QUANTIZE | {"bits": 8}]],
)
def test_stock_passes_before_and_after(llama, passes):
    folder = build(llama.path, *passes)
    assert operators(folder)["MatMulNBits"] and operators(folder)["GroupQueryAttention"] == 2
    assert logit_error(folder, llama.model) < 0.1
    assert decoding.genai_tokens(folder, [5, 6, 7], 3) and (folder / "tokenizer.json").exists()
    before = contents(folder)
    assert contents(build(llama.path, *passes)) == before
    assert all(node["olive_ext"].get("reused", True) for node in last_footprint().values())


def test_a_stock_pass_first_keeps_the_tokenizer(llama):
    folder = build(build(llama.path, CONVERT, output="onnx"), RTN, OPTIMIZE)
    assert (folder / "tokenizer.json").exists() and logit_error(folder, llama.model) < 0.1


def test_a_stock_pass_takes_a_pair(llama):
    folder = build(llama.path, CONVERT | {"decoder_pair": True}, RTN, MERGE)
    assert operators(folder)["MatMulNBits"] == 2 and logit_error(folder, llama.model) < 0.1


def test_a_stock_result_that_directml_would_get_wrong_is_refused(llama):
    with pytest.raises(OliveExtError, match="needs packed uint8 zero points"):
        build(llama.path, CONVERT, RTN | {"is_symmetric": True}, provider="Dml")


def test_a_stock_failure_is_an_error_and_is_not_remembered(llama, monkeypatch):
    def fail(_self, _model, _config, path):
        Path(path, "leftover.json").write_text("{}")
        raise RuntimeError("broke")

    with monkeypatch.context() as patch, pytest.raises(OliveExtError, match="failed with RuntimeError: broke"):
        patch.setattr(OnnxBlockWiseRtnQuantization, "_run_for_config", fail)
        build(llama.path, CONVERT, RTN)
    assert not Path("out").exists()
    assert "leftover.json" not in contents(build(llama.path, CONVERT, RTN))


def test_a_cached_model_that_lost_its_data_is_built_again(llama):
    before = contents(build(llama.path, CONVERT, RTN | {"save_as_external_data": True}))
    for data in Path(".olive-cache").rglob("*.data"):
        data.unlink()
    assert contents(build(llama.path, CONVERT, RTN | {"save_as_external_data": True}, output="again")) == before


def test_a_file_deep_in_a_named_folder_is_part_of_the_key():
    file = Path("data/train/part.txt")
    file.parent.mkdir(parents=True)
    file.write_text("one")
    before = list(stamps_named_in({"data_config": {"data_dir": "data"}}))
    file.write_text("two")
    assert list(stamps_named_in({"data_config": {"data_dir": "data"}})) != before


def test_a_misspelled_or_rejected_stock_option(llama):
    with pytest.raises(OliveExtError, match="Did you mean 'block_size'"):
        build(llama.path, CONVERT, RTN | {"blocksize": 32})
    with pytest.raises(OliveExtError, match="rejects its options"):
        build(llama.path, CONVERT, {"type": "OrtTransformersOptimization", "float16": True})


def test_a_search_with_olives_own_evaluator(llama):
    metric = {"name": "size", "type": "size_on_disk", "sub_types": [{"name": "bytes", "priority": 1}]}
    workflow = document(
        CONVERT,
        [QUANTIZE | {"bits": [4, 8]}, QUANTIZE | {"nodes_to_include": ["*up_proj*"]}],
        evaluators={"size": {"type": "OnnxEvaluator", "metrics": [metric]}},
        evaluator="size",
        evaluate_input_model=False,
        search_strategy={"execution_order": "joint", "sampler": "sequential"},
    )
    folder = run(json.loads(json.dumps(workflow)), llama.path)
    assert sum(bool(node.get("metrics")) for node in last_footprint().values()) == 3
    assert decoding.weight_bytes(folder) == decoding.weight_bytes(build(llama.path, CONVERT, QUANTIZE, output="four"))


def test_the_options_of_olives_old_directml_llama_example(llama):
    switches = dict.fromkeys(
        (
            *("enable_gelu", "enable_layer_norm", "enable_attention", "use_multi_head_attention", "enable_bias_gelu"),
            *("enable_embed_layer_norm", "enable_qordered_matmul", "enable_shape_inference", "enable_group_norm"),
            *("enable_packed_qkv", "enable_packed_kv"),
        ),
        True,
    ) | dict.fromkeys(
        (
            *("enable_skip_layer_norm", "enable_bias_skip_layer_norm", "enable_gelu_approximation", "enable_bias_add"),
            *("enable_gemm_fast_gelu", "enable_nhwc_conv", "enable_bias_splitgelu", "group_norm_channels_last"),
        ),
        False,
    )
    storage = {"save_as_external_data": True, "all_tensors_to_one_file": True}
    optimize = {"model_type": "gpt2", "opt_level": 0, "float16": True, "use_gpu": True, "keep_io_types": False}
    optimize |= {
        "num_heads": 4,
        "hidden_size": 64,
        "optimization_options": switches,
        "force_fp32_ops": ["RandomNormalLike"],
    }
    passes = [
        CONVERT | {"config": {"target_opset": 14, "torch_dtype": "float32", "decoder_pair": True, **storage}},
        OPTIMIZE | {"config": optimize | storage},
        MERGE | {"config": {"strict": False, **storage}},
    ]
    workflow = document(
        *passes, provider="Dml", input_model={"type": "HfModel", "config": {"model_path": str(llama.path)}}
    )
    workflow["engine"] = {"target": workflow.pop("target"), "evaluate_input_model": False, "cache_dir": "cache"}
    folder = run(workflow)
    assert operators(folder)["If"] == 1 and operators(folder)["MultiHeadAttention"] == 4
    assert logit_error(folder, llama.model) < 2e-2
