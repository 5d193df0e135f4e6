"""Schemas, scores, filters and defaults, and what each token costs."""

import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
import transformers

from olive_ext.errors import OliveExtError
from olive_ext.runtime import Model, scheduler
from olive_ext.runtime.detokenizer import Detokenizer
from olive_ext.runtime.sampling import shares
from support.scripting import TOOLS, WEATHER, babble

PROMPT = np.random.default_rng(0).integers(3, 300, 150).tolist()
SHORT = {"type": "string", "maxLength": 5}
SCHEMAS = [
    WEATHER,
    {"enum": ["模型", None, 3, {"a": [1]}]},
    {"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 2, "maxItems": 3, "$defs": {"a": WEATHER}},
    {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
    {
        "allOf": [{"properties": {name: SHORT}, "required": [name]} for name in "ab"],
        "type": "object",
        "maxProperties": 2,
    },
    {"type": "string", "pattern": "^[a-c]{2}/[0-9]$", "format": "a remark"},
    {"type": "integer", "minimum": 10, "maximum": 9999},
]


@pytest.fixture(scope="module")
def model(exact):
    return Model(exact, threads=1, max_batch=4)


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_an_answer_that_finishes_fits_its_schema(model, schema):
    awkward = {"stop_words": ['"', "1"], "stop_ids": list(range(3, 100)), "end_ids": [], "min_tokens": 3}
    for seed in range(8):
        found = babble(model.prepare("a", json_schema=schema, raw=seed > 4, **(awkward if seed % 2 else {})), seed)
        assert found.finish_reason == "end"
        jsonschema.validate(json.loads(found.text), schema)


def test_other_forms(model):
    assert model.generate("a", choices=["é b", "c"]).text in ("é b", "c")
    assert model.generate("a", regex=r"\d{3}/x").text[3:] == "/x"
    assert model.generate("a", grammar='root ::= "yes" | "no"').text in ("yes", "no")
    assert set(model.generate("a", allowed_ids=[7, 9], max_tokens=9, temperature=9).tokens) <= {7, 9}


def test_constrained_and_scored_answers_are_the_same_in_a_batch(model):
    jobs = [{"json_schema": WEATHER}, {"tools": TOOLS[1:], "tool_choice": "now"}, {"prompt_log_probs": True}, {}] * 2
    jobs = [job | {"seed": n, "temperature": 1, "max_tokens": 40, "log_probs": True} for n, job in enumerate(jobs)]
    alone = [model.generate("fox " * 9, **job) for job in jobs]
    for expected, found in zip(alone, [model.stream("fox " * 9, **job) for job in jobs], strict=True):
        assert (found.wait().log_probs, found.prompt_log_probs) == (expected.log_probs, expected.prompt_log_probs)


def test_a_long_chain_of_references_does_not_end_the_process(model):
    chain = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(4900)} | {"4900": {"const": 7}}
    assert model.generate("a", json_schema={"$ref": "#/$defs/0", "$defs": chain}).text == "7"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be held"),
        ({"json_schema": {"type": "objet"}}, "objet"),
        ({"json_schema": nested(70)}, "64 levels"),
        ({"json_schema": {"enum": ["a" * 99] * 3000}}, "256 KiB"),
        ({"json_schema": {"anyOf": [{}] * 5000}}, "5000 parts"),
        ({"json_schema": {}, "regex": "a"}, "one form"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"tools": [{"name": f"a{n}"} for n in range(513)]}, "512"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS, "tool_choice": "other"}, "no tool 'other'"),
        ({"tools": TOOLS, "raw": True}, "needs a chat template"),
        ({"template_args": {"messages": []}}, "taken"),
        ({"continue_final_message": True}, "assistant"),
        ({"max_tokens": 0}, "scored"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(OliveExtError, match=message):
        model.prepare("a", **options)


@pytest.mark.parametrize("genai", [False, True])
def test_scores_equal_transformers(long_llama, exact, genai):
    model = Model(exact, genai=genai, threads=1)
    model.generate(PROMPT, max_tokens=1)  # which must not be reused
    found = model.generate(PROMPT, max_tokens=3, prompt_log_probs=True, top_log_probs=5)
    expected = long_llama.model(torch.tensor([found.sequence])).logits[0, :-1].detach().log_softmax(-1)
    scores = found.prompt_scores + found.scores
    assert [one.token for one in scores] == found.sequence[1:]
    np.testing.assert_allclose(
        found.prompt_log_probs + found.log_probs, expected[range(152), found.sequence[1:]], atol=1e-3
    )
    np.testing.assert_allclose([one.top_log_probs for one in scores], expected.topk(5).values, atol=1e-3)
    only = model.generate(PROMPT, max_tokens=0, prompt_log_probs=True)
    assert (only.prompt_log_probs, only.tokens) == (pytest.approx(found.prompt_log_probs, abs=1e-4), [])


def test_min_p_and_typical_p_equal_transformers():
    for seed in range(30):
        random = np.random.default_rng(seed)
        logits, least, typical = (
            (3 * random.normal(size=(1, 200))).astype(np.float32),
            *random.uniform((0, 0.2), (0.2, 1)),
        )
        steps = [transformers.TemperatureLogitsWarper(1.5), transformers.TopPLogitsWarper(0.95)]
        steps += [transformers.MinPLogitsWarper(least), transformers.TypicalLogitsWarper(typical)]
        found = shares(logits[0].copy(), 1.5, 0, 0.95, least, typical)
        expected = transformers.LogitsProcessorList(steps)(None, torch.tensor(logits)).softmax(-1)[0]
        np.testing.assert_allclose(found / found.sum(), expected, atol=1e-5)


def test_the_models_own_sampling_fills_what_is_left_out(exact, model):
    def answers(config, **given):
        Path("own/generation_config.json").write_text(json.dumps(config))
        return Model("own", threads=1, max_batch=4).generate([5], max_tokens=20, seed=1, **given).tokens

    def plain(**given):
        return model.generate([5], max_tokens=20, seed=1, **given).tokens

    shutil.copytree(exact, "own")
    own = {"temperature": 3, "top_k": 9, "repetition_penalty": 1.5}
    assert answers(own | {"do_sample": True}) == plain(**own) != plain()
    assert answers(own, top_k=0) == plain(**own | {"top_k": 0})
    assert answers(own, model_defaults=False) == answers({"do_sample": False, "temperature": 3}) == plain()
    assert answers({"do_sample": False}, top_k=9) == plain(top_k=9)
    with pytest.raises(OliveExtError, match=r"generation_config\.json.*'top_p'"):
        answers({"top_p": 7})


def test_tokens_without_text_cost_the_same_however_many(model, monkeypatch):
    tokenizer, longest, real = model.tokenizer, [], model.tokenizer.decode
    parts = [token for token in range(tokenizer.size) if tokenizer.bytes_of(token) in (b"\xf0", b"\x9f", b"\x80")]
    monkeypatch.setattr(tokenizer, "decode", lambda tokens: longest.append(len(tokens)) or real(tokens))
    for seed, kinds in enumerate(([0], [319], parts[:1], parts, [0, *parts])):
        tokens = [*np.random.default_rng(seed).choice(kinds, 300).tolist(), *tokenizer.encode("模a")]
        assert "".join(map(Detokenizer(tokenizer, ()).add, tokens)) == real(tokens)
    assert max(longest) <= 32


def test_prompts_take_turns(exact, monkeypatch):
    monkeypatch.setattr(scheduler, "_PREFILL_BETWEEN_STEPS", 64)
    model, order = Model(exact, threads=1, max_batch=4), []
    model.scheduler.cache.chunk = 16
    long = model.stream(PROMPT * 4, max_tokens=1)
    model.scheduler.advance()
    while not long.finish_reason:  # short ones keep coming, and cannot starve it
        order += [model.stream(PROMPT[len(order) :][:30], max_tokens=1)]
        model.scheduler.advance()
        assert order[-1].finish_reason and len(order) < 40
    assert len(order) > 5
