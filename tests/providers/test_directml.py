"""The real DirectML, beside the CPU provider on the same folder.

They are skipped without it, unless OLIVE_EXT_TEST_DIRECTML=1 makes that a failure.
"""

import json
import os
import random
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import requests
import torch
import transformers
from onnx import helper, numpy_helper

from olive_ext.errors import OliveExtError
from olive_ext.formats.memory import MemoryProfile
from olive_ext.graph.check import provider_faults
from olive_ext.hardware.devices import gpus_for
from olive_ext.providers.table import DIRECTML
from olive_ext.runtime import Model
from olive_ext.runtime.huge_pages import HugePages
from olive_ext.workflow.file import find_workflow, read_workflow
from support import checkpoints, decoding
from support.decoding import error
from support.families import CASES, HYBRIDS, long_rope
from support.prequantized import save_grouped
from support.providers import LIMIT, assert_right_on, logits
from support.servers import served
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, command, python, run

IS_HERE = DIRECTML.name in onnxruntime.get_available_providers() and gpus_for(DIRECTML)
pytestmark = pytest.mark.skipif(not IS_HERE and not os.environ.get("OLIVE_EXT_TEST_DIRECTML"), reason="needs DirectML")


assert_right = partial(assert_right_on, "dml")


@pytest.mark.parametrize("case", [case for case in CASES if case not in HYBRIDS])
def test_every_family(case):
    model_type, settings = CASES[case]
    made = checkpoints.make("source", model_type, **settings)
    assert_right(run("llama_v2_dml", made.path))


def test_gemma_4_with_its_real_heads():
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    assert_right(run("llama_v2_dml", checkpoints.make("source", "gemma4_text", **CASES["gemma4"][1] | sizes).path))


@pytest.mark.parametrize("case", ["llama", "gemma2", "qwen3"])
def test_float16_weights(case):
    assert_right(run("llama_v2_dml_fp16", checkpoints.make("source", CASES[case][0], **CASES[case][1]).path))


@pytest.mark.parametrize(
    "passes",
    [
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
    ],
)
def test_options_that_change_the_graph(llama, passes):
    assert_right(build(llama.path, *passes, provider="Dml"))


@pytest.mark.parametrize(
    "sizes",
    [
        {"head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 8},
        {"head_dim": 64, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1},
        {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 512},
    ],
    ids=["joined heads", "padded heads and odd blocks", "no padding"],
)
def test_heads_and_widths_of_real_models(sizes):
    made = checkpoints.make("source", "llama", tie_word_embeddings=True, **sizes)
    assert_right(run("llama_v2_dml", made.path))


@pytest.mark.parametrize("window", [False, True])
def test_large_biases_in_float16(window):
    """Qwen2.5's keys and queries reach hundreds in their slowest rotations, so their products pass 65,504."""
    settings = {"sliding_window": 5, "use_sliding_window": window, "max_window_layers": 0, "rope_theta": 1e6}
    made = checkpoints.make("source", "qwen2", head_dim=64, **settings)

    def enlarge(tensors):
        for name, size in (("q", 100), ("k", 400)):
            tensors[f"model.layers.0.self_attn.{name}_proj.bias"].view(-1, 2, 32)[..., -8:] = size

    made.edit_tensors(enlarge)
    folder = run("llama_v2_dml_fp16", made.path)
    assert_right(folder)
    assert decoding.logit_error(folder, made.reload().model) < LIMIT


def test_activations_beyond_float16(own_llama):
    def enlarge(tensors):
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"] *= 250

    own_llama.edit_tensors(enlarge)
    assert_right(run("llama_v2_dml", own_llama.path))


@pytest.mark.parametrize(
    ("start", "growth"), [(0.003, 1), (1, 30)], ids=["as small as Mistral's", "an RMS in hundreds"]
)
def test_the_stream_of_a_deep_model_stays_in_the_range_of_the_norm(start, growth):
    made = checkpoints.make("source", "llama", num_hidden_layers=10, rms_norm_eps=1e-5)

    def resize(tensors):
        tensors["model.embed_tokens.weight"] *= 8 * start
        for layer in range(10):
            for name in ("self_attn.o_proj", "mlp.down_proj"):
                tensors[f"model.layers.{layer}.{name}.weight"] *= start * (layer + 1) * growth

    made.edit_tensors(resize)
    assert_right(run("llama_v2_dml", made.path), prompts=(11,), steps=2)


def test_longrope_is_chosen_by_the_real_length():
    made = checkpoints.make("source", "phi3", **long_rope(8))
    model = Model(run("llama_v2_dml_fp16", made.path), provider="dml")
    for count in (14, 15):
        ids = np.random.default_rng(count).integers(3, 300, (1, count))
        expected = made.model(torch.from_numpy(ids)).logits[:, -1].detach().numpy()
        assert error(logits(model, [count], 0), expected) < LIMIT


@pytest.mark.parametrize("count", [None, 3])
def test_prefix_embeddings(llama, count):
    prefix = count and np.random.default_rng(0).normal(size=(count, 64)).astype(np.float32)
    assert_right(build(llama.path, CONVERT | {"inputs_embeds": True}, HALF, QUANTIZE, provider="Dml"), prefix=prefix)


@pytest.mark.parametrize("settings", [{"bits": 4, "group_size": 32, "desc_act": True}, {"bits": 8, "group_size": 32}])
def test_repacked_gptq(own_llama, settings):
    save_grouped(own_llama, {"quant_method": "gptq", **settings}, biases=True)
    assert_right(run("llama_v2_dml", own_llama.path))


def test_a_calibrated_build(llama):
    *passes, quantize = read_workflow(find_workflow("llama_v2_dml_calibrated"))["passes"].values()
    assert_right(build(llama.path, *passes, quantize | {"calibration_tokens": 256}, provider="Dml"))


def test_the_candidates_of_the_search(llama):
    *shared, candidates = read_workflow(find_workflow("llama_v2_dml_search"))["passes"].values()
    for index in (0, 2, 4, 5):  # the others are those of the tests above
        assert_right(build(llama.path, *shared, candidates[index], provider="Dml", output=f"out{index}"), steps=2)


@pytest.mark.parametrize("seed", range(6))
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
    settings |= {"sliding_window": rng.randrange(2, 15)} if model_type in ("mistral", "gemma2") else {}
    options = {"bits": rng.choice([4, 8]), "block_size": rng.choice([16, 32, 64, 128]), "head_bits": rng.choice([4, 8])}
    made = checkpoints.make("source", model_type, seed=seed, **settings)
    folder = build(made.path, CONVERT, rng.choice([HALF, HALF, OPTIMIZE]), QUANTIZE | options, provider="Dml")
    assert_right(folder, context=rng.randrange(17, 60), prompts=(rng.randrange(2, 12),))


def matmul_nbits(name, rng):
    """A MatMulNBits of any shape, as another tool might write it: its node, input, output and tensors."""
    bits, block, blocks = int(rng.choice([4, 8])), int(rng.choice([16, 32, 64, 128])), int(rng.integers(1, 9))
    rows, width, kind = int(rng.integers(1, 70)), blocks * block, rng.choice(["float16", "float32"])
    tensors = {
        "q": rng.integers(0, 256, (rows, blocks, block * bits // 8), np.uint8),
        "s": rng.uniform(0.5, 1, (rows, blocks)).astype(kind) / 2**bits,
        "z": rng.integers(0, 256, (rows, -(-blocks * bits // 8)), np.uint8),
    }
    names = [f"{name}{part}" for part in "xqsz"[: 3 if rng.random() < 0.15 else 4]]
    sizes = {"K": width, "N": rows, "bits": bits, "block_size": block}
    x = rng.normal(size=(*[(1, 1), (1, 5), (3, 1), (2, 4), (3,)][rng.integers(5)], width)).astype(kind)
    node = helper.make_node("MatMulNBits", names, [name], name, domain="com.microsoft", **sizes)
    return (
        node,
        x,
        [numpy_helper.from_array(array, name + part) for part, array in tensors.items() if name + part in names],
    )


def model_of(cases):
    def declared(name, x, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    inputs = [declared(node.input[0], x, x.shape) for node, x, _ in cases]
    outputs = [declared(node.output[0], x, None) for node, x, _ in cases]
    graph = helper.make_graph([c[0] for c in cases], "g", inputs, outputs, [t for c in cases for t in c[2]])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_on_both(path, feed):
    """DirectML's results and the CPU's. No MatMul or attention may fall back."""
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern, options.enable_profiling, options.log_severity_level = False, True, 3
    session = onnxruntime.InferenceSession(str(path), options, [(DIRECTML.name, {"device_id": 0})], enable_fallback=0)
    found = session.run(None, feed)
    events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_bytes()) if event.get("args")]
    on_cpu = {event["op_name"] for event in events if event.get("provider") == "CPUExecutionProvider"}
    assert any(event.get("provider") == DIRECTML.name for event in events)
    assert not [name for name in on_cpu if re.search("MatMul|Gemm|Attention|Norm|Softmax|Gelu|If", name)]
    return zip(found, decoding.session(path).run(None, feed), strict=True)


def test_what_the_check_accepts_of_random_matmuls_runs_right():
    rng = np.random.default_rng(0)
    cases = [matmul_nbits(f"m{index}", rng) for index in range(80)]
    accepted = [case for case in cases if not provider_faults(ir.from_proto(model_of([case])), DIRECTML)]
    assert 25 < len(accepted) < 55
    onnx.save(model_of(accepted), "model.onnx")
    for found, expected in run_on_both("model.onnx", {node.input[0]: x for node, x, _ in accepted}):
        assert error(found.astype("f4"), expected.astype("f4")) < LIMIT


def test_a_merged_pair_in_plain_onnx_runtime(llama):
    folder = build(llama.path, CONVERT | {"decoder_pair": True}, HALF, MERGE, provider="Dml")
    stepper, ids = decoding.Stepper(folder, 2), decoding.tokens()
    stepper.step(ids[:, :9])
    (found, expected), *_ = run_on_both(folder / "model.onnx", stepper.feed(ids[:, 9:10]))
    assert error(found.astype("f4"), expected.astype("f4")) < LIMIT


@pytest.mark.parametrize(("model_type", "opset"), [("bert", 18), ("gpt2", 18), ("bert", 20)])
def test_a_foreign_graph_in_plain_onnx_runtime(model_type, opset):
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}
    kind = {"bert": transformers.AutoModelForMaskedLM, "gpt2": transformers.AutoModelForCausalLM}[model_type]
    checkpoints.randomize(kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes))).save_pretrained(
        "in"
    )
    passes = [HALF, QUANTIZE | {"bits": 8}]
    if opset == 20:  # which has a Gelu of its own; these options leave it unfused
        switches = dict.fromkeys(("enable_bias_gelu", "enable_skip_layer_norm", "enable_embed_layer_norm"), False)
        passes = [HALF | {"model_type": "bert", "opt_level": 0, "optimization_options": switches}]
    folder = build("in", CONVERT | {"target_opset": opset}, *passes, provider="Dml")
    ids = decoding.tokens()
    feed = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9]]).astype("i8"), "token_type_ids": ids % 2}
    feed = feed if model_type == "bert" else decoding.Stepper(folder, 2).feed(ids)
    (found, expected), *_ = run_on_both(folder / "model.onnx", feed)
    assert error(found.astype("f4"), expected.astype("f4")) < LIMIT


@pytest.fixture(scope="module")
def built(tmp_path_factory, long_llama):
    home = tmp_path_factory.mktemp("dml")
    return run("llama_v2_dml", long_llama.path, home / "model", cache=str(home), footprints=str(home))


def test_prompts_of_one_token_and_prompts_past_the_largest_buffer(built, monkeypatch):
    monkeypatch.setattr(MemoryProfile, "longest_step", lambda *_: 6)
    assert_right(built, prompts=(4, 1, 9, 1, 1, 2), steps=2)


def test_two_models_in_one_process_and_one_that_goes(built, llama):
    first, second = (Model(f, provider="dml", context=32) for f in (built, run("llama_v2_dml", llama.path)))
    expected = logits(first, [5], 2)
    assert not np.array_equal(logits(second, [5], 2), expected)
    del second
    np.testing.assert_array_equal(logits(first, [5], 2), expected)


def test_the_folder_runs_in_plain_genai(built):
    script = (
        "import onnxruntime_genai as g; m = g.Model('copy'); p = g.GeneratorParams(m); "
        "p.set_search_options(max_length=9); r = g.Generator(m, p); r.append_tokens([5, 6, 7]); "
        "r.generate_next_token(); print('\\nfound', m.device_type, r.get_sequence(0)[-1])"
    )
    shutil.copytree(built, "copy")
    expected = Model(built, provider="cpu").generate([5, 6, 7], max_tokens=1).tokens[0]
    assert re.search(rf"found (DML|DirectML) {expected}\b", python(script))


def test_the_commands_use_the_gpu_and_keep_standard_output_clean(built, long_llama):
    gpu = json.loads(command("olive-ext", "doctor", "--json").stdout)["gpus"][0]
    running = json.loads(command("olive-ext", "preflight", "llama_v2_dml", "-m", long_llama.path, "--json").stdout)
    assert running["running"]["supply"]["name"] == gpu["name"] and running["running"]["fits"]
    answer = json.loads(command("olive-ext", "generate", built, "-p", "Hello", "--max-tokens", 3, "--json").stdout)
    assert answer["device"] == f"DirectML device {gpu['index']} ({gpu['name']})"
    with served(built, "--provider", "dml", "--context", 64) as url:
        asked = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
        for _ in range(2):
            reply = requests.post(f"{url}/v1/chat/completions", json=asked).json()
            assert reply["choices"][0]["message"]["content"] == answer["text"]


def test_a_large_model_asks_nothing_of_linux():
    """Wine shows the host's settings to Windows programs."""
    assert HugePages(1 << 30)._earlier is None


def test_a_folder_of_0_2_runs_on_the_cpu_instead():
    folder = Path(__file__).parents[1] / "data/0.2/dml"
    model = Model(folder)
    assert model.place == "the CPU" and "Rebuild it" in model.passed_over[0]
    with pytest.raises(OliveExtError, match="cannot capture those graphs"):
        Model(folder, provider="dml")
