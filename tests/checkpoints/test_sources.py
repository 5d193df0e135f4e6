"""Checkpoints in other formats: pickles, Meta's shards, adapters, quantized weights and bare tokenizers."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import sentencepiece
import tiktoken
import torch
import transformers

from olive_ext.errors import OliveExtError
from support import checkpoints, decoding
from support.decoding import logit_error
from support.prequantized import save_grouped, save_packed, save_quantized
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, run


def test_pickled_shards(own_llama):
    expected = contents(run("llama_v2_dml", own_llama.path, "usual"))
    (own_llama.path / "model.safetensors").unlink()
    tensors = own_llama.model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    # Views, as torch.save stores them: transposed, at an offset, and some columns of a wider matrix.
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    tensors["model.norm.weight"] = torch.cat([torch.zeros(5), tensors["model.norm.weight"]])[5:]
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].repeat(1, 3)[:, 64:128]
    homes = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        torch.save({name: tensors[name] for name in homes if homes[name] == shard}, own_llama.path / shard)
    (own_llama.path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert contents(run("llama_v2_dml", own_llama.path)) == expected


def save_as_meta(model, folder, count, embedding_axis, **params):
    names = {"self_attn.": "attention.w", "_proj": "", "mlp.gate": "feed_forward.w1", "mlp.down": "feed_forward.w2"}
    names |= {"mlp.up": "feed_forward.w3", "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {"embed_tokens": "tok_embeddings", "lm_head": "output", "model.": ""}
    shards = [{"rope.freqs": torch.ones(8)} for _ in range(count)]
    for name, tensor in model.state_dict().items():
        for old, new in names.items():
            name = name.replace(old, new)
        if ".wq" in name or ".wk" in name:
            tensor = tensor.view(-1, 2, 8, 64).transpose(1, 2).reshape(tensor.shape)
        axis = embedding_axis if "tok_" in name else int(".wo" in name or ".w2" in name)
        for shard, part in zip(shards, tensor.chunk(count, axis) if tensor.ndim > 1 else [tensor] * count, strict=True):
            shard[name] = part.contiguous().clone()
    folder.mkdir(parents=True)
    for index, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{index:02}.pth")
    sizes = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "vocab_size": -1}
    (folder / "params.json").write_text(json.dumps(sizes | {"multiple_of": 32, "ffn_dim_multiplier": 0.5} | params))
    return folder


@pytest.mark.parametrize(("count", "embedding_axis"), [(1, 1), (2, 1), (2, 0)])
def test_metas_format(llama, count, embedding_axis):
    folder = save_as_meta(llama.model, Path("meta/7B"), count, embedding_axis)
    assert logit_error(run("llama_v2_cpu_fp32", folder), llama.model) < 1e-4
    assert logit_error(run("llama_v2_dml_fp16", folder), llama.model) < 2e-2
    passes = CONVERT, OPTIMIZE, QUANTIZE | {"probe": False}  # which would read other tokens without a tokenizer
    found, usual = (decoding.onnx_logits(build(p, *passes), decoding.tokens()) for p in (folder, llama.path))
    assert np.array_equal(found, usual)
    if count > 1:
        (folder / "consolidated.01.pth").unlink()
        with pytest.raises(OliveExtError, match="cut into 2 shards"):
            run("llama_v2_cpu", folder)


def test_metas_scaled_rope(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    made = checkpoints.make(
        tmp_path / "hf", "llama", rope_theta=5e5, rope_scaling=scaling, max_position_embeddings=131072
    )
    folder = save_as_meta(made.model, Path("meta"), 2, 0, rope_theta=5e5, use_scaled_rope=True)
    assert logit_error(run("llama_v2_cpu_fp32", folder), made.model) < 1e-4


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(checkpoints.TEXT * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("layout", ["hub", "meta"])
def test_only_a_sentencepiece_model_and_no_chat_template(own_llama, layout):
    for path in [*own_llama.path.glob("tokenizer*"), *own_llama.path.glob("special*"), *own_llama.path.glob("chat*")]:
        path.unlink()
    source = own_llama.path if layout == "hub" else save_as_meta(own_llama.model, Path("meta/7B"), 1, 1)
    (source / ("tokenizer.model" if layout == "hub" else "../tokenizer.model")).write_bytes(sentencepiece_model())
    folder, original = (
        run("llama_v2_cpu", source),
        sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()),
    )
    for text in checkpoints.TEXT:
        expected = original.encode(text, add_bos=True)
        assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == expected
        assert decoding.genai_encode(folder, text) == expected


def test_llama_3s_list_of_ranks(llama):
    ranks = {bytes([byte]): rank for rank, byte in enumerate([33, *(b for b in range(256) if b != 33)])}
    ranks |= {word: 256 + index for index, word in enumerate([b"th", b"the", b" the", b"er", b"ov", b"over"])}
    source = save_as_meta(llama.model, Path("meta"), 1, 0)
    (source / "tokenizer.model").write_bytes(b"".join(base64.b64encode(t) + b" %d\n" % r for t, r in ranks.items()))
    original = tiktoken.Encoding("test", pat_str=checkpoints.WORDS, mergeable_ranks=ranks, special_tokens={})
    tokenizer = transformers.AutoTokenizer.from_pretrained(run("llama_v2_cpu", source))
    assert tokenizer(checkpoints.TEXT[0]).input_ids == [262, *original.encode(checkpoints.TEXT[0])]
    assert tokenizer.convert_tokens_to_ids("<|eot_id|>") == 262 + 9


def test_transformers_5s_generic_tokenizer_class(own_llama):
    own_llama.edit_config("tokenizer_config.json", tokenizer_class="TokenizersBackend")
    settings = json.loads((run("llama_v2_cpu", own_llama.path) / "tokenizer_config.json").read_bytes())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and decoding.genai_encode("out", "fox")


def test_the_decoder_of_a_multimodal_gemma_3(tmp_path, capsys):
    text = checkpoints.SIZES | {"head_dim": 16, "sliding_window": 5, "sliding_window_pattern": 2}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = checkpoints.randomize(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "source")
    assert logit_error(run("llama_v2_cpu_fp32", tmp_path / "source"), model) < 1e-4
    assert "vision tower is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}},
        ),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("qwen2", {"bias": "all"}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    ],
)
def test_adapters_merge_as_peft_merges_them(tmp_path, model_type, settings):
    made = checkpoints.make(tmp_path / "base", model_type)
    adapted = peft.get_peft_model(checkpoints.load(made.path), peft.LoraConfig(r=6, lora_alpha=16, **settings))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained("adapter")
    merged = adapted.merge_and_unload().eval()
    assert logit_error(run("llama_v2_cpu_fp32", made.path, adapter="adapter"), merged) < 1e-4
    assert logit_error("out", made.model) > 1e-2
    assert logit_error(build(made.path, CONVERT, QUANTIZE | {"bits": 8}, adapter="adapter"), merged) < 0.1


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"trainable_token_indices": list(range(319, 0, -2))}),
        (True, {"trainable_token_indices": {"embed_tokens": list(range(0, 320, 2))}}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    ],
)
def test_adapters_of_the_embedding_run_as_they_do_in_peft(tmp_path, tied, settings):
    made = checkpoints.make(tmp_path / "base", "llama", tie_word_embeddings=tied)
    adapted = peft.get_peft_model(checkpoints.load(made.path), peft.LoraConfig(**settings)).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained("adapter")
    assert logit_error(build(made.path, CONVERT, adapter="adapter"), adapted) < 1e-4
    assert logit_error("out", made.model) > 1e-2


@pytest.mark.parametrize(
    ("bits", "group", "symmetric", "shuffled"), [(4, 32, True, False), (4, 16, False, True), (8, None, True, False)]
)
def test_packed_compressed_tensors_are_repacked_without_loss(own_llama, bits, group, symmetric, shuffled, capsys):
    save_packed(own_llama, bits, group, symmetric=symmetric, shuffled=shuffled)
    assert logit_error(build(own_llama.path, CONVERT), own_llama.model) < 1e-4
    floats = ["/model/layers.0/self_attn/q_proj/MatMul", "/lm_head/*", "*embed_tokens*"]
    folder = build(own_llama.path, CONVERT, QUANTIZE | {"nodes_to_exclude": floats, "accuracy_level": 0})
    assert logit_error(folder, own_llama.model) < 1e-4
    assert "13 repacked without loss" in capsys.readouterr().out


def test_tensors_saved_without_the_head(tmp_path):
    made = checkpoints.make(tmp_path / "source", "qwen3", tie_word_embeddings=True)
    made.edit_tensors(lambda tensors: tensors.update({n.removeprefix("model."): tensors.pop(n) for n in list(tensors)}))
    assert logit_error(build(made.path, CONVERT), made.reload().model) < 1e-4


def test_other_experts_are_refused_for_what_they_are(tmp_path):
    made = checkpoints.make(tmp_path / "source", "olmoe", num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    with pytest.raises(OliveExtError, match=r"mixture of experts|cannot trace this 'olmoe'"):
        build(made.path, CONVERT)


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("m/q4.gguf", "m/q4.gguf"),
        ("m/q4.gguf", "m"),
        ("m/blobs/sha256-1f", "m/blobs/sha256-1f"),
        ("m/blobs/sha256-1f", "m"),
    ],
)
def test_gguf_is_refused_by_name(file, given):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_bytes(b"GGUF\x03\0\0\0")
    with pytest.raises(OliveExtError, match=r"GGUF.*Hugging Face checkpoint"):
        build(given, CONVERT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 64, "bits": 4}, "with MLX"),
        ({"load_in_4bit": True}, "with bitsandbytes"),
        ({"quant_algo": "NVFP4"}, "ModelOpt"),
        ({"bits": 4, "desc_act": False}, "no 'quant_method'"),
        ("int4", "'quantization_config'"),
    ],
)
def test_quantization_without_a_method(own_llama, settings, message):
    own_llama.edit_config(quantization_config=settings)
    with pytest.raises(OliveExtError, match=message):
        build(own_llama.path, CONVERT)


def test_an_adapter_that_cannot_be_merged_is_refused(llama):
    peft.get_peft_model(checkpoints.load(llama.path), peft.LoraConfig(init_lora_weights="pissa")).save_pretrained("a")
    with pytest.raises(OliveExtError, match="init_lora_weights pissa"):
        run("llama_v2_cpu", llama.path, adapter="a")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32}),
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
        ("llama", {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("llama", {"quant_method": "gptq", "bits": 2, "group_size": 16}),
        ("phi3", {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}),
        ("qwen2", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    ],
)
def test_gptq_and_awq_are_repacked_without_loss(tmp_path, model_type, settings, capsys):
    made = checkpoints.make(tmp_path / "source", model_type)
    save_grouped(made, settings, biases=model_type == "llama")
    assert logit_error(run("llama_v2_cpu_fp32", made.path), made.model) < 1e-4
    first = "/model/layers.0/self_attn/" + ("o_proj" if model_type == "phi3" else "q_proj") + "/MatMul"
    only_packed = QUANTIZE | {"nodes_to_exclude": [first, "/lm_head/*", "*embed_tokens*"], "accuracy_level": 0}
    for provider, optimize, limit in (("CPU", OPTIMIZE, 1e-4), ("Dml", OPTIMIZE, 1e-4), ("Dml", HALF, 2e-2)):
        folder = build(made.path, CONVERT, optimize, only_packed, provider=provider)
        assert logit_error(folder, made.model) < limit
        assert "13 repacked without loss" in capsys.readouterr().out
    assert "quantization_config" not in json.loads((folder / "config.json").read_bytes())


@pytest.mark.parametrize(
    ("settings", "name", "tile"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 48]}, "weight_scale_inv", (16, 48)),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 999)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "weight_scale", (999, 999)),
    ],
)
def test_fp8_is_read_with_its_scales(own_llama, settings, name, tile):
    rng = np.random.default_rng(0)

    def encode(weight):
        rows, columns = (np.arange(size) // step for size, step in zip(weight.shape, tile, strict=True))
        scales = rng.uniform(0.002, 0.02, (rows[-1] + 1, columns[-1] + 1)).astype(np.float32)
        spread = torch.from_numpy(scales[np.ix_(rows, columns)])
        codes = (torch.from_numpy(weight) / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, name: torch.from_numpy(scales), "input_scale": torch.ones(1)}, codes.float() * spread

    save_quantized(own_llama, settings, encode)
    assert logit_error(run("llama_v2_cpu_fp32", own_llama.path), own_llama.model) < 1e-4
    assert logit_error(run("llama_v2_dml_fp16", own_llama.path), own_llama.model) < 2e-2
    assert logit_error(build(own_llama.path, CONVERT, QUANTIZE | {"bits": 8}), own_llama.model) < 0.1


def test_a_llama_1_config(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", num_key_value_heads=4)
    kept = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size", "model_type")
    config = {key: value for key, value in json.loads((made.path / "config.json").read_text()).items() if key in kept}
    config |= {"architectures": ["LLaMAForCausalLM"], "pad_token_id": -1, "max_sequence_length": 2048}
    shutil.move(made.path / "generation_config.json", "unused.json")
    (made.path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert logit_error(run("llama_v2_cpu_fp32", made.path), made.model) < 1e-4
    assert decoding.genai_tokens("out", [5, 6], 3)
