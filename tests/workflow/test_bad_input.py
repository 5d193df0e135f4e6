"""Each kind of bad input is refused with its cause, and leaves nothing behind."""

import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from olive_ext.checkpoints.safetensors import read_safetensors
from olive_ext.checkpoints.torch_archive import read_torch_archive
from olive_ext.errors import OliveExtError
from olive_ext.weights.blob import LocalFile
from olive_ext.weights.onnx_reader import read_model
from olive_ext.workflow.file import find_workflow, read_workflow, uses_streaming
from support import checkpoints
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, document, run

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
UP = "model.layers.1.mlp.up_proj.weight"


def refused(message, workflow, model=None, **options):
    with pytest.raises(OliveExtError, match=message):
        run(workflow, model, **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-10], "model.safetensors is cut short"),
        ("model.safetensors", lambda data: data[:50], "cut short inside its header"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"\n<!DOCTYPE html><html>", "web page"),
        ("model.safetensors", lambda data: (1 << 40).to_bytes(8, "little") + data[8:], "the limit is 100.0 MiB"),
        ("tokenizer.json", lambda data: POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:200], "tokenizer.json is cut short"),
        ("config.json", lambda data: data.replace(b",", b"", 1), r"config.json is not valid JSON at line \d"),
        ("config.json", lambda data: b"[" * 100_000, "nested too deeply"),
    ],
)
def test_damaged_files(own_llama, name, change, message):
    (own_llama.path / name).write_bytes(change((own_llama.path / name).read_bytes()))
    refused(message, "llama_v2_dml", own_llama.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"intermediate_size": 128},
            r"gate_proj.weight' has the shape \[96, 64\], but the config calls for \[128, 64\]",
        ),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ({"num_hidden_layers": 1}, "holds 'model.layers.1"),
        ({"num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"max_position_embeddings": 10**12}, "the limit is"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "'wide' for 'hidden_size'"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"sliding_window": 8}, "sets sliding_window"),
        ({"model_type": "unheard_of"}, "own code is never run"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized with bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "GPTQ at 3 bits"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}}, "'gemv' format"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
    ],
)
def test_configs(own_llama, changes, message):
    own_llama.edit_config(**changes)
    refused(message, "llama_v2_cpu", own_llama.path)


def test_a_key_can_be_declared_harmless(own_llama):
    own_llama.edit_config(sliding_window=8)
    refused("sliding_window.*ignore_config_keys", document(CONVERT), own_llama.path)
    assert (build(own_llama.path, CONVERT | {"ignore_config_keys": ["sliding_window"]}) / "model.onnx").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks '{UP}'"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks 'lm_head.weight'"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}), "holds .*up_proj.bias"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "has the type int8"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}), "has the type float8"),
    ],
)
def test_tensors(own_llama, change, message):
    own_llama.edit_tensors(change)
    refused(message, "llama_v2_cpu", own_llama.path)


@pytest.mark.parametrize("workflow", ["llama_v2_dml", "llama_v2_dml_fp16", "llama_v2_cpu", "llama_v2_cpu_fp32"])
@pytest.mark.parametrize(("name", "value"), [(UP, "nan"), ("model.norm.weight", "inf"), ("lm_head.weight", "-inf")])
def test_weights_that_are_not_finite(own_llama, workflow, name, value):
    own_llama.edit_tensors(lambda tensors: tensors[name].view(-1)[-3].fill_(float(value)))
    refused(f"'{name}'.*NaN or infinite", workflow, own_llama.path)


@pytest.mark.parametrize("workflow", ["llama_v2_dml", "llama_v2_dml_fp16"])
@pytest.mark.parametrize("value", [1e5, -3e38])
def test_weights_that_overflow_float16(own_llama, workflow, value):
    own_llama.edit_tensors(lambda tensors: tensors[UP][3, 3].fill_(value))
    refused(f"'{UP}'.*overflows float16", workflow, own_llama.path)


@pytest.fixture
def sharded(tmp_path):
    return checkpoints.make(tmp_path / "sharded", "llama", save={"max_shard_size": "150KB"})


def test_a_missing_shard(sharded):
    shard = sorted(sharded.path.glob("model-*"))[1]
    shard.unlink()
    refused(f"{shard.name} is missing", "llama_v2_cpu", sharded.path)


@pytest.mark.parametrize("entry", ["../outside", "a/../../outside", "..\\outside", "C:\\outside", "/outside", "link"])
def test_an_index_cannot_point_outside(sharded, tmp_path, entry):
    homes = json.loads((sharded.path / "model.safetensors.index.json").read_text())["weight_map"]
    (sharded.path / homes[UP]).rename(tmp_path / "outside")
    if entry == "link":
        if os.name == "nt":
            pytest.skip("links need a privilege")
        (sharded.path / "link").symlink_to(tmp_path / "outside")
    moved = {name: entry if shard == homes[UP] else shard for name, shard in homes.items()}
    sharded.edit_config("model.safetensors.index.json", weight_map=moved)
    refused("outside the model's folder", "llama_v2_cpu", sharded.path)


def test_no_pickle_code_runs(own_llama):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (own_llama.path / "model.safetensors").unlink()
    with zipfile.ZipFile(own_llama.path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": Trap()}))
    refused(r"asks to run \w+\.mkdir", "llama_v2_cpu", own_llama.path)
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", ["safetensors", "bin", "onnx"])
def test_readers_answer_random_damage_with_a_message(llama, kind):
    torch.save(llama.model.state_dict(), "model.bin")
    source = {"safetensors": llama.path / "model.safetensors", "bin": Path("model.bin")}.get(kind)
    data = (source or build(llama.path, CONVERT | {"save_as_external_data": False}) / "model.onnx").read_bytes()
    read = {"safetensors": read_safetensors, "bin": read_torch_archive}.get(kind, lambda blob: read_model(blob, None))
    rng, refusals = random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(min(len(damaged), 2500))] = rng.randrange(256)
        Path("damaged").write_bytes(damaged)
        try:
            read(LocalFile(Path("damaged")))
        except OliveExtError:
            refusals += 1
    assert refusals > 40


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (document({"type": "StreamingQuantisation"}), "Did you mean 'StreamingQuantization'"),
        (document(CONVERT, {"type": "OnnxFloatToFloat61"}), "Did you mean 'OnnxFloatToFloat16'"),
        (document(CONVERT, QUANTIZE | {"blocksize": 32}), "no option 'blocksize'. Did you mean 'block_size'"),
        (document(CONVERT, QUANTIZE | {"block_size": 512}), "cannot honour 'block_size'"),
        (document(CONVERT, QUANTIZE | {"axis": 1}), "cannot honour 'axis'"),
        (document(CONVERT, QUANTIZE | {"nodes_to_exclude": ["/lm_head/Matmul"]}), "Did you mean '/lm_head/MatMul'"),
        (document(CONVERT, HALF | {"force_fp32_nodes": ["nowhere"]}), "'nowhere', which is no node"),
        (document(CONVERT, OPTIMIZE | {"optimization_options": {"enable_gelus": 1}}), "Did you mean 'enable_gelu'"),
        (document(CONVERT | {"user_script": "x.py"}), "cannot honour 'user_script'"),
        (document(CONVERT | {"torch_dtype": "bfloat16"}), "cannot honour 'torch_dtype'"),
        (document(CONVERT | {"external_data_name": "../x"}), "plain file name"),
        (document(CONVERT, QUANTIZE, QUANTIZE), "quantized already"),
        (document(QUANTIZE), "has no .onnx file|is a checkpoint"),
        (document(CONVERT, provider="DML"), "Did you mean 'DmlExecutionProvider'"),
        (document(CONVERT, output_folder="x"), "Did you mean 'output_dir'"),
        (document(CONVERT, max_memory="lots"), "not a size"),
        (document(CONVERT) | {"target": "gpu"}, "the system 'gpu'"),
        (document(), "at least one pass"),
        (document([CONVERT, CONVERT]), "need a 'search_strategy'"),
    ],
)
def test_workflows(llama, workflow, message):
    refused(message, workflow, llama.path)


def test_input_model_settings(llama):
    model = {"type": "HfModel", "model_path": str(llama.path)}
    refused(
        "cannot honour the input model's 'io_config'", document(CONVERT, input_model=model | {"io_config": {"a": 1}})
    )
    refused("Did you mean 'adapter_path'", document(CONVERT, input_model=model | {"adapter_pth": "x"}))
    refused("no 'input_model'", document(CONVERT))
    refused("There is no folder", document(CONVERT), llama.path.with_name("nowhere"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_workflow_files_as_notepad_and_powershell_save_them(encoding):
    content = read_workflow(find_workflow("llama_v2_dml")) | {"output_dir": "D:\\modèles"}
    Path("w.json").write_bytes(json.dumps(content, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert read_workflow(Path("w.json")) == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', "line 3"),
        (b'{"output_dir": "C:\\models"}', "Windows path"),
        (b'{"output_dir": "C:\\temp"}', "backslash in 'output_dir'"),
        (b'{\n"output_dir": "mod\xe8les"}', "line 2. Save it as UTF-8"),
        (b'{"passes": {"a": 1, "a": 2}}', "'a' twice"),
        (b"[]", "JSON object"),
        (b'{\n// the model\n"a": 1}', "line 2, column 1: JSON has no comments"),
        (b'{"a": 1 /* one */}', "column 9: JSON has no comments"),
        (b'{"a": 1,\n}', r"line \d.*no comma before a closing"),
        (b'{"a": [1, ]}', "line 1.*no comma before a closing"),
        (b"{'a': 1}", "straight double quotes"),
        (b'{"a": True}', "true, false and null"),
    ],
)
def test_broken_workflow_files(content, message):
    Path("w.json").write_bytes(content)
    with pytest.raises(OliveExtError, match=message):
        read_workflow(Path("w.json"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("passes:\n  a: {type: OnnxConversion}\n  a: {type: StreamingQuantization}", "'a' twice"),
        ('output_dir: "out\\new"', "backslash in 'output_dir'"),
        ('models: ["D:\\Llama"]', "backslash in 'models'"),
        ('output_dir: "C:\\models"', "Windows path"),
        ("a: 2025-13-01", "not valid YAML"),
    ],
)
def test_broken_yaml_workflows(content, message):
    Path("w.yaml").write_text(content)
    with pytest.raises(OliveExtError, match=message):
        read_workflow(Path("w.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        "a: &base {bits: 4, 1: 2}\nb: {<<: *base, bits: 8}\noutput_dir: out\\new",
        "passes:\n  a: {type: OnnxConversion}\n  a: {type: OnnxQuantization}",
    ],
    ids=["an overridden merge", "stock passes alone"],
)
def test_yaml_that_is_read_as_pyyaml_reads_it(content):
    Path("w.yaml").write_text(content)
    assert read_workflow(Path("w.yaml")) == yaml.safe_load(content)


def test_a_custom_pass_is_not_taken_for_a_misspelled_streaming_one():
    for kind in ("RenameInputs", "Renaming", "StreamInputs", "TrimmingPass", "StripMetadata", "OnnxConversion"):
        assert not uses_streaming(document({"type": kind})), kind
    for kind in ("StremingQuantization", "StreamQuantization", "steamingOnnxConversion", "StreamingQuantise"):
        assert uses_streaming(document({"type": kind})), kind


def test_a_failure_keeps_the_earlier_output(own_llama):
    before = contents(run("llama_v2_cpu", own_llama.path))
    own_llama.edit_tensors(lambda tensors: tensors[UP][0, 0].fill_(float("nan")))
    with pytest.raises(OliveExtError, match="NaN"):
        run("llama_v2_cpu", own_llama.path)
    assert contents("out") == before
