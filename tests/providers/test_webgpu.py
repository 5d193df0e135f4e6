"""What is particular to the real WebGPU provider."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from olive_ext.errors import OliveExtError
from olive_ext.graph.check import provider_faults
from olive_ext.graph.workarounds import avoid_provider_bugs
from olive_ext.hardware import devices
from olive_ext.hardware.devices import Device, gpus_for, located
from olive_ext.providers.table import WEBGPU
from olive_ext.runtime import Model
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.webgpu_faults import longest_right_step
from support import decoding
from support.decoding import error
from support.gpu import assert_right, made, needs_webgpu, placed, session
from support.providers import LIMIT, logits
from support.workflows import CONVERT, OPTIMIZE, build, run

pytestmark = needs_webgpu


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


def test_a_build_for_another_provider_is_refused(quantized):
    with pytest.raises(OliveExtError, match="Build it with llama_v2_webgpu"):
        Model(quantized, provider="webgpu")
