"""Evaluation in parts, against whole-model runs through transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from olive_ext.errors import OliveExtError
from olive_ext.layerwise import quality, texts
from olive_ext.transforms.source import source_at
from olive_ext.workflow.cache import Cache
from olive_ext.workflow.evaluation import evaluate
from support import checkpoints, decoding
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, command, document, last_footprint, run

EVERY = CONVERT | {"all_logits": True}


def measured(folder, reference, text=None, tokens=512):
    sources = (path and source_at(str(path), prefer_checkpoint=True) for path in (folder, reference))
    return evaluate(*sources, text, tokens, Cache(Path("cache"))).figures


@pytest.mark.parametrize(
    ("model_type", "settings", "provider", "optimize"),
    [
        ("llama", {"tie_word_embeddings": True}, "CPU", OPTIMIZE),
        ("gemma2", {"head_dim": 16, "sliding_window": 9}, "Dml", HALF),
    ],
)
def test_figures_agree_with_whole_models(tmp_path, monkeypatch, model_type, settings, provider, optimize):
    monkeypatch.setattr(quality, "_PART_BYTES", 1)  # a cut after every rank
    made = checkpoints.make(tmp_path / "source", model_type, **settings)
    figures = measured(build(made.path, CONVERT, optimize, QUANTIZE, provider=provider), made.path)

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(made.path)
    ids = np.array(tokenizer(texts.EVALUATION_TEXT.read_text("utf-8")).input_ids[:512]).reshape(8, 64)
    whole = build(made.path, EVERY, optimize, QUANTIZE, provider=provider, output="whole")
    ours = np.concatenate([decoding.Stepper(whole, 1).step(row[None]) for row in ids])
    ours = torch.from_numpy(ours)[:, 32:-1].log_softmax(-1)
    true = made.model(torch.from_numpy(ids)).logits.detach()[:, 32:-1].log_softmax(-1)
    targets = torch.from_numpy(ids[:, 33:, None])
    assert figures["kl"].value == pytest.approx((true.exp() * (true - ours)).sum(-1).mean().item(), rel=0.02)
    assert figures["perplexity"].value == pytest.approx((-ours.gather(2, targets).mean()).exp().item(), rel=2e-3)
    assert figures["reference_perplexity"].value == pytest.approx((-true.gather(2, targets).mean()).exp().item(), 1e-4)
    assert figures["top_agreement"].value == pytest.approx(
        (ours.argmax(-1) == true.argmax(-1)).float().mean().item(), abs=0.02
    )
    assert 0 < figures["kl"].error < figures["kl"].value / 3


def test_the_command(llama):
    folder = run("llama_v2_cpu_fp32", llama.path)
    figures = json.loads(command("olive-ext", "evaluate", folder, "--reference", llama.path, "--json").stdout)
    assert abs(figures["kl"]["value"]) < 1e-6 and figures["top_agreement"]["value"] > 0.999
    alone = command("olive-ext", "evaluate", folder).stdout
    assert "perplexity" in alone and "KL" not in alone


def test_the_evaluator_runs_the_reference_once_and_enforces_goals(llama, monkeypatch):
    labels, real = [], quality.predictions
    monkeypatch.setattr(quality, "predictions", lambda *given: labels.append(given[-1]) or real(*given))
    evaluator = {"type": "StreamingQualityEvaluator", "tokens": 256}
    search = {"execution_order": "joint", "sampler": "sequential"}
    folder = run(
        document(CONVERT, QUANTIZE | {"bits": [4, 8]}, evaluator=evaluator, search_strategy=search), llama.path
    )
    assert labels == ["Running the reference", "Running the model", "Running the model"]
    scores = [node["metrics"]["value"]["quality-kl"]["value"] for node in last_footprint().values() if node["metrics"]]
    assert min(scores) == pytest.approx(measured(folder, llama.path, tokens=256)["kl"].value) and len(scores) == 2

    goal = {"name": "kl", "priority": 1, "goal": {"type": "threshold", "value": min(scores) / 2}}
    evaluator["metrics"] = [{"name": "quality", "sub_types": [goal]}]
    with pytest.raises(OliveExtError, match="No model meets the workflow's goals"):
        run(document(CONVERT, QUANTIZE, evaluators={"q": evaluator}, evaluator="q"), llama.path, "missed")
    assert not Path("missed").exists()


def test_the_shipped_texts_share_no_passage():
    first, second = (set(texts.passages(p.read_text("utf-8"))) for p in (texts.CALIBRATION_TEXT, texts.EVALUATION_TEXT))
    assert first and second and not first & second


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_as_people_save_them(encoding):
    Path("a.txt").write_bytes("één\r\ntwee".encode(encoding))
    records = ['"één"', "", '{"text": "twee"}', '{"messages": [{"role": "user", "content": "drie"}]}']
    Path("a.jsonl").write_bytes("\r\n".join(records).encode(encoding))
    assert texts.read_text(Path("a.txt"), 99) == "één\ntwee"
    assert texts.read_text(Path("a.jsonl"), 99) == "één\n\ntwee\n\nUser: drie\n\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"short", "at least 64 are needed"),
        ("a.txt", b"caf\xe9 " * 99, "Save it as UTF-8"),
        ("a.jsonl", b'"fine"\n{broken', "Line 2 of a.jsonl"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": null}]}', "without a 'role' and a 'content'"),
        ("a.jsonl", b'{"prompt": "x"}', "a 'text' or a list of 'messages'"),
    ],
)
def test_bad_texts(llama, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(OliveExtError, match=message):
        measured(build(llama.path, CONVERT), None, Path(name))
