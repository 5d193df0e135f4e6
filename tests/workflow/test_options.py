"""An option is honoured, or refused by name."""

import pytest
from onnx import TensorProto

from olive_ext.errors import OliveExtError
from support import checkpoints, decoding
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, contents


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (QUANTIZE | {"block_size_by_node": {"*/mpl/*": 64}}, r"is no node. Did you mean '\*/mlp/\*'"),
        (QUANTIZE | {"block_size_by_node": {"*/mlp/*": 16}}, "only lengthened"),
        (QUANTIZE | {"block_size_by_node": {"*/mlp/*": 64, "*/up_proj/*": 128}}, "up_proj.*an earlier pattern"),
        (QUANTIZE | {"eight_bit_nodes": ["*layernorm*"]}, "'eight_bit_nodes' has no effect: none of its nodes"),
        (QUANTIZE | {"eight_bit_nodes": ["*/mlp/*"], "nodes_to_exclude": ["*/mlp/*"]}, "none of its nodes"),
        (QUANTIZE | {"nodes_to_include": ["*/mlp/*", "*layernorm*"]}, "'nodes_to_include' has no effect"),
        (QUANTIZE | {"calibration_data": "mine.txt"}, "'calibration_data', which has no effect"),
        (QUANTIZE | {"calibration_tokens": 99}, "'calibration_tokens', which has no effect"),
        (QUANTIZE | {"calibration_device": "cuda"}, "'calibration_device', which has no effect"),
        (QUANTIZE | {"calibration": ["awq"], "bits": 8}, "'awq' in 'calibration' has no effect"),
        (QUANTIZE | {"skip": True, "block_size": 64}, "'block_size', which has no effect"),
        (QUANTIZE | {"target_size": "1MiB", "bits": 8}, "'bits', which has no effect"),
        (QUANTIZE | {"bits": 8, "last_mlp_bits": 4}, "'last_mlp_bits', which has no effect"),
        (HALF | {"force_fp32_ops": ["Matmul"]}, "no operator. Did you mean 'MatMul'"),
        (HALF | {"force_fp32_ops": ["Softmax"]}, "'Softmax' in 'force_fp32_ops' has no effect"),
        (HALF | {"force_fp32_nodes": ["/model/layers.0/self_attn/Softmax"]}, "fused into another operator"),
        (HALF | {"keep_io_types": ["logit"]}, "no input or output. Did you mean 'logits'"),
        (HALF | {"force_fp16_inputs": {"Groupnorm": [1]}}, "Did you mean 'GroupNorm'"),
        (HALF | {"force_fp16_inputs": {"MatMul": [2]}}, "which has 2 inputs"),
        (HALF | {"force_fp16_inputs": {"Mul": [0]}, "force_fp32_ops": ["Mul"]}, "'Mul' in both"),
        (OPTIMIZE | {"force_fp16_inputs": {"MatMul": [1]}}, "'float16' is not set"),
        (OPTIMIZE | {"only_onnxruntime": True, "use_gqa": True}, "'use_gqa', which has no effect"),
        (OPTIMIZE | {"optimization_options": {"enable_gelu": "false"}}, "must be true or false"),
        (OPTIMIZE | {"optimization_options": {"attention_op_type": "PagedAttention"}}, "'attention_op_type' has no"),
        (OPTIMIZE | {"num_heads": 8}, "'num_heads' is 8, but this model's is 4"),
        (OPTIMIZE | {"model_type": "gpt"}, "Did you mean 'gpt2'"),
        (OPTIMIZE | {"external_data_name": "w", "all_tensors_to_one_file": False}, "with 'all_tensors_to_one_file'"),
        (OPTIMIZE | {"external_data_name": "w", "save_as_external_data": False}, "with 'save_as_external_data'"),
    ],
)
def test_an_option_without_effect_is_refused(llama, step, message):
    with pytest.raises(OliveExtError, match=message):
        build(llama.path, CONVERT, step)


def settings_of(folder, name, attribute):
    nodes = [node for node in decoding.nodes(folder, "MatMulNBits") if name in node.name]
    return {decoding.attributes(node)[attribute] for node in nodes}


@pytest.mark.parametrize("tied", [False, True])
def test_eight_bit_nodes_reach_the_embedding_and_the_head(tied, capsys):
    source = checkpoints.make("source", "llama", tie_word_embeddings=tied).path

    def weights(output, **options):
        folder = build(source, CONVERT, QUANTIZE | {"head_bits": 4} | options, output=output)
        return [digest for name, digest in contents(folder).items() if name.endswith(".data")]

    by_bits = weights("bits", **{"head_bits" if tied else "embedding_bits": 8})
    assert weights("named", eight_bit_nodes=["*embed_tokens*"]) == by_bits != weights("plain")
    assert weights("head", eight_bit_nodes=["/lm_head/*"]) == weights("head_bits", head_bits=8)
    if tied:
        assert weights("other", embedding_bits=8) == weights("plain")
        assert "'embedding_bits' does not apply" in capsys.readouterr().out


def test_a_pattern_bounds_the_blocks_of_an_eight_bit_tensor(llama):
    quantize = QUANTIZE | {"block_size": 16, "accuracy_level": 0}
    assert settings_of(build(llama.path, CONVERT, quantize), "lm_head", "block_size") == {64}
    folder = build(llama.path, CONVERT, quantize | {"block_size_by_node": {"/lm_head/*": 32}})
    assert settings_of(folder, "lm_head", "block_size") == {32}


def test_patterns_hold_under_a_target_size(llama):
    patterns = {"eight_bit_nodes": ["*/o_proj/*"], "block_size_by_node": {"*/gate_proj/*": 32}}
    folder = build(llama.path, CONVERT, QUANTIZE | patterns | {"target_size": "same", "calibration_tokens": 256})
    assert settings_of(folder, "o_proj", "bits") == {8}
    assert settings_of(folder, "gate_proj", "bits") == {8} or max(settings_of(folder, "gate_proj", "block_size")) <= 32


def test_a_norm_is_kept_in_float32_by_its_usual_name(llama):
    def norm_types(**options):
        folder = build(llama.path, CONVERT, HALF | {"guard_overflow": False} | options)
        weights = {node.input[2] for node in decoding.nodes(folder, "SkipSimplifiedLayerNormalization")}
        return {tensor.data_type for tensor in decoding.graph_of(folder).initializer if tensor.name in weights}

    assert norm_types() == {TensorProto.FLOAT16}
    assert norm_types(force_fp32_ops=["SimplifiedLayerNormalization"]) == {TensorProto.FLOAT}


def test_storage_options_reach_the_pass_that_writes(llama):
    named = CONVERT | {"config": {"external_data_name": "first.bin"}}
    assert (build(llama.path, named, OPTIMIZE, split="1GiB,1GiB") / "first.bin").exists()
    assert (build(llama.path, named, OPTIMIZE | {"external_data_name": "last.bin"}) / "last.bin").exists()


def test_opt_level_on_a_built_decoder_is_noted(llama, capsys):
    build(llama.path, CONVERT, OPTIMIZE | {"opt_level": 2})
    assert "'opt_level' when ONNX Runtime loads it" in capsys.readouterr().out
