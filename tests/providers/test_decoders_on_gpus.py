"""Decoders on the real CUDA or WebGPU, whichever is here, beside the CPU provider on the same folder."""

import json
import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import requests
import transformers

from olive_ext.hardware.devices import Device, located
from olive_ext.providers.table import WEBGPU
from olive_ext.runtime import Chat, Model
from olive_ext.runtime.device_ops import DeviceOps
from olive_ext.workflow.file import find_workflow, read_workflow
from support import checkpoints, decoding
from support.decoding import error
from support.families import CASES
from support.gpu import FLOAT16, GPU, INT4, TARGET, assert_right, made, needs_gpu, placed, session
from support.prequantized import save_grouped
from support.providers import LIMIT, assert_batches_agree, assert_edits_are_right, logits
from support.servers import served
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, command, python, run, saved

pytestmark = needs_gpu


@pytest.mark.parametrize("case", CASES)
def test_every_family(case):
    seed = 2 if case == "qwen3.5-moe" else 0  # with 0, two experts tie in float16, and a provider may take either
    assert_right(run(INT4, made(case, seed=seed).path))


@pytest.mark.parametrize("case", ["llama-biases-odd-sizes", "llama-full-heads-tied", "gemma2", "granite", "qwen3"])
def test_float16_weights(case):
    source = made(case)
    folder = run(FLOAT16, source.path)
    assert_right(folder)
    assert decoding.logit_error(folder, source.model) < LIMIT


@pytest.mark.parametrize("case", ["llama", "mistral", "gemma3", "qwen3"])
def test_a_step_is_captured_and_a_long_prompt_is_right(case):
    """From 32 tokens on, attention is another kernel."""
    model = assert_right(run(INT4, made(case).path), context=64, prompts=(50, 1), steps=4)
    assert model.folder.spec.graphs[0].capturable == bool(GPU.recorded)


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
    assert_right(build(llama.path, *passes, provider=TARGET))


@pytest.mark.parametrize("count", [None, 3])
def test_prefix_embeddings(llama, count):
    prefix = count and np.random.default_rng(0).normal(size=(count, 64)).astype(np.float32)
    assert_right(build(llama.path, CONVERT | {"inputs_embeds": True}, HALF, QUANTIZE, provider=TARGET), prefix=prefix)


@pytest.mark.parametrize("settings", [{"bits": 4, "group_size": 32, "desc_act": True}, {"bits": 8, "group_size": 32}])
def test_repacked_gptq(own_llama, settings):
    save_grouped(own_llama, {"quant_method": "gptq", **settings}, biases=True)
    assert_right(run(INT4, own_llama.path))


def test_a_calibrated_build(llama):
    *passes, quantize = read_workflow(find_workflow("llama_v2_dml_calibrated"))["passes"].values()
    errors = []
    for name, last in (("calibrated", quantize | {"calibration_tokens": 256}), ("plain", QUANTIZE)):
        assert_right(folder := build(llama.path, *passes, last, provider=TARGET, output=name))
        errors.append(decoding.logit_error(folder, llama.model))
    assert errors[0] < 1.5 * errors[1]


def test_large_biases_in_float16():
    """Qwen2.5's keys and queries reach hundreds in their slowest rotations, so their products pass 65,504."""
    source = checkpoints.make("source", "qwen2", head_dim=64, rope_theta=1e6)

    def enlarge(tensors):
        for name, size in (("q", 100), ("k", 400)):
            tensors[f"model.layers.0.self_attn.{name}_proj.bias"].view(-1, 2, 32)[..., -8:] = size

    source.edit_tensors(enlarge)
    folder = run(FLOAT16, source.path)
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
    assert_right(run(INT4, source.path))
    assert decoding.logit_error(run(FLOAT16, source.path, "half"), source.reload().model) < LIMIT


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
    assert_right(build(source.path, CONVERT, HALF, QUANTIZE | options, provider=TARGET))


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_foreign_graph_in_plain_onnx_runtime(model_type):
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}
    kind = {"bert": transformers.AutoModelForMaskedLM, "gpt2": transformers.AutoModelForCausalLM}[model_type]
    source = checkpoints.randomize(kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes)))
    source.save_pretrained("in")
    folder, ids = build("in", CONVERT, HALF, QUANTIZE | {"bits": 8}, provider=TARGET), decoding.tokens()
    feed = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9]]).astype("i8"), "token_type_ids": ids % 2}
    feed = feed if model_type == "bert" else decoding.Stepper(folder, 2).feed(ids)
    opened = session(folder / "model.onnx")
    found, expected = (one.run(None, feed)[0].astype("f4") for one in (opened, decoding.session(folder)))
    assert error(found, expected) < LIMIT
    assert not [name for name in placed(opened)[False] if re.search("MatMul|Gemm|Attention|Norm|Softmax|Gelu", name)]


@pytest.fixture(scope="module")
def built(tmp_path_factory, long_llama):
    home = tmp_path_factory.mktemp(GPU.kind)
    return run(INT4, long_llama.path, home / "model", cache=str(home), footprints=str(home))


@pytest.mark.parametrize(
    ("workflow", "case"),
    [(INT4, "llama"), (FLOAT16, "llama"), (INT4, "qwen3.5-moe")],
)
def test_an_answer_is_the_same_in_any_batch_and_the_cache_stays_on_the_gpu(workflow, case, monkeypatch):
    ranks, real = set(), onnxruntime.OrtValue.numpy
    monkeypatch.setattr(onnxruntime.OrtValue, "numpy", lambda value: ranks.add(len(value.shape())) or real(value))
    largest = assert_batches_agree(run(workflow, made(case, max_position_embeddings=640).path), GPU.kind)
    assert ranks == {3} and (largest > 1 or case != "llama")


def test_an_edited_conversation_with_recurrent_states():
    assert_edits_are_right(run(INT4, made("qwen3.5", max_position_embeddings=640).path), GPU.kind, LIMIT)


def test_a_lone_request_is_not_padded_and_a_second_turn_reads_what_is_new(built, monkeypatch):
    model, steps = Model(built, provider=GPU.kind, max_batch=8), []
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
        backend, ids = Model(built, provider=GPU.kind)._backend, np.arange(3, 26)[None]
        backend.resize(1, lengths[0], ())
        backend.run(0, ids[:, :20], np.array([20]), None)
        backend.resize(2, lengths[1], [20, 0])
        found.append([backend.run(0, ids[:, n : n + 1], np.array([n + 1]), None).copy() for n in range(20, 23)])
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


def test_tensors_are_cut_and_joined_as_numpy_does():
    ops, array = DeviceOps(located(Device(GPU))), np.random.default_rng(0).normal(size=(3, 2, 5, 4)).astype("f2")
    value = ops.joined("float16", [array, ops.zeros("float16", [1, 2, 5, 4])])
    found = ops.fetched(ops.resized("float16", ops.rows("float16", value, [3, 1]), 7))
    np.testing.assert_array_equal(found, np.pad(array[[1]], ((1, 0), (0, 0), (0, 2), (0, 0))))


def test_stages_on_the_gpu_and_the_cpu(long_llama, built):
    split = {"type": "StreamingSplitModel", "budgets": ["1GiB", "1GiB"]}
    folder = build(long_llama.path, CONVERT, HALF, QUANTIZE, split, provider=TARGET)
    expected = logits(Model(built, provider="cpu"))
    for named in (None, f"{GPU.kind},{GPU.kind}", f"cpu,{GPU.kind}"):
        model = Model(folder, devices=named, max_batch=2)
        assert GPU.title in model.place and error(logits(model), expected) < LIMIT


def test_the_folder_runs_in_plain_genai(built):
    plugin = "import onnxruntime_ep_webgpu as w; g.register_execution_provider_library('webgpu', w.get_library_path())"
    script = (
        f"import onnxruntime_genai as g\n{plugin if GPU is WEBGPU else ''}\nm = g.Model({str(built)!r})\n"
        "p = g.GeneratorParams(m); p.set_search_options(max_length=76); r = g.Generator(m, p)\n"
        "r.append_tokens(list(range(5, 75)))\n"
        "while not r.is_done(): r.generate_next_token()\n"
        "print('found', m.device_type, r.get_sequence(0)[70:].tolist())"
    )
    expected = Model(built, provider=GPU.kind).generate(range(5, 75), max_tokens=6).tokens
    assert f"found {GPU.title} {expected}" in python(script)
    assert Model(built, provider=GPU.kind, genai=True).generate(range(5, 75), max_tokens=6).tokens == expected


def test_the_commands_use_the_gpu(built, long_llama):
    ask = partial(command, "olive-ext")
    gpu = json.loads(ask("doctor", "--json").stdout)["webgpu_adapters" if GPU is WEBGPU else "gpus"][0]
    running = json.loads(ask("preflight", INT4, "-m", long_llama.path, "--json").stdout)["running"]
    assert running["supply"]["name"] == gpu["name"] and running["fits"] and running["max_buffer"] == gpu["max_buffer"]
    answer = json.loads(ask("generate", built, "-p", "Hello", "--max-tokens", 3, "--json").stdout)
    assert answer["device"] == f"{GPU.title} device 0 ({gpu['name']})"
    with served(built, "--provider", GPU.kind, "--context", 64) as url:
        asked = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
        reply = requests.post(f"{url}/v1/chat/completions", json=asked).json()
        assert reply["choices"][0]["message"]["content"] == answer["text"]


def test_measuring_commands_take_the_provider(built, long_llama):
    timed = json.loads(command("olive-ext", "evaluate", built, "--speed", "--provider", GPU.kind, "--json").stdout)
    assert timed["runners"]["olive-ext"]["device"].startswith(GPU.title)
    workflows = ["llama_v2_cpu", INT4]
    saved({"models": [str(long_llama.path)], "workflows": workflows, "tokens": 128}, "jobs.json")
    night = command("olive-ext", "nightly", "jobs.json", "--provider", GPU.kind)
    assert night.returncode == 0, night.stdout + night.stderr
    (footprint,) = Path("nightly/jobs").glob("*/runs/*/footprints/*.json")
    assert f"{GPU.title} device 0" in footprint.read_text("utf-8")
    picked = command(
        "olive-ext", "select", footprint, "--provider", GPU.kind, "--fit", "--prefer", "speed", "-o", "best"
    )
    assert picked.returncode == 0, picked.stderr
    assert Model("best").place.startswith(GPU.title)
