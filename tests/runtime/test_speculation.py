"""Drafts change how fast an answer comes, and nothing else."""

import json
import shutil
import sys
from collections import Counter
from itertools import islice, product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from olive_ext.errors import OliveExtError
from olive_ext.runtime import Chat, Model
from olive_ext.runtime.lookup import Lookup
from support import checkpoints
from support.decoding import torch_tokens, without_end
from support.families import CASES
from support.gpu import FLOAT16, GPU, INT4, needs_gpu
from support.providers import LIMIT, assert_drafts_verify
from support.workflows import CONVERT, OPTIMIZE, build, command, run

FEW = {"allowed_ids": [5, 6], "end_ids": []}
"""With so few tokens to choose from, a random model repeats itself."""


def made(case, **more):
    if case == "gemma4" and not checkpoints.has_runtime("1.31"):
        pytest.skip("this ONNX Runtime has no shared caches")
    return checkpoints.make("source", CASES[case][0], **CASES[case][1] | more)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


@pytest.mark.parametrize(
    "case", ["llama-full-heads-tied", "llama-narrow-heads", "mistral", "gemma2", "olmo2", "gemma4"]
)
def test_a_draft_gets_the_logits_of_single_steps(case):
    assert_drafts_verify(run("llama_v2_cpu_fp32", made(case).path), "cpu", 1e-4)


def test_stages_all_logits_and_quantized_builds_verify(long_llama, exact, quantized):
    split = {"type": "StreamingSplitModel", "budgets": ["1GiB", "1GiB"]}
    assert_drafts_verify(build(long_llama.path, CONVERT, OPTIMIZE, split), "cpu", 1e-4)
    assert_drafts_verify(build(long_llama.path, CONVERT | {"all_logits": True}, OPTIMIZE, output="all"), "cpu", 1e-4)
    assert_drafts_verify(quantized, "cpu", LIMIT)
    assert_drafts_verify(build(exact, {"type": "StreamingQuantization"}, output="again"), "cpu", LIMIT)
    assert_drafts_verify(run("llama_v2_cuda", long_llama.path, "cuda"), "cpu", LIMIT)


def test_other_runtimes_see_no_new_input(exact):
    session = onnxruntime.InferenceSession(exact / "model.onnx")
    assert session.get_overridable_initializers() == [] and session.get_outputs()[0].shape[1] == 1
    names = {value.name for value in onnx.load(exact / "model.onnx", load_external_data=False).graph.input}
    assert {name for name in names if not name.startswith("past")} == {"input_ids", "attention_mask"}


@pytest.mark.parametrize("drafts", [False, True], ids=["looked up", "from a model"])
def test_greedy_float32_tokens_are_those_of_transformers(long_llama, exact, quantized, drafts):
    model, answers = Model(exact, threads=1, draft=quantized if drafts else None), []
    for length in (1, 126, 250):
        answers.append(model.generate(prompt := prompt_of(length, length), max_tokens=120))
        assert without_end(answers[-1].tokens) == torch_tokens(long_llama.model, prompt, 120)
    assert sum(one.drafted_tokens for one in answers) > sum(one.accepted_tokens for one in answers) > 40


def test_sampling_keeps_its_distribution(long_llama, exact):
    """The prompt has a draft ready for either first token. 8 outcomes pass 24.3 by chance once in a thousand."""
    start, runs = prompt_of(16), 1000
    prompt, model = [*start, 5, 5, 6, *start, 6, 5, 5, *start], Model(exact, threads=1)
    answers = [model.generate(prompt, max_tokens=4, temperature=0.5, seed=seed, **FEW) for seed in range(runs)]
    counts, spread = Counter(tuple(one.tokens[:3]) for one in answers), 0
    for outcome in product((5, 6), repeat=3):
        logits = long_llama.model(torch.tensor([[*prompt, *outcome]])).logits[0, -4:-1, 5:7].detach()
        expected = runs * (logits / 0.5).softmax(-1)[range(3), [token - 5 for token in outcome]].prod().item()
        spread += (counts[outcome] - expected) ** 2 / expected
    assert spread < 24.3 and all(one.drafted_tokens for one in answers)
    assert 0 < sum(one.accepted_tokens for one in answers) < sum(one.drafted_tokens for one in answers)


def test_a_seed_and_penalties_give_the_tokens_of_plain_decoding(exact):
    options = {"max_tokens": 200, "temperature": 0.5, "seed": 1, "frequency_penalty": 0.01, "logit_bias": {5: 3}} | FEW
    plain, fast = (Model(exact, threads=1, speculation=on).generate([9], **options) for on in (False, True))
    assert plain.tokens == fast.tokens and plain.drafted_tokens == 0 and fast.accepted_tokens > 20


def assert_same_in_any_batch(models, count):
    random, common = np.random.default_rng(0), prompt_of(140)
    schema = {"type": "array", "items": {"const": "ab"}, "minItems": 9, "maxItems": 12}
    kinds = [FEW, {"json_schema": schema}, {"json_schema": schema, "temperature": 1}, {"end_ids": []}]
    kinds += [FEW | {"logit_bias": {5: 9}, "stop_words": [models[0].tokenizer.decode([5] * 29)]}]
    jobs = [
        {
            "prompt": common[: 140 * (seed % 2)] + prompt_of(random.integers(1, 60), seed),
            "log_probs": True,
            "seed": seed,
        }
        | {"max_tokens": int(random.integers(30, 90)), **kinds[seed % 5]}
        for seed in range(count)
    ]
    alone, started = [], []
    for job in jobs:
        models[0].scheduler.cache.forget()
        alone.append(models[0].generate(**job))
    for job in jobs:
        started.append(models[1].stream(**job))
        for _ in range(random.integers(0, 9)):
            models[1].scheduler.advance()
    started[-2].cancel()
    while models[1].scheduler.advance():
        pass
    del started[-2], alone[-2]
    for one, expected in zip(started, alone, strict=True):
        assert (one.text, one.log_probs, one.drafted_tokens) == (
            expected.text,
            expected.log_probs,
            expected.drafted_tokens,
        )
    assert models[1].max_batch == 5 and "stop" in {one.finish_reason for one in started}
    assert sum(one.accepted_tokens > 0 for one in started) >= count // 3


@pytest.mark.parametrize("drafts", [False, True], ids=["looked up", "from a model"])
def test_an_answer_is_the_same_in_any_batch(exact, quantized, drafts):
    folder, draft = (exact, quantized) if drafts else (quantized, None)
    assert_same_in_any_batch([Model(folder, max_batch=5, threads=1, draft=draft) for _ in range(2)], 30)


@needs_gpu
def test_a_gpu_speculates(long_llama):
    small, large = run(INT4, long_llama.path, "small"), run(FLOAT16, long_llama.path, "large")
    assert_drafts_verify(small, GPU.kind, LIMIT)
    assert_drafts_verify(run(INT4, made("gemma2").path, "uncaptured"), GPU.kind, LIMIT)
    models = [Model(large, provider=GPU.kind, max_batch=5, draft=small) for _ in range(2)]
    assert_same_in_any_batch(models, 7)


def test_no_draft_passes_the_switch_of_longrope():
    folder, options = run("llama_v2_cpu_fp32", made("phi3-longrope").path), {"max_tokens": 50, "logit_bias": {5: 99}}
    plain, fast = (Model(folder, speculation=on).generate([5] * 9, log_probs=True, **options) for on in (False, True))
    np.testing.assert_allclose(fast.log_probs, plain.log_probs, atol=1e-4)
    assert 0 < fast.accepted_tokens < Model(folder).folder.spec.rope_limit


def test_a_chat_goes_on_after_drafts(exact, quantized):
    answers = []
    for settings in ({"speculation": False}, {"draft": quantized}):
        chat = Chat(Model(exact, threads=1, **settings), max_tokens=60)
        answers.append(["".join(chat.send(text)) for text in ("word " * 40, "more", "again")])
    assert answers[0] == answers[1] and chat.last.reused_tokens and chat.last.accepted_tokens


@pytest.mark.parametrize("seed", range(10))
def test_a_copy_is_followed_past_a_changed_name_an_insertion_and_a_gap(seed):
    text = (np.random.default_rng(seed).permutation(200) + 55_200).tolist()  # as characters, some are surrogates
    text[20::20] = [7] * 9
    copy = [8 if token == 7 else token for token in (*text[:90], 1, 2, *text[90:150], *text[153:])]
    lookup, missed = Lookup(text), []
    for end in range(1, len(copy)):
        lookup.follow(text + copy[:end])
        missed += [end] * ([token for token, _ in islice(lookup.guesses(), 1)] != [copy[end]])
    assert missed == [20, 90, 91, 92, 152, 153]


def test_drafts_that_cannot_work_are_refused_or_passed_over(exact, quantized, long_llama):
    other = Path(shutil.copytree(long_llama.path, "other"))
    tokenizer = json.loads((other / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    growing = build(long_llama.path, CONVERT, output="growing")
    for settings, message in (
        ({"draft": run("llama_v2_cpu_fp32", other)}, "another vocabulary"),
        ({"draft": growing}, "cannot take tokens back"),
        ({"draft": "nowhere"}, "no folder 'nowhere'"),
        ({"draft": quantized, "speculation": False}, "turned off"),
    ):
        with pytest.raises(OliveExtError, match=message):
            Model(exact, **settings)
    model = Model(growing, draft=quantized)
    assert "cannot verify drafts" in model.passed_over[0]
    assert model.generate([5] * 20, max_tokens=9, **FEW).drafted_tokens == 0


def test_the_command_takes_a_draft_or_none(exact, quantized):
    asked = "olive-ext", "generate", exact, "--token-ids", "5,6", "--max-tokens", 99, "--threads", 1, "--json"
    plain, fast = (json.loads(command(*asked, *more).stdout) for more in (["--no-speculation"], ["--draft", quantized]))
    assert plain["tokens"] == fast["tokens"] and plain["drafted_tokens"] == 0 < fast["accepted_tokens"]


def test_a_folder_with_an_odd_name_verifies_and_one_of_links_answers(exact):
    """The graph is loaded from memory, so ONNX Runtime is told where its weights are. The Hub's cache is of links."""
    folder, blobs = Path(shutil.copytree(exact, "模型 é")), Path("blobs")
    assert_drafts_verify(folder, "cpu", 1e-4)
    if sys.platform != "win32":
        blobs.mkdir()
        for number, path in enumerate(list(folder.iterdir())):
            path.symlink_to(".." / path.rename(blobs / str(number)))
        assert Model(folder).generate([5], max_tokens=9).tokens == Model(exact).generate([5], max_tokens=9).tokens
