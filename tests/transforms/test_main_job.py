"""The chain of four passes on Llama checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import torch
import transformers

from olive_ext.errors import OliveExtError
from support import checkpoints, decoding
from support.decoding import error, logit_error, operators
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, contents, document, last_footprint, run

UNPROBED = document(CONVERT, HALF, MERGE, QUANTIZE | {"probe": False}, provider="Dml")

PAIR = CONVERT | {"decoder_pair": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_checkpoints_of_each_type(dtype, tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", dtype, save={"max_shard_size": "40KB"})
    (made.path / "consolidated.safetensors").write_bytes(b"not named by the index")
    assert len(list(made.path.glob("model-*.safetensors"))) > 2
    assert logit_error(run("llama_v2_cpu_fp32", made.path), made.model) < 1e-4


@pytest.mark.parametrize("opset", [14, 17, 21])
def test_conversion_alone_is_standard_onnx(llama, opset):
    folder = build(llama.path, CONVERT | {"target_opset": opset})
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert [(entry.domain, entry.version) for entry in onnx.load(folder / "model.onnx").opset_import] == [("", opset)]
    assert logit_error(folder, llama.model) < 1e-4


def test_last_logits_by_default_and_all_on_request(llama):
    ids = decoding.tokens()
    expected = llama.model(torch.from_numpy(ids)).logits.detach().numpy()
    assert error(decoding.Stepper(run("llama_v2_cpu_fp32", llama.path), 2).step(ids), expected[:, -1:]) < 1e-4
    every = build(llama.path, CONVERT | {"all_logits": True}, OPTIMIZE, output="all")
    assert error(decoding.Stepper(every, 2).step(ids), expected) < 1e-4


@pytest.mark.parametrize(
    ("passes", "side"),
    [
        ([CONVERT], "left"),
        ([CONVERT], "right"),
        ([CONVERT, OPTIMIZE], "right"),
        ([CONVERT, OPTIMIZE | {"use_gqa": False}], "left"),
    ],
)
def test_a_padded_sequence_gets_its_own_logits(llama, passes, side):
    ids, mask = decoding.tokens(), np.ones((2, 12), np.int64)
    mask[1, slice(4) if side == "left" else slice(8, None)] = 0
    stepper = decoding.Stepper(build(llama.path, *passes), 2)
    found = np.concatenate([stepper.step(ids[:, :12], mask), stepper.step(ids[:, 12:13])], 1)[1]
    alone = np.append(ids[1, :12][mask[1] == 1], ids[1, 12])
    assert error(found, llama.model(torch.from_numpy(alone[None])).logits[0, -2:].detach().numpy()) < 1e-4


def test_each_pass_alone_gives_the_bytes_of_the_chain(llama):
    folder = llama.path
    for index, step in enumerate([CONVERT, OPTIMIZE, MERGE, QUANTIZE]):
        folder = build(folder, step, output=f"step{index}")
    chained = build(llama.path, CONVERT, OPTIMIZE, MERGE, QUANTIZE)
    ids = decoding.tokens()
    assert np.array_equal(decoding.onnx_logits(folder, ids), decoding.onnx_logits(chained, ids))
    assert (folder / "genai_config.json").read_bytes() == (chained / "genai_config.json").read_bytes()
    assert (folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    "passes", [[CONVERT, QUANTIZE | {"bits": 8}, HALF], [CONVERT | {"torch_dtype": "float16"}, HALF]]
)
def test_passes_in_another_order_still_fuse(llama, passes):
    folder = build(llama.path, *passes, provider="Dml")
    assert operators(folder)["GroupQueryAttention"] == 2
    assert logit_error(folder, llama.model) < 0.1


def test_a_block_that_was_edited_is_not_fused(llama, capsys):
    path = build(llama.path, CONVERT, output="edited") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Softmax").op_type = "LogSoftmax"
    onnx.save(model, path)
    ids = decoding.tokens()
    assert error(decoding.onnx_logits(build(path, OPTIMIZE), ids), decoding.onnx_logits(path, ids)) < 1e-4
    assert "1 Attention blocks were changed" in capsys.readouterr().out


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize(("provider", "optimize", "limit"), [("CPU", OPTIMIZE, 1e-4), ("Dml", HALF, 2e-2)])
def test_a_pair_merges_and_stores_each_weight_once(tmp_path, kv_heads, provider, optimize, limit):
    made = checkpoints.make(tmp_path / "source", "llama", num_key_value_heads=kv_heads)
    pair = build(made.path, PAIR, optimize, provider=provider, output="pair")
    assert {path.name for path in pair.glob("*.onnx")} == {"decoder_model.onnx", "decoder_with_past_model.onnx"}
    merged = build(pair, MERGE, provider=provider)
    onnx.checker.check_model(merged / "model.onnx")
    assert "use_cache_branch" in [value.name for value in decoding.graph_of(merged).input]
    assert operators(merged)["MultiHeadAttention"] == 4
    assert logit_error(merged, made.model) < limit
    single = build(made.path, CONVERT, optimize, provider=provider, output="single")
    assert decoding.weight_bytes(merged) == decoding.weight_bytes(single)


def test_a_merged_pair_can_be_optimized_and_quantized(llama):
    folder = build(llama.path, PAIR, MERGE, HALF, QUANTIZE | {"bits": 8}, provider="Dml")
    products = decoding.nodes(folder, "MatMulNBits")  # in two branches, four a layer and the head's two planes
    assert [decoding.attributes(node)["bits"] for node in products] == [4] * 2 * (2 * 4 + 2)
    assert logit_error(folder, llama.model) < 0.1


def test_a_quantized_pair_is_merged_without_int8_activations(llama):
    folder = build(llama.path, PAIR, QUANTIZE | {"bits": 8}, MERGE)
    assert {decoding.attributes(node)["accuracy_level"] for node in decoding.nodes(folder, "MatMulNBits")} == {0}
    assert logit_error(folder, llama.model) < 0.1


def test_a_single_graph_passes_through_merging(llama, capsys):
    assert "If" not in operators(build(llama.path, CONVERT, MERGE))
    assert "nothing to merge" in capsys.readouterr().out


def test_default_quantization_and_a_tied_head_for_directml(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", tie_word_embeddings=True)
    folder = run("llama_v2_dml", made.path)
    onnx.checker.check_model(folder / "model.onnx")
    products = decoding.nodes(folder, "MatMulNBits")
    names = [node.name.split("/")[-2] for node in products]
    assert names == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"] * 2 + ["lm_head"] * 2
    assert {(found["bits"], found["K"]) for found in map(decoding.attributes, products)} == {(4, 256)}
    assert sum(tensor.dims[:1] == [320] for tensor in decoding.graph_of(folder).initializer) == 6
    assert set(products[-1].input[1:]) <= {node.input[0] for node in decoding.nodes(folder, "Gather")}
    assert logit_error(folder, made.model) < 0.5


@pytest.mark.parametrize("workflow", ["llama_v2_cpu", "llama_v2_cuda"])
def test_default_quantization_and_a_tied_head(tmp_path, workflow):
    made = checkpoints.make(tmp_path / "source", "llama", tie_word_embeddings=True)
    folder = run(workflow, made.path)
    onnx.checker.check_model(folder / "model.onnx")
    *body, head = decoding.nodes(folder, "MatMulNBits")
    assert [decoding.attributes(node)["bits"] for node in (*body, head)] == [4] * 10 + [8]
    assert all(len(node.input) == 4 for node in body)
    assert sum(tensor.dims[:1] == [320] for tensor in decoding.graph_of(folder).initializer) == 3
    assert set(head.input[1:]) <= {node.input[0] for node in decoding.nodes(folder, "Gather")}
    assert logit_error(folder, made.model) < 0.5


@pytest.mark.parametrize("kept", ["lm_head.weight", "model.embed_tokens.weight", "both"])
def test_tied_weights_saved_under_either_name(tmp_path, kept):
    made = checkpoints.make(tmp_path / "source", "llama", tie_word_embeddings=True)
    expected = contents(run("llama_v2_cpu_fp32", made.path, "usual"))

    def save_as(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        names = ["lm_head.weight", "model.embed_tokens.weight"] if kept == "both" else [kept]
        tensors.update({name: table.clone() for name in names})

    made.edit_tensors(save_as)
    assert contents(run("llama_v2_cpu_fp32", made.path)) == expected


def test_bytes_do_not_depend_on_threads(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", torch.bfloat16, vocab_size=40_000)
    one, five = (
        build(made.path, CONVERT, HALF, QUANTIZE | {"threads": n}, provider="Dml", output=f"t{n}") for n in (1, 5)
    )
    assert contents(one) == contents(five)


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that system calls move")
@pytest.mark.parametrize(("workflow", "sweeps"), [(UNPROBED, 1.1), ("llama_v2_dml_fp16", 1.1), ("llama_v2_dml", 2.2)])
def test_the_chain_streams_the_checkpoint_and_writes_once(tmp_path, llama, workflow, sweeps):
    """The default's probe reads the matrices too."""
    run(workflow, llama.path, "warm")
    made = checkpoints.make(tmp_path / "source", "llama", hidden_size=1024, intermediate_size=2048)
    before = psutil.Process().io_counters()
    written = decoding.weight_bytes(run(workflow, made.path))
    after = psutil.Process().io_counters()
    assert after.write_chars - before.write_chars < 1.1 * written
    assert after.read_chars - before.read_chars < sweeps * (made.path / "model.safetensors").stat().st_size + written


def test_activations_beyond_float16_give_no_infinity(own_llama):
    def enlarge(tensors):
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"] *= 250

    own_llama.edit_tensors(enlarge)
    model, ids = own_llama.reload().model, decoding.tokens()
    assert model(torch.from_numpy(ids), output_hidden_states=True).hidden_states[1].abs().max() > 65504

    def largest_value(folder):
        """The CPU computes much of a float16 graph in float32, so every value is asked for in its declared type."""
        proto = onnx.load(folder / "model.onnx")
        inner = {name for node in proto.graph.node for name in node.output if name}
        proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in inner - {v.name for v in proto.graph.output})
        values = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"]).run(
            None, decoding.Stepper(folder, 2).feed(ids)
        )
        return np.max([np.abs(value).max() for value in values if value.dtype == np.float16])

    guarded = run("llama_v2_dml_fp16", own_llama.path)
    assert np.isfinite(largest_value(guarded))
    assert logit_error(guarded, model) < 2e-2
    unguarded = build(own_llama.path, CONVERT, HALF | {"guard_overflow": False}, provider="Dml", output="unguarded")
    assert not np.isfinite(largest_value(unguarded))


@pytest.mark.parametrize(
    ("keep", "cache", "logits"), [(None, "float16", "float"), (True, "float", "float"), (False, "float16", "float16")]
)
def test_keep_io_types(llama, keep, cache, logits):
    folder = build(llama.path, CONVERT, HALF | {"keep_io_types": keep}, provider="Dml")
    outputs = decoding.session(folder).get_outputs()
    assert (outputs[1].type, outputs[0].type) == (f"tensor({cache})", f"tensor({logits})")
    assert logit_error(folder, llama.model) < 2e-2


def test_genai_config(own_llama):
    own_llama.edit_config(max_position_embeddings=131072, pad_token_id=-1)
    own_llama.edit_config("generation_config.json", eos_token_id=[7, 9], drop=["pad_token_id"])
    config = json.loads((run("llama_v2_dml", own_llama.path) / "genai_config.json").read_bytes())
    assert (config["model"]["eos_token_id"], config["model"]["pad_token_id"]) == ([7, 9, 2], 7)
    assert config["model"]["decoder"]["session_options"] == {"provider_options": [{"dml": {}}]}
    assert config["search"] == {"max_length": 4096, "past_present_share_buffer": True}


def test_generation_stops_at_any_end_token(own_llama):
    free = decoding.torch_tokens(own_llama.model, [5, 6, 7], 8)
    own_llama.edit_config("generation_config.json", eos_token_id=[319, free[3]])
    found = decoding.genai_tokens(run("llama_v2_cpu_fp32", own_llama.path), [5, 6, 7], 8)
    assert len(found) <= 4 and found == free[: len(found)]


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({"save_as_external_data": False}, 0),
        ({"external_data_name": "weights.bin"}, 1),
        ({"all_tensors_to_one_file": False, "size_threshold": 50_000}, 2),
    ],
)
def test_storage_options(llama, options, files):
    folder = build(llama.path, CONVERT | options)
    assert len([*folder.glob("*.data"), *folder.glob("weights.bin")]) == files
    onnx.checker.check_model(folder / "model.onnx")
    assert logit_error(folder, llama.model) < 1e-4


def test_the_footprint_is_olives_and_has_each_pass(llama):
    from olive.engine.footprint import Footprint

    folder = run("llama_v2_dml", llama.path)
    _, *passes = last_footprint().values()
    assert all(node["olive_ext"]["seconds"] >= 0 < node["olive_ext"]["peak_memory_bytes"] for node in passes)
    sizes = [node["olive_ext"]["size_bytes"] for node in passes]
    assert sizes[0] > sizes[1] == sizes[2] > sizes[3]
    assert passes[-1]["olive_ext"]["path"] == f"../{folder}"
    read = Footprint.from_file(next(Path("footprints").iterdir()))
    assert len(read.trace_back_run_history(passes[-1]["model_id"])) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"do_rotary": 1}, "ignores do_rotary"),
        ({"local_window_size": 4}, "ignores local_window_size"),
        ({"softcap": 30.0}, "ignores softcap"),
    ],
)
def test_attributes_that_directml_ignores_are_refused(llama, change, message):
    path = run("llama_v2_dml_fp16", llama.path, "edited") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in change.items())
    onnx.save(model, path)
    with pytest.raises(OliveExtError, match=f"DirectML, where GroupQueryAttention {message}"):
        build(path, MERGE, provider="Dml")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_real_model_moved_elsewhere_generates_in_genai(tmp_path):
    source = checkpoints.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    text = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    moved = shutil.move(run("llama_v2_cpu", source), tmp_path / "elsewhere")
    prompt = decoding.genai_encode(moved, text)
    assert prompt == tokenizer(text).input_ids
    assert "Paris" in tokenizer.decode(decoding.genai_tokens(moved, prompt, 20))
    assert transformers.AutoTokenizer.from_pretrained(moved).chat_template == tokenizer.chat_template
    assert sum(path.stat().st_size for path in run("llama_v2_dml", source).iterdir()) <= 100 << 20  # Q4_K_M's size
    assert sum(path.stat().st_size for path in run(UNPROBED, source).iterdir()) <= 95 << 20
    exact = run("llama_v2_cpu_fp32", source)
    model = checkpoints.load(source)
    assert logit_error(exact, model) < 1e-4
    assert decoding.without_end(decoding.genai_tokens(exact, prompt, 12)) == decoding.torch_tokens(model, prompt, 12)
    shutil.rmtree(exact)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "granite"])
@pytest.mark.parametrize("provider", ["CPU", "Dml"])
def test_streamlining_changes_no_logit(family, provider, monkeypatch):
    made = checkpoints.make("source", family, head_dim=32, intermediate_size=104)
    passes = CONVERT, OPTIMIZE, QUANTIZE | {"accuracy_level": 0}
    ids, mask = decoding.tokens(length=12), (np.arange(12) < [[12], [7]]).astype(np.int64)
    streamlined = build(made.path, *passes, provider=provider)
    for name in ("fold_scales", "find_groups", "pick_early"):
        monkeypatch.setattr(f"olive_ext.graph.quantization.rewrite.{name}", lambda *_, **__: ())
    plain = build(made.path, *passes, provider=provider, output="plain")
    assert decoding.operators(streamlined)["Mul"] < decoding.operators(plain)["Mul"]
    assert error(*(decoding.Stepper(folder, 2).step(ids, mask) for folder in (streamlined, plain))) < 1e-5
