"""Searches whose candidates are measured in processes of their own."""

import json
import sys
from pathlib import Path

import pytest

from olive_ext.common.isolation import Failed, call_alone
from olive_ext.errors import OliveExtError
from olive_ext.runtime import Model
from olive_ext.selection import measuring
from olive_ext.selection.reading import read_footprints
from olive_ext.transforms import conversion
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, command, contents, document, run

SEARCH = {"execution_order": "joint", "sampler": "sequential"}
EVALUATOR = {"type": "StreamingCandidateEvaluator", "tokens": 128}


def candidates():
    return {one.label: one for one in read_footprints([Path("footprints")])}


@pytest.mark.slow
def test_the_shipped_search_then_select(llama, tmp_path):
    from olive.engine.footprint import Footprint

    done = command("olive", "run", "--config", "workflows/llama_v2_search.json", "-m", llama.path, "-o", "out")
    assert done.returncode == 0, done.stderr
    found, (file,) = candidates(), Path("footprints").iterdir()
    assert len(found) == 7 and all(len(one.figures) == 8 and not one.estimates for one in found.values())
    assert found["unquantized"].figures["kl"] < 1e-6 < found["8-bit, blocks of 64"].figures["kl"] < 0.01
    assert all(one.figures["memory_bytes"] < 250 * 2**20 for one in found.values())  # far less than Olive's process
    nodes = Footprint.from_file(file).nodes.values()
    assert len(nodes) == 1 + 3 + 7 and sum(bool(node.metrics) for node in nodes) == 7
    assert tmp_path.name not in file.read_text()

    options = "--max-kl", 0.01, "--prefer", "size", "-o", "best", "--json"
    assert json.loads(command("olive-ext", "select", "footprints", *options).stdout)["pick"]["label"].startswith(
        "8-bit"
    )
    assert command("olive-ext", "cache", "prune").returncode == 0
    assert Model("best").generate("a", max_tokens=2, end_ids=[]).finish_reason == "length"
    assert json.loads(command("olive-ext", "select", "--json").stdout)["pick"]["path"] == "out"


def test_candidates_share_their_first_passes_and_still_equal_single_builds(llama, monkeypatch):
    calls, real = [], conversion.build_decoder
    monkeypatch.setattr(conversion, "build_decoder", lambda *a, **k: calls.append(1) or real(*a, **k))
    evaluator = {"type": "StreamingQualityEvaluator", "tokens": 128}
    choices = [QUANTIZE | {"block_size": size} for size in (16, 32, 64)]
    run(document(CONVERT, HALF, choices, provider="Dml", evaluator=evaluator, search_strategy=SEARCH), llama.path)
    assert len(calls) == 2  # and one of those is the reference
    built = candidates()["float16, 4-bit, blocks of 64"].copies[-1].path
    alone = contents(run(document(CONVERT, HALF, choices[2], provider="Dml"), llama.path, "alone"))
    assert contents(built) == alone


def test_a_crash_and_a_misfit_are_recorded_and_the_rest_go_on(llama, monkeypatch):
    real, crashed = measuring.call_alone, []

    def crash_once(target, *arguments, **options):
        if not crashed:
            crashed.append(target)
            return real("os:abort", **options)
        return real(target, *arguments, **options)

    monkeypatch.setattr(measuring, "call_alone", crash_once)
    choices = [QUANTIZE | {"target_size": "1KiB"}, QUANTIZE | {"bits": 8}, QUANTIZE]
    run(document(CONVERT, OPTIMIZE, choices, evaluator=EVALUATOR, search_strategy=SEARCH), llama.path)
    misfit, crash, sound = candidates().values()
    assert "cannot be met" in misfit.failure and "crashed" in crash.failure and sound.failure is None
    assert Path(sound.copies[0].path) == Path("out")


def test_what_cannot_be_measured_is_absent_and_meets_no_goal(llama):
    goals = [{"name": "kl", "priority": 1}, {"name": "tokens_per_second", "goal": {"type": "threshold", "value": 0}}]
    evaluator = EVALUATOR | {"metrics": [{"name": "mine", "sub_types": goals}]}
    with pytest.raises(OliveExtError, match=r"No model meets.*has no tokens_per_second"):
        run(document(CONVERT, HALF, provider="CUDA", evaluator=evaluator), llama.path)
    (only,) = candidates().values()
    assert "CUDA" in only.record["absent"]["tokens_per_second"] and "tokens_per_second" not in only.figures
    assert only.estimates == ["memory_bytes"] and not only.meets_goals and not Path("out").exists()


def test_a_goal_without_a_priority_and_a_relative_one_are_enforced(llama):
    goal = {"type": "max-degradation", "value": 0.001}
    measures = [{"name": "perplexity", "priority": 1}, {"name": "kl", "goal": goal}]
    evaluator = {"type": "StreamingQualityEvaluator", "tokens": 128, "metrics": [{"name": "q", "sub_types": measures}]}
    choices = [QUANTIZE, QUANTIZE | {"skip": True}]
    run(document(CONVERT, choices, evaluator=evaluator, search_strategy=SEARCH), llama.path)
    assert {label: one.meets_goals for label, one in candidates().items()} == {
        "4-bit, blocks of 32": False,
        "unquantized": True,
    }


def test_a_call_alone_is_stopped_with_its_children():
    beat = "import time, pathlib\nwhile True:\n    pathlib.Path('alive').touch()\n    time.sleep(0.01)"
    with pytest.raises(Failed, match="time limit of 4 s"):
        call_alone("subprocess:call", [sys.executable, "-c", beat], timeout=4)
    Path("alive").unlink()
    assert call_alone("time:sleep", 0.2, timeout=60) is None and not Path("alive").exists()
