"""The chat that a candidate must answer, and what a night's results say."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from olive_ext.errors import OliveExtError
from olive_ext.nightly import chatting, judging, results, task
from olive_ext.nightly.chatting import Reach, try_chat
from olive_ext.nightly.jobs import Job, Retention, Tolerance
from olive_ext.nightly.night import run_night
from olive_ext.nightly.store import JobFolder
from olive_ext.runtime import Model
from olive_ext.runtime.model import Chat
from support.workflows import command, saved

RELEASE = Path(__file__).parents[1] / "data/0.2"
LENIENT = {"tokens": 64, "tolerance": dict.fromkeys(("size", "kl", "memory", "speed"), 10)}


@pytest.mark.slow
def test_a_lost_template_is_a_regression_and_the_last_chatting_model_stays(own_llama):
    """The accepted model is 0.2's, whose record says nothing of chatting. DirectML's models chat on the CPU."""
    shutil.copytree(RELEASE / "jobs", "nightly/jobs")
    job = {"name": "it", "model": "checkpoint", "workflow": "llama_v2_dml"}
    saved({"jobs": [job], "retention": {"models": 0}, **LENIENT}, "jobs.json")
    folder, template = JobFolder(Path("nightly"), "it"), own_llama.path / "chat_template.jinja"
    template.rename("template")

    def night(*options):
        done = command("olive-ext", "nightly", "jobs.json", *options)
        return done.returncode, Path("nightly/summary.md").read_text("utf-8").replace("\\", "")

    code, row = night()
    assert code == 1 and "chat no longer works" in row and "has no chat template" in row
    assert "Still accepted: 4-bit, blocks of 32 to 128 from the run 20270104T131150Z_2291ec (size 65 KiB" in row
    code, row = night("--accept")
    assert code == 0 and "last_chatting" in row and not list(folder.path.glob("runs/*/model"))
    assert "".join(Chat(Model(folder.last_chatting), max_tokens=8).send("Hi"))
    Path("template").rename(template)
    assert night()[0] == 0 and folder.record()["chat"] == "answer" and not folder.last_chatting.exists()


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{% for m in messages %}", "mistake in line"),
        ("{{ raise_exception('No.') }}", "refuses"),
        ("assistant:", "leaves out the user's message"),
    ],
)
def test_a_broken_template_cannot_chat(quantized, template, fault):
    shutil.copytree(quantized, "model")
    Path("model/chat_template.jinja").write_text(template)
    reach, why = try_chat(Path("model"))
    assert reach is Reach.nothing and fault in why


def test_models_too_large_to_run_here_are_judged_by_their_templates(quantized, monkeypatch):
    def too_large(*_, **__):
        raise OliveExtError("It takes 140 GiB.")

    def judged(new, old, **recorded):
        last = {"figures": {}, "machine": "m", "intact": True, **recorded}
        return task._judge(Job(workflow="w"), {"figures": {}, "machine": "m"}, last, [new, old])

    monkeypatch.setattr(chatting, "call_alone", too_large)
    mute = Path(shutil.copytree(quantized, "mute"))
    (mute / "chat_template.jinja").write_text("assistant:")
    assert judged(mute, quantized)["regressions"] and judged(quantized, quantized, chat="answer")["regressions"]
    assert not judged(mute, mute)["regressions"] and not judged(quantized, quantized)["regressions"]
    assert "140 GiB" in judged(quantized, mute)["notes"][0]


def test_the_run_of_a_damaged_accepted_model_is_spared(quantized):
    folder = JobFolder(Path(), "it")
    run = folder.new_run()
    shutil.copytree(quantized, run / "model")
    folder.promote(run, {"label": "x", "figures": {}, "fingerprint": ""})
    next(folder.accepted.glob("*.data")).write_bytes(b"spoilt")
    os.utime(run, (0, 0))
    saved({"folder": ".", "jobs": [{"name": "it", "workflow": "none"}], "retention": {"models": 0}}, "jobs.json")
    with pytest.raises(OliveExtError, match="1 failed"):
        run_night(Path("jobs.json"), None, (), None, force=False, accept=False)
    assert "Still accepted, but damaged" in Path("junit.xml").read_text() and (run / "model").is_dir()
    folder.prune(Retention())
    assert not run.exists()


@pytest.mark.parametrize("fault", ["full disk", "unknown job", "bad setting", "bad JSON"])
def test_a_night_that_cannot_start_leaves_no_results_of_another(fault, monkeypatch):
    def full(path, content):
        if path.suffix == ".md":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(content)

    folder = Path("nightly" if fault == "bad JSON" else "elsewhere")
    folder.mkdir()
    results.save_results(folder, [results.Result("w", "promoted")])
    text = json.dumps({"workflows": ["w"], "folder": folder.name, "tokens": 1 if fault == "bad setting" else 64})
    Path("jobs.json").write_text(text[:-1] if fault == "bad JSON" else text)
    if fault == "full disk":
        monkeypatch.setattr(results, "write_atomically", full)
    with pytest.raises(OliveExtError, match="No space left" if fault == "full disk" else "jobs.json"):
        run_night(Path("jobs.json"), None, ["v"] * (fault == "unknown job"), None, force=False, accept=False)
    assert not list(folder.glob("*"))


@pytest.mark.parametrize(
    ("more", "same_bytes", "why"),
    [
        ({}, True, "but it has the same bytes"),
        (
            {"retimed": [{"figures": {"tokens_per_second": n}} for n in (51, 52)]},
            False,
            "51.0 and the model before 52.0",
        ),
        ({"machine": "other"}, False, "on another machine"),
        ({"spread": {"tokens_per_second": 1.0}}, False, "within the 110%"),
    ],
)
def test_a_slower_model_that_passes_says_why(more, same_bytes, why):
    old = {"figures": {"tokens_per_second": 100, "size_bytes": 9}, "machine": "m"}
    new = old | {"figures": {"tokens_per_second": 50, "size_bytes": 9}} | more
    (excuse,) = judging.excuses(new, old, Tolerance(), same_bytes=same_bytes)
    assert excuse.startswith("tokens/s went from 100.0 to 50.0") and why in excuse


def test_a_failed_first_night_says_that_nothing_is_accepted():
    assert "No model is accepted." in results.markdown([results.Result("it", "failed", "It crashed.")]).decode()
