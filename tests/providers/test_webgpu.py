"""The real WebGPU provider, beside the CPU provider on the same folder.

They are skipped without its plug-in and an adapter, unless OLIVE_EXT_TEST_WEBGPU=1 makes that a failure.
"""

import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import requests
import transformers
from onnx import helper, numpy_helper

from olive_ext.errors import OliveExtError
from olive_ext.graph.check import provider_faults
from olive_ext.graph.workarounds import avoid_provider_bugs
from olive_ext.hardware import devices
from olive_ext.hardware.devices import Device, gpus_for, located
from olive_ext.hardware.webgpu import has_plugin, register_plugin
from olive_ext.providers.table import WEBGPU
from olive_ext.runtime import Chat, Model
from olive_ext.runtime.device_ops import DeviceOps
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.webgpu_faults import longest_right_step
from olive_ext.workflow.file import find_workflow, read_workflow
from support import checkpoints, decoding
from support.decoding import error
from support.families import CASES
from support.prequantized import save_grouped
from support.providers import LIMIT, assert_batches_agree, assert_edits_are_right, assert_right_on, logits
from support.servers import served
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, command, python, run, saved

IS_HERE = has_plugin() and gpus_for(WEBGPU)
pytestmark = pytest.mark.skipif(not IS_HERE and not os.environ.get("OLIVE_EXT_TEST_WEBGPU"), reason="needs WebGPU")


def session(model, *, capture=False, **switches):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_pattern = 4, False
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, value in switches.items():
        setattr(options, name, value)
    settings = register_plugin(onnxruntime, gpus_for(WEBGPU)[0], capture=capture)
    options.add_provider_for_devices(
        [d for d in onnxruntime.get_ep_devices() if d.ep_name == WEBGPU.name][:1], settings
    )
    return onnxruntime.InferenceSession(model, options, enable_fallback=0)


def placed(opened):
    """The names of the nodes, by whether they are on the GPU."""
    found = {True: [], False: []}
    for part in opened.get_provider_graph_assignment_info():
        found[part.ep_name == WEBGPU.name] += [node.name for node in part.get_nodes()]
    return found


def heavy_nodes_on_cpu(folder):
    """Those that read a weight or something made from one, and not only its shape."""
    spec = read_folder(folder).spec.graphs[0]
    graph, on_cpu = (
        decoding.graph_of(folder / spec.file),
        placed(session(folder / spec.file, capture=spec.capturable))[False],
    )
    heavy = {tensor.name for tensor in graph.initializer if tensor.external_data}
    for node in graph.node:
        if node.op_type != "Shape" and heavy.intersection(node.input):
            heavy.update(node.output)
    return [node.name for node in graph.node if node.name in on_cpu and heavy.intersection(node.output)]


def assert_right(folder, **options):
    model = assert_right_on("webgpu", folder, **options)
    assert heavy_nodes_on_cpu(folder) == []
    assert getattr(model._backend._stages[0], "_capture", False) == model.folder.spec.graphs[0].capturable
    return model


def made(case, **more):
    return checkpoints.make("source", CASES[case][0], **CASES[case][1] | more)


@pytest.mark.parametrize("case", CASES)
def test_every_family(case):
    assert_right(run("llama_v2_webgpu", made(case).path))


@pytest.mark.parametrize("case", ["llama-biases-odd-sizes", "llama-full-heads-tied", "gemma2", "granite", "qwen3"])
def test_float16_weights(case):
    source = made(case)
    folder = run("llama_v2_webgpu_fp16", source.path)
    assert_right(folder)
    assert decoding.logit_error(folder, source.model) < LIMIT


@pytest.mark.parametrize("case", ["llama", "mistral", "gemma3", "qwen3"])
def test_a_step_is_captured_and_a_long_prompt_is_right(case):
    """From 32 tokens on, attention is another kernel."""
    model = assert_right(run("llama_v2_webgpu", made(case).path), context=64, prompts=(50, 1), steps=4)
    assert model.folder.spec.graphs[0].capturable


def test_a_prompt_that_cannot_be_read_in_pieces_is_right_or_refused():
    folder = run("llama_v2_webgpu", made("phi3-longrope").path)
    assert read_folder(folder).spec.graphs[0].capturable
    if longest_right_step(located(Device(WEBGPU))) is None:
        assert_right(folder, context=64, prompts=(50,))
    else:
        with pytest.raises(OliveExtError, match="miscomputes"):
            Model(folder, provider="webgpu").generate([5] * 50)


@pytest.mark.parametrize("passes", [[CONVERT, OPTIMIZE], [CONVERT, OPTIMIZE | {"use_gqa": False}]])
def test_a_long_prompt_in_float32_is_exact(llama, passes):
    folder = build(llama.path, *passes, provider="WebGpu")
    assert error(*(logits(Model(folder, provider=kind), (58,)) for kind in ("webgpu", "cpu"))) < 1e-4


@pytest.mark.parametrize(
    "passes",
    [
        [CONVERT],
        [CONVERT, OPTIMIZE],
        [CONVERT, OPTIMIZE, QUANTIZE],
        [CONVERT | {"all_logits": True, "target_opset": 14}, HALF | {"input_int32": True}, QUANTIZE],
        [CONVERT | {"torch_dtype": "float16"}, HALF | {"keep_io_types": None}, QUANTIZE | {"bits": 8}],
        [CONVERT, QUANTIZE | {"bits": 8}, HALF],
        [CONVERT, HALF | {"guard_overflow": False}, QUANTIZE | {"is_symmetric": True, "head_bits": 4}],
        [CONVERT, HALF | {"optimization_options": {"enable_layer_norm": False, "enable_rotary_embeddings": False}}],
        [CONVERT, HALF | {"force_fp32_ops": ["MatMul"]}, QUANTIZE | {"block_size": 128, "embedding_bits": 8}],
        [CONVERT, HALF | {"use_gqa": False}, QUANTIZE],
        [CONVERT | {"decoder_pair": True}, HALF, MERGE, QUANTIZE],
        [{"type": "StreamingModelBuilder", "precision": "int4", "include_hidden_states": True, "filename": "a.onnx"}],
        [{"type": "StreamingModelBuilder", "precision": "int4", "use_webgpu_fp32": True, "enable_webgpu_graph": True}],
    ],
)
def test_options_that_change_the_graph(llama, passes):
    assert_right(build(llama.path, *passes, provider="WebGpu"))


@pytest.mark.parametrize("count", [None, 3])
def test_prefix_embeddings(llama, count):
    prefix = count and np.random.default_rng(0).normal(size=(count, 64)).astype(np.float32)
    assert_right(build(llama.path, CONVERT | {"inputs_embeds": True}, HALF, QUANTIZE, provider="WebGpu"), prefix=prefix)


@pytest.mark.parametrize("settings", [{"bits": 4, "group_size": 32, "desc_act": True}, {"bits": 8, "group_size": 32}])
def test_repacked_gptq(own_llama, settings):
    save_grouped(own_llama, {"quant_method": "gptq", **settings}, biases=True)
    assert_right(run("llama_v2_webgpu", own_llama.path))


def test_a_calibrated_build(llama):
    *passes, quantize = read_workflow(find_workflow("llama_v2_dml_calibrated"))["passes"].values()
    errors = []
    for name, last in (("calibrated", quantize | {"calibration_tokens": 256}), ("plain", QUANTIZE)):
        assert_right(folder := build(llama.path, *passes, last, provider="WebGpu", output=name))
        errors.append(decoding.logit_error(folder, llama.model))
    assert errors[0] < 1.5 * errors[1]


def test_large_biases_in_float16():
    """Qwen2.5's keys and queries reach hundreds in their slowest rotations, so their products pass 65,504."""
    source = checkpoints.make("source", "qwen2", head_dim=64, rope_theta=1e6)

    def enlarge(tensors):
        for name, size in (("q", 100), ("k", 400)):
            tensors[f"model.layers.0.self_attn.{name}_proj.bias"].view(-1, 2, 32)[..., -8:] = size

    source.edit_tensors(enlarge)
    folder = run("llama_v2_webgpu_fp16", source.path)
    assert_right(folder, context=64, prompts=(11, 40))
    assert decoding.logit_error(folder, source.reload().model) < LIMIT


@pytest.mark.parametrize(("start", "growth"), [(0.003, 1), (1, 3000)], ids=["as small as Mistral's", "beyond float16"])
def test_the_stream_keeps_its_range(start, growth):
    source = checkpoints.make("source", "llama", num_hidden_layers=4, rms_norm_eps=1e-5)

    def resize(tensors):
        tensors["model.embed_tokens.weight"] *= 8 * start
        for layer in range(4):
            for name in ("self_attn.o_proj", "mlp.down_proj"):
                tensors[f"model.layers.{layer}.{name}.weight"] *= start * (layer + 1) * growth

    source.edit_tensors(resize)
    assert_right(run("llama_v2_webgpu", source.path))
    assert decoding.logit_error(run("llama_v2_webgpu_fp16", source.path, "half"), source.reload().model) < LIMIT


@pytest.mark.parametrize("seed", range(4))
def test_what_the_check_accepts_of_random_decoders_runs_right(seed):
    rng = random.Random(seed)
    model_type, kv_heads = rng.choice(["llama", "mistral", "qwen3", "gemma2"]), rng.choice([1, 2, 3, 4])
    heads = kv_heads * rng.choice([1, 2, 3])
    settings = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * rng.randrange(16, 40),
    }
    settings |= {"head_dim": rng.choice([8, 20, 32, 48, 64, 72]), "intermediate_size": rng.randrange(20, 300)}
    settings |= {"vocab_size": rng.randrange(300, 340), "tie_word_embeddings": rng.random() < 0.5}
    options = {"bits": rng.choice([4, 8]), "block_size": rng.choice([16, 32, 64, 128]), "head_bits": rng.choice([4, 8])}
    source = checkpoints.make("source", model_type, seed=seed, **settings)
    assert_right(build(source.path, CONVERT, HALF, QUANTIZE | options, provider="WebGpu"))


@pytest.mark.parametrize(
    ("more", "settings", "fault"),
    [
        ([], {"softcap": 0.5}, "ignores softcap"),
        (["cos", "sin", "positions"], {"do_rotary": 1}, "ignores position_ids"),
        (["cos", "sin"], {"do_rotary": 1, "rotary_interleaved": 1}, None),
        (["", "", "", "bias"], {}, None),
        ([], {"smooth_softmax": 1, "local_window_size": 3, "scale": 0.3}, None),
    ],
)
def test_the_check_names_exactly_the_settings_that_attention_ignores(more, settings, fault):
    rng = np.random.default_rng(0)
    shapes = {"q": (1, 6, 64), "k": (1, 6, 32), "v": (1, 6, 32), "pk": (1, 2, 0, 16), "pv": (1, 2, 0, 16)}
    shapes |= {"cos": (16, 8), "sin": (16, 8), "bias": (1, 4, 6, 6)}
    arrays = {name: rng.normal(size=shape).astype("f2") for name, shape in shapes.items()}
    arrays |= {"last": np.array([5], "i4"), "total": np.array(6, "i4"), "positions": np.array([[3, 1, 7, 2, 9, 4]])}
    names = ["q", "k", "v", "pk", "pv", "last", "total", *more]
    sizes = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2}
    node = helper.make_node("GroupQueryAttention", names, ["y", "keys", "values"], **sizes, **settings)
    feed = {name: arrays[name] for name in names if name}
    inputs = [helper.make_tensor_value_info(n, numpy_helper.from_array(v).data_type, v.shape) for n, v in feed.items()]
    graph = helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, None)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(model := helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
    found, expected = (opened("model.onnx").run(None, feed)[0].astype("f4") for opened in (session, decoding.session))
    assert (error(found, expected) > LIMIT) == bool(fault)
    assert [fault in text for text in provider_faults(ir.from_proto(model), WEBGPU)] == [True] * bool(fault)


@pytest.mark.parametrize(("operator", "function"), [("And", np.logical_and), ("Or", np.logical_or)])
def test_logic_does_not_depend_on_what_ran_before(operator, function):
    a, b, y = (helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, [None] * 4) for name in "aby")
    graph = helper.make_graph([helper.make_node(operator, ["a", "b"], ["y"])], "g", [a, b], [y])
    model = ir.from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10))
    avoid_provider_bugs(model, WEBGPU)
    opened, rng = session(ir.to_proto(model).SerializeToString()), np.random.default_rng(0)
    for width in (1, 20):
        feed = {"a": rng.random((1, 1, 20, width)) > 0.5, "b": rng.random((2, 1, 1, 20)) > 0.5}
        np.testing.assert_array_equal(opened.run(None, feed)[0], function(*feed.values()))


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_foreign_graph_in_plain_onnx_runtime(model_type):
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}
    kind = {"bert": transformers.AutoModelForMaskedLM, "gpt2": transformers.AutoModelForCausalLM}[model_type]
    source = checkpoints.randomize(kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes)))
    source.save_pretrained("in")
    folder, ids = build("in", CONVERT, HALF, QUANTIZE | {"bits": 8}, provider="WebGpu"), decoding.tokens()
    feed = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9]]).astype("i8"), "token_type_ids": ids % 2}
    feed = feed if model_type == "bert" else decoding.Stepper(folder, 2).feed(ids)
    opened = session(folder / "model.onnx")
    found, expected = (one.run(None, feed)[0].astype("f4") for one in (opened, decoding.session(folder)))
    assert error(found, expected) < LIMIT
    assert not [name for name in placed(opened)[False] if re.search("MatMul|Gemm|Attention|Norm|Softmax|Gelu", name)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("workflow", ["llama_v2_webgpu", "llama_v2_webgpu_fp16"])
def test_a_matrix_over_the_buffer_limit_is_split(workflow, tied, monkeypatch):
    source = made("llama", vocab_size=5000, tie_word_embeddings=tied)
    whole = Model(run(workflow, source.path, "whole"), provider="webgpu", context=32)
    limit, adapter = 60_000, gpus_for(WEBGPU)[0]
    assert whole.folder.spec.profile.largest_weight > 2 * limit
    monkeypatch.setattr(devices, "webgpu_adapters", lambda: [replace(adapter, max_buffer=limit)])
    parts = assert_right(run(workflow, source.path, "parts"))
    assert parts.folder.spec.profile.largest_weight <= limit and parts.folder.spec.graphs[0].capturable
    assert parts.folder.spec.profile.weights < 1.01 * whole.folder.spec.profile.weights
    ids, length = np.linspace(0, 4999, 30).astype(int)[None], np.array([30])
    for model in (whole, parts):
        model._backend.resize(1, 32, ())
    assert error(*(model._backend.run(0, ids, length, None).astype("f4") for model in (parts, whole))) < LIMIT / 10


def executed(folder):
    """The operators that one step runs on the GPU, after ONNX Runtime's own fusions."""
    opened = session(folder / "model.onnx", enable_profiling=True)
    cache = {one.name: np.zeros((1, 2, 0, 32), "f2") for one in opened.get_inputs() if "past" in one.name}
    opened.run(None, cache | dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 1), "i8")))
    events = [
        event["args"] for event in json.loads(Path(opened.end_profiling()).read_bytes()) if event["cat"] == "Node"
    ]
    return Counter(event["op_name"] for event in events if event["provider"] == WEBGPU.name)


@pytest.mark.parametrize(("workflow", "precision"), [("llama_v2_webgpu", "int4"), ("llama_v2_webgpu_fp16", "fp16")])
def test_no_more_nodes_than_genai(workflow, precision):
    layers = 22
    source = made("llama", num_hidden_layers=layers, hidden_size=128, intermediate_size=256, tie_word_embeddings=True)
    builder = "onnxruntime_genai.models.builder", "-i", source.path, "-o", "theirs", "-p", precision, "-e", "webgpu"
    subprocess.run([sys.executable, "-m", *map(str, builder)], check=True, capture_output=True)
    ours, theirs = run(workflow, source.path), Path("theirs")
    assert len(placed(session(ours / "model.onnx", capture=True))[True]) <= len(
        placed(session(theirs / "model.onnx"))[True]
    )
    assert executed(ours).total() // layers <= executed(theirs).total() // layers


@pytest.fixture(scope="module")
def built(tmp_path_factory, long_llama):
    home = tmp_path_factory.mktemp("webgpu")
    return run("llama_v2_webgpu", long_llama.path, home / "model", cache=str(home), footprints=str(home))


@pytest.mark.parametrize(
    ("workflow", "case"),
    [("llama_v2_webgpu", "llama"), ("llama_v2_webgpu_fp16", "llama"), ("llama_v2_webgpu", "qwen3.5-moe")],
)
def test_an_answer_is_the_same_in_any_batch_and_the_cache_stays_on_the_gpu(workflow, case, monkeypatch):
    ranks, real = set(), onnxruntime.OrtValue.numpy
    monkeypatch.setattr(onnxruntime.OrtValue, "numpy", lambda value: ranks.add(len(value.shape())) or real(value))
    largest = assert_batches_agree(run(workflow, made(case, max_position_embeddings=640).path), "webgpu")
    assert ranks == {3} and (largest > 1 or case != "llama")


def test_an_edited_conversation_with_recurrent_states():
    assert_edits_are_right(run("llama_v2_webgpu", made("qwen3.5", max_position_embeddings=640).path), "webgpu", LIMIT)


def test_a_lone_request_is_not_padded_and_a_second_turn_reads_what_is_new(built, monkeypatch):
    model, steps = Model(built, provider="webgpu", max_batch=8), []
    real = model._backend._step
    monkeypatch.setattr(model._backend, "_step", lambda *a: steps.append(a[1].shape) or real(*a))
    chat = Chat(model, max_tokens=4, logit_bias={100: 100})
    "".join(chat.send("Hello " * 20))
    first = chat.last
    "".join(chat.send("And?"))
    assert {rows for rows, _ in steps} == {1} and chat.last.reused_tokens >= first.prompt_tokens - 1


def test_the_cache_grows_on_the_device_without_loss(built):
    found = []
    for lengths in ((40, 40), (21, 40), (64, 24)):
        backend, ids = Model(built, provider="webgpu")._backend, np.arange(3, 26)[None]
        backend.resize(1, lengths[0], ())
        backend.run(0, ids[:, :20], np.array([20]), None)
        backend.resize(2, lengths[1], [20, 0])
        found.append([backend.run(0, ids[:, n : n + 1], np.array([n + 1]), None).copy() for n in range(20, 23)])
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


def test_tensors_are_cut_and_joined_as_numpy_does():
    ops, array = DeviceOps(located(Device(WEBGPU))), np.random.default_rng(0).normal(size=(3, 2, 5, 4)).astype("f2")
    value = ops.joined("float16", [array, ops.zeros("float16", [1, 2, 5, 4])])
    found = ops.fetched(ops.resized("float16", ops.rows("float16", value, [3, 1]), 7))
    np.testing.assert_array_equal(found, np.pad(array[[1]], ((1, 0), (0, 0), (0, 2), (0, 0))))


def test_stages_on_the_gpu_and_the_cpu(long_llama, built):
    split = {"type": "StreamingSplitModel", "budgets": ["1GiB", "1GiB"]}
    folder = build(long_llama.path, CONVERT, HALF, QUANTIZE, split, provider="WebGpu")
    expected = logits(Model(built, provider="cpu"))
    for named in (None, "webgpu,webgpu", "cpu,webgpu"):
        model = Model(folder, devices=named, max_batch=2)
        assert "WebGPU" in model.place and error(logits(model), expected) < LIMIT


def test_the_folder_runs_in_plain_genai(built):
    script = (
        "import onnxruntime_genai as g, onnxruntime_ep_webgpu as w\n"
        f"g.register_execution_provider_library('webgpu', w.get_library_path()); m = g.Model({str(built)!r})\n"
        "p = g.GeneratorParams(m); p.set_search_options(max_length=76); r = g.Generator(m, p)\n"
        "r.append_tokens(list(range(5, 75)))\n"
        "while not r.is_done(): r.generate_next_token()\n"
        "print('found', m.device_type, r.get_sequence(0)[70:].tolist())"
    )
    expected = Model(built, provider="webgpu").generate(range(5, 75), max_tokens=6).tokens
    assert f"found WebGPU {expected}" in python(script)
    assert Model(built, provider="webgpu", genai=True).generate(range(5, 75), max_tokens=6).tokens == expected


def test_the_commands_use_the_gpu(built, long_llama):
    ask = partial(command, "olive-ext")
    gpu = json.loads(ask("doctor", "--json").stdout)["webgpu_adapters"][0]
    running = json.loads(ask("preflight", "llama_v2_webgpu", "-m", long_llama.path, "--json").stdout)["running"]
    assert running["supply"]["name"] == gpu["name"] and running["fits"] and running["max_buffer"] == gpu["max_buffer"]
    answer = json.loads(ask("generate", built, "-p", "Hello", "--max-tokens", 3, "--json").stdout)
    assert answer["device"] == f"WebGPU device 0 ({gpu['name']})"
    with served(built, "--provider", "webgpu", "--context", 64) as url:
        asked = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
        reply = requests.post(f"{url}/v1/chat/completions", json=asked).json()
        assert reply["choices"][0]["message"]["content"] == answer["text"]


def test_measuring_commands_take_the_provider(built, long_llama):
    timed = json.loads(command("olive-ext", "evaluate", built, "--speed", "--provider", "webgpu", "--json").stdout)
    assert timed["runners"]["olive-ext"]["device"].startswith("WebGPU")
    workflows = ["llama_v2_cpu", "llama_v2_webgpu"]
    saved({"models": [str(long_llama.path)], "workflows": workflows, "tokens": 128}, "jobs.json")
    night = command("olive-ext", "nightly", "jobs.json", "--provider", "webgpu")
    assert night.returncode == 0, night.stdout + night.stderr
    (footprint,) = Path("nightly/jobs").glob("*/runs/*/footprints/*.json")
    assert "WebGPU device 0" in footprint.read_text("utf-8")
    picked = command(
        "olive-ext", "select", footprint, "--provider", "webgpu", "--fit", "--prefer", "speed", "-o", "best"
    )
    assert picked.returncode == 0, picked.stderr
    assert Model("best").place.startswith("WebGPU")


def test_a_build_for_another_provider_is_refused(quantized):
    with pytest.raises(OliveExtError, match="Build it with llama_v2_webgpu"):
        Model(quantized, provider="webgpu")
