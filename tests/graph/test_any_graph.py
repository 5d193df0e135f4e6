"""Graphs that the builder did not make: their storage, their operators and their subgraphs."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

from olive_ext.errors import OliveExtError
from olive_ext.workflow.file import read_workflow, shipped_workflows
from support import checkpoints, decoding
from support.decoding import error, operators, session
from support.workflows import CONVERT, HALF, MERGE, OPTIMIZE, QUANTIZE, build, run

RNG = np.random.default_rng(0)
FEED = {"ids": RNG.integers(0, 50, (2, 7)), "flag": np.array(True)}
SHAPES = {"table": (50, 37), "a": (37, 70), "b": (45, 70), "bias": (45,), "c": (45, 21), "d": (45, 21)}
WEIGHTS = {name: (RNG.standard_normal(shape) / 6).astype(np.float32) for name, shape in SHAPES.items()}


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def sample_model(opset=17):
    """An embedding, a MatMul, a Gemm and an If, with odd widths and weights in every kind of place."""
    tensor = {name: numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()}
    tensor["a"] = helper.make_tensor("a", TensorProto.FLOAT, (37, 70), WEIGHTS["a"].ravel())  # in float_data
    then = [helper.make_node("MatMul", ["g", "c"], ["t"], "then")]
    otherwise = [
        helper.make_node("Constant", [], ["d"], value=tensor["d"]),
        helper.make_node("MatMul", ["g", "d"], ["e"]),
    ]
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"], "embed"),
        helper.make_node("MatMul", ["x", "a"], ["m"], "first"),
        helper.make_node("Flatten", ["m"], ["f"], axis=2),
        helper.make_node("Gemm", ["f", "b", "bias"], ["g"], "gemm", transB=1, alpha=0.5, beta=2.0),
        helper.make_node(
            "If",
            ["flag"],
            ["y"],
            then_branch=helper.make_graph(then, "then", [], [value("t", ["n", 21])], [tensor["c"]]),
            else_branch=helper.make_graph(otherwise, "else", [], [value("e", ["n", 21])]),
        ),
    ]
    inputs = [value("ids", ["b", "s"], TensorProto.INT64), value("flag", [], TensorProto.BOOL)]
    graph = helper.make_graph(
        nodes, "g", inputs, [value("y", ["n", 21])], [tensor[n] for n in ("table", "a", "b", "bias")]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def save(model, path="in/model.onnx", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return Path(path)


def difference(folder):
    onnx.checker.check_model(folder / "model.onnx")
    original, result = session(save(sample_model(), "original.onnx")), session(folder)
    feeds = [FEED | {"flag": np.array(flag)} for flag in (True, False)]
    return max(error(result.run(None, feed)[0].astype("f4"), original.run(None, feed)[0]) for feed in feeds)


@pytest.mark.parametrize("storage", ["inline", "one file", "many files", "hub links"])
def test_every_kind_of_storage(storage):
    external = {"save_as_external_data": True, "convert_attribute": True, "size_threshold": 0}
    options = {"inline": {}, "many files": external | {"all_tensors_to_one_file": False}}.get(storage, external)
    path = save(sample_model(), location="weights", **options)
    if storage == "hub links":
        if os.name == "nt":
            pytest.skip("links need a privilege")
        snapshot = Path("models--a--b/snapshots/0/onnx")
        snapshot.mkdir(parents=True)
        for file in Path("in").rename("models--a--b/blobs").iterdir():
            (snapshot / file.name).symlink_to(f"../../../blobs/{file.name}")
        path = snapshot.parent
    assert difference(build(path, OPTIMIZE)) < 1e-6
    assert difference(run("onnx_int8", path)) < 3e-2


@pytest.mark.parametrize("provider", ["CPU", "Dml"])
@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("passes", "limit"),
    [([QUANTIZE | {"bits": 8}], 3e-2), ([QUANTIZE], 0.3), ([HALF], 3e-3), ([HALF, QUANTIZE | {"bits": 8}], 3e-2)],
)
def test_products_embeddings_and_subgraphs(provider, opset, passes, limit):
    folder = build(save(sample_model(opset)), *passes, provider=provider)
    assert difference(folder) < limit
    left = {tensor.data_type for tensor in decoding.graph_of(folder).initializer if np.prod(tensor.dims) > 500}
    assert left <= ({TensorProto.FLOAT16} if passes == [HALF] else {TensorProto.UINT8})


def test_lists_of_nodes():
    path = save(sample_model())
    kept = build(path, QUANTIZE | {"nodes_to_exclude": ["gemm", "th*"]})
    assert (operators(kept)["Gemm"], operators(kept)["MatMul"], operators(kept)["MatMulNBits"]) == (1, 1, 2)
    assert [
        node.name for node in decoding.nodes(build(path, QUANTIZE | {"nodes_to_include": ["then"]}), "MatMulNBits")
    ] == ["then"]
    folder = build(path, HALF | {"opt_level": 0, "force_fp32_ops": ["Gemm"], "force_fp32_nodes": ["then"]})
    types = {tuple(tensor.dims): tensor.data_type for tensor in decoding.graph_of(folder).initializer}
    assert (types[45, 70], types[37, 70]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert difference(folder) < 3e-3


def test_int32_inputs():
    folder = build(save(sample_model()), OPTIMIZE | {"input_int32": True})
    (found,) = session(folder).run(None, FEED | {"ids": FEED["ids"].astype(np.int32)})
    assert error(found, session("in").run(None, FEED)[0]) < 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [("escape", "outside the model's folder"), ("delete", "is missing"), ("cut", "cut short"), ("pointer", "LFS")],
)
def test_bad_external_data(change, message):
    path, data = save(sample_model(), save_as_external_data=True, location="weights"), Path("in/weights")
    if change == "escape":
        data.rename("abcd")
        path.write_bytes(path.read_bytes().replace(b"weights", b"../abcd"))
    elif change == "delete":
        data.unlink()
    else:
        data.write_bytes(data.read_bytes()[:-9] if change == "cut" else b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(OliveExtError, match=message):
        build(path, QUANTIZE)


@pytest.mark.parametrize("step", [QUANTIZE, OPTIMIZE, HALF])
def test_a_weight_that_is_not_finite(step):
    model = sample_model()
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(np.full((45, 70), np.inf, "f4"), "b"))
    with pytest.raises(OliveExtError, match=r"'b'.*NaN or infinite"):
        build(save(model), step)


def test_what_directml_lacks_is_caught_at_build_time():
    model = sample_model(22)
    model.graph.node[2].input[0] = "odd"
    model.graph.node.insert(2, helper.make_node("Det", ["m"], ["odd"], "activation"))
    with pytest.raises(OliveExtError, match=r"Det does not exist \(activation\); opset 22 is above 21"):
        build(save(model), QUANTIZE, provider="Dml")


def test_one_graph_without_a_cache_cannot_be_merged():
    with pytest.raises(OliveExtError, match="one decoder without past inputs and one with"):
        build(save(sample_model()), MERGE)


def test_use_gqa_on_a_graph_with_multi_head_attention(tmp_path):
    made = checkpoints.make(tmp_path / "source", "llama", num_key_value_heads=4)
    path = build(made.path, CONVERT, OPTIMIZE | {"use_gqa": False}, output="mha") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    model.ClearField("metadata_props")
    onnx.save(model, path)
    folder = build(path, OPTIMIZE | {"use_gqa": True, "opt_level": 0})
    assert operators(folder)["GroupQueryAttention"] == 2 and decoding.logit_error(folder, made.model) < 1e-4


def test_gpt2_through_torchs_exporter(tmp_path):
    config = transformers.GPT2Config(vocab_size=320, n_embd=64, n_layer=2, n_head=4, n_positions=64)
    model = checkpoints.randomize(transformers.GPT2LMHeadModel(config))
    model.save_pretrained(tmp_path / "gpt2")
    folder = build(tmp_path / "gpt2", CONVERT)
    onnx.checker.check_model(folder / "model.onnx")
    assert decoding.logit_error(folder, model) < 1e-4
    assert decoding.weight_bytes(folder) < 4 * model.num_parameters() * 1.05
    assert os.fsencode(Path(torch.__file__).parent) not in (folder / "model.onnx").read_bytes()
    assert decoding.logit_error(build(folder, HALF, QUANTIZE | {"bits": 8}, output="small"), model) < 0.1


def test_bert_through_torchs_exporter(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = checkpoints.randomize(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=320, **sizes)))
    model.save_pretrained(tmp_path / "bert")
    ids = decoding.tokens(batch=3)
    feed = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9], [14]]) * 1, "token_type_ids": ids % 2}
    feed = {name: array.astype(np.int64) for name, array in feed.items()}
    expected = model(**{name: torch.from_numpy(array) for name, array in feed.items()}).logits.detach().numpy()
    folder = build(tmp_path / "bert", CONVERT, OPTIMIZE)
    assert error(session(folder).run(None, feed)[0], expected) < 1e-4
    assert error(session(build(folder, HALF, output="half")).run(None, feed)[0].astype("f4"), expected) < 2e-2


def one_graph(nodes, x_shape, weights=(), opset=20):
    tensors = [numpy_helper.from_array(array, name) for name, array in dict(weights).items()]
    graph = helper.make_graph(nodes, "g", [value("x", x_shape)], [value("y", None)], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return save(onnx.shape_inference.infer_shapes(model))


@pytest.mark.parametrize("x_shape", [(48,), (5, 48), (2, 5, 48), (2, 3, 1, 5, 48)])
@pytest.mark.parametrize(("w_shape", "perm"), [((1, 48, 20), None), ((1, 1, 20, 48), (1, 0, 3, 2))])
def test_a_weight_with_leading_axes_of_one(x_shape, w_shape, perm):
    x, weight = (RNG.standard_normal(shape).astype("f4") for shape in (x_shape, w_shape))
    nodes = [helper.make_node("Transpose", ["w"], ["t"], perm=perm)] if perm else []
    nodes.append(helper.make_node("MatMul", ["x", "t" if perm else "w"], ["y"]))
    folder = build(one_graph(nodes, x_shape, {"w": weight}), QUANTIZE | {"bits": 8})
    (found,), expected = session(folder).run(None, {"x": x}), x @ weight.transpose(perm or range(weight.ndim))
    assert operators(folder)["MatMulNBits"] == 1 and found.shape == expected.shape
    assert error(found, expected) < 3e-2


def test_a_stack_of_matrices_is_named():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"], "experts")]
    with pytest.raises(OliveExtError, match=r"no stack of matrices.*experts"):
        build(one_graph(nodes, (2, 5, 48), {"w": np.ones((2, 48, 20), "f4")}), QUANTIZE)


@pytest.mark.parametrize(
    ("operator", "attributes"), [("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("Mish", {}), ("HardSwish", {})]
)
def test_activations_that_directml_lacks(operator, attributes):
    source = one_graph([helper.make_node(operator, ["x"], ["y"], **attributes)], (1, 200))
    folder = build(source, OPTIMIZE | {"only_onnxruntime": True, "opt_level": 0}, provider="Dml")
    assert (operator, "") not in {(node.op_type, node.domain) for node in decoding.nodes(folder)}
    x = np.linspace(-6, 6, 200, dtype="f4")[None]
    expected = getattr(torch.nn.functional, operator.lower())(torch.from_numpy(x), **attributes).numpy()
    np.testing.assert_allclose(session(folder).run(None, {"x": x})[0], expected, atol=1e-5)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A checkpoint, and what transformers gives for a padded batch."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=320, **sizes)
    model, folder = (
        checkpoints.randomize(transformers.BertForSequenceClassification(config)),
        tmp_path_factory.mktemp("b"),
    )
    model.save_pretrained(folder)
    ids = decoding.tokens()
    feed = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9]]).astype("i8"), "token_type_ids": ids % 2}
    return folder, feed, model(**{name: torch.from_numpy(a) for name, a in feed.items()}).logits.detach().numpy()


def test_bert_at_opset_20_for_directml(classifier):
    source, feed, expected = classifier
    optimize = HALF | {"model_type": "bert", "opt_level": 0, "optimization_options": {"enable_bias_gelu": False}}
    folder = build(source, CONVERT | {"target_opset": 20}, optimize, provider="Dml")
    assert error(session(folder).run(None, feed)[0].astype("f4"), expected) < 2e-2


@pytest.mark.slow
def test_an_encoder_is_told_the_workflow_that_fits(classifier):
    source, feed, expected = classifier
    with pytest.raises(OliveExtError, match="encoder such as BERT, run encoder_int8"):
        run("llama_v2_cpu", source)
    export = build(source, CONVERT, output="export")
    with pytest.raises(OliveExtError, match=r"encoder such as BERT.*onnx_int8") as refusal:
        build(export, QUANTIZE | {"calibration": ["gptq"]})
    assert "decoder_pair" not in str(refusal.value)
    assert error(session(run("onnx_int8", export)).run(None, feed)[0], expected) < 5e-2
    assert error(session(run("encoder_int8", source)).run(None, feed)[0], expected) < 5e-2


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"head_bits": 4}, "'head_bits' does not apply"),
        ({"embedding_bits": 8, "nodes_to_exclude": ["embed"]}, "no embedding is quantized"),
    ],
)
def test_bits_for_what_the_graph_lacks_are_noted(capsys, options, note):
    build(save(sample_model()), QUANTIZE | options)
    assert note in capsys.readouterr().out


def test_the_shipped_patterns_need_not_match():
    passes = [entry for name in shipped_workflows().values() for entry in read_workflow(name)["passes"].values()]
    choices = [choice for entry in passes for choice in (entry if isinstance(entry, list) else [entry])]
    with_patterns = [choice for choice in choices if {"block_size_by_node", "eight_bit_nodes"} & set(choice)]
    assert with_patterns
    for choice in with_patterns:
        assert difference(build(save(sample_model()), choice)) < 0.3


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (QUANTIZE | {"block_size_by_node": {"first": 64}}, "width that no longer block divides"),
        (OPTIMIZE | {"num_heads": 6, "hidden_size": 512}, "divides 512, not 6"),
        (OPTIMIZE | {"hidden_size": 512}, "needs a 'num_heads'"),
    ],
)
def test_options_that_do_not_suit_the_graph(step, message):
    with pytest.raises(OliveExtError, match=message):
        build(save(sample_model()), step)


def test_float32_cannot_be_kept_in_a_float16_graph():
    half = build(save(sample_model()), HALF, output="half")
    with pytest.raises(OliveExtError, match=r"'force_fp32_ops' has no effect.*float16 already"):
        build(half, HALF | {"force_fp32_ops": ["Gemm"]})


def test_a_config_whose_heads_do_not_divide_its_width():
    path = save(sample_model())
    transformers.T5Config(d_model=32, num_heads=3, d_kv=8).save_pretrained(path.parent)
    assert difference(build(path.parent, OPTIMIZE)) < 1e-6
