"""StreamingModelBuilder, beside the passes that it is made of, transformers and GenAI."""

import json

import numpy as np
import pytest
import torch

from olive_ext.errors import OliveExtError
from olive_ext.runtime import Model
from support import checkpoints, decoding
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents, document, run

BUILDER = {"type": "StreamingModelBuilder", "precision": "int4"}


def bits_by_node(folder):
    return {node.name: decoding.attributes(node)["bits"] for node in decoding.nodes(folder, "MatMulNBits")}


@pytest.mark.parametrize(
    ("provider", "precision", "passes"),
    [
        ("CPU", "fp32", [OPTIMIZE]),
        ("CPU", "int8", [OPTIMIZE, QUANTIZE | {"bits": 8}]),
        ("CUDA", "fp16", [HALF]),
        ("Dml", "int4", [HALF, QUANTIZE]),
    ],
)
def test_it_gives_the_bytes_of_its_passes(llama, provider, precision, passes):
    whole = build(llama.path, BUILDER | {"precision": precision, "prune_lm_head": True}, provider=provider)
    assert contents(whole) == contents(build(llama.path, CONVERT, *passes, provider=provider, output="chain"))


@pytest.mark.parametrize("pruned", [False, True])
def test_hidden_states_and_logits_are_transformers(llama, pruned):
    extra = {"include_hidden_states": 1, "prune_lm_head": str(pruned).lower(), "accuracy_level": "0"}
    folder = build(llama.path, BUILDER | {"precision": "int8", "extra_options": extra})
    stepper, ids = decoding.Stepper(folder, 2), decoding.tokens()
    states, logits = stepper.session.run(["hidden_states", "logits"], stepper.feed(ids))
    expected = llama.model(torch.from_numpy(ids), output_hidden_states=True)
    assert decoding.error(states, expected.hidden_states[-1].detach().numpy()) < 0.05
    assert decoding.error(logits, expected.logits[:, -1 if pruned else 0 :].detach().numpy()) < 0.05
    assert Model(folder).generate([5, 6], max_tokens=3, temperature=0).tokens == decoding.genai_tokens(
        folder, [5, 6], 3
    )


def test_a_file_name_and_search_defaults_reach_genai(llama):
    options = {
        "precision": "fp32",
        "extra_options": {"filename": "text.onnx"},
        "search": {"max_length": 32, "top_k": 5},
    }
    folder = run(document(BUILDER | options, log_to_file=True), llama.path)  # through Olive's engine
    search = json.loads((folder / "genai_config.json").read_bytes())["search"]
    assert [path.name for path in folder.glob("*.onnx")] == ["text.onnx"]
    assert search == {"max_length": 32, "top_k": 5, "past_present_share_buffer": True}
    expected = decoding.torch_tokens(llama.model, [5, 6], 4)
    assert decoding.genai_tokens(folder, [5, 6], 4) == expected == Model(folder).generate([5, 6], max_tokens=4).tokens


def test_options_choose_what_is_quantized_and_how():
    made = checkpoints.make("source", "llama", num_hidden_layers=8)
    options = {"int4_algo_config": "k_quant_mixed", "int4_block_size": 16, "int4_op_types_to_quantize": ["MatMul"]}
    options["int4_nodes_to_exclude"] = ["/model/layers.1/attn/qkv_proj/MatMul"]
    folder = build(made.path, BUILDER | options, provider="CUDA")
    found = bits_by_node(folder)
    names = "self_attn/qkv", "mlp/down"
    wide = {f"/model/layers.{layer}/{name}_proj/MatMul" for layer in (0, 3, 6, 7) for name in names}
    assert {name for name, bits in found.items() if bits == 8} == {*wide, "/lm_head/MatMul"}
    assert len(found) == 5 * 8 + 1 - 1
    assert [t.dims for t in decoding.graph_of(folder).initializer if "embed" in t.name] == [[320, 64]]
    assert not bits_by_node(build(made.path, BUILDER | {"int4_op_types_to_quantize": ["DummyOPType"]}))


def test_the_most_sensitive_share_gets_eight_bits(own_llama):
    own_llama.edit_tensors(lambda tensors: [t.mul_(0.01) for n, t in tensors.items() if "layers.0.mlp" in n])
    folder = build(own_llama.path, BUILDER | {"quantization": {"eight_bit_share": 0.4}}, provider="CUDA")
    body = [(node.name, decoding.attributes(node)) for node in decoding.nodes(folder, "MatMulNBits")[:-1]]
    sizes, wide = np.array([(found["K"] * found["N"], found["bits"] == 8) for _, found in body]).T
    assert 0.3 < (sizes * wide).sum() / sizes.sum() < 0.45
    assert {(found["bits"], found["block_size"]) for name, found in body if "layers.0/mlp" in name} == {(4, 32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16"}, "'precision'"),
        ({"use_qdq": True}, "'use_qdq'"),
        ({"extra_options": {"exclude_embeds": "true"}}, "'exclude_embeds'"),
        ({"extra_options": {"prune_lmhead": True}}, "Did you mean 'prune_lm_head'"),
        ({"extra_options": {"filename": "../model.onnx"}}, "plain file name"),
        ({"precision": "fp32", "int4_block_size": 32}, "'int4_block_size' at the precision fp32"),
        ({"search": {"max_lenght": 9}}, "max_lenght"),
        ({"search": {"max_length": 65}}, "the model has 64"),
        ({"quantization": {"bit": 4}}, "no option 'bit'"),
    ],
)
def test_an_option_that_it_cannot_honour_is_named(llama, options, message):
    with pytest.raises(OliveExtError, match=message):
        build(llama.path, BUILDER | options)
