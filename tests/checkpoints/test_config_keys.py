"""Each key of a config is honoured, refused by name, or ignored as transformers ignores it."""

import pytest

from olive_ext.checkpoints.describe import describe
from olive_ext.errors import OliveExtError
from olive_ext.transforms.source import Source
from support import checkpoints
from support.decoding import logit_error
from support.families import DENSE_GRANITE, GEMMA, TRAINED, rope
from support.workflows import CONVERT, build, document, run

YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}


@pytest.mark.parametrize(
    ("model_type", "settings", "edits"),
    [
        ("llama", {}, {"is_causal": True, "rope_interleaved": True, "trained_on": "poems", "sliding_window": 64}),
        ("mistral", {"sliding_window": 5}, {"use_sliding_window": False, "attention_bias": True, "mlp_bias": True}),
        (
            "qwen3",
            rope("yarn", factor=4.0, **TRAINED),
            {"rope_scaling": YARN | {"attn_factor": 0.87}, "mlp_bias": True},
        ),
        ("qwen2", {}, {"rope_scaling": YARN | {"truncate": None, "low_freq_factor": 2.0}}),
        ("gemma3_text", GEMMA, {"attn_logit_softcapping": 1.0, "use_sliding_window": False}),
        ("granitemoehybrid", DENSE_GRANITE, {"position_embedding_type": "nope"}),
    ],
)
def test_keys_mean_what_they_mean_to_transformers(tmp_path, model_type, settings, edits):
    made = checkpoints.make(tmp_path / "source", model_type, **settings)
    made.edit_config(drop=["rope_parameters"] if "rope_scaling" in edits else [], **edits)
    assert logit_error(run("llama_v2_cpu_fp32", made.path), made.reload().model) < 1e-4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("is_causal", None),
        ("use_bidirectional_attention", True),
        ("attention_chunk_size", 8),
        ("per_layer_config", {"0": {"hidden_act": "relu"}}),
        ("transformers_weights", "other.safetensors"),
        ("vocab_size", "320"),
        ("eos_token_id", "2"),
        ("architectures", "LlamaForCausalLM"),
        ("tie_word_embeddings", "false"),
    ],
)
def test_keys_that_are_refused_by_name(own_llama, key, value):
    own_llama.edit_config(**{key: value})
    with pytest.raises(OliveExtError, match=key):
        build(own_llama.path, CONVERT)


@pytest.mark.parametrize("value", [True, False, 0, ""])
def test_a_models_own_code_may_need_an_unknown_key(value):
    config = {"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}, "normalizes": value}
    with pytest.raises(OliveExtError, match=r"normalizes.*ignore_config_keys"):
        describe(config, "It")
    assert describe(config, "It", ["normalizes"]) == describe({"model_type": "llama"}, "It")


def test_a_record_has_no_token():
    load = {"token": "secret", "revision": "v2", "extra_args": {"token": "secret"}}
    record = Source.of({"type": "HfModel", "model_path": "/models/a", "load_kwargs": load}).to_record()
    assert record["config"] == {"model_path": "/models/a", "load_kwargs": {"revision": "v2", "extra_args": {}}}


def test_load_kwargs(llama):
    def build_with(**load):
        model = {"type": "HfModel", "model_path": str(llama.path.parent), "load_kwargs": load}
        return run(document(CONVERT, input_model=model))

    folder = build_with(subfolder=llama.path.name, attn_implementation="eager", load_in_8bit=False)
    assert logit_error(folder, llama.model) < 1e-4
    for load, message in [({"is_causal": False}, "honour.*is_causal"), ({"subfolder": "absent"}, "no subfolder")]:
        with pytest.raises(OliveExtError, match=message):
            build_with(**load)
