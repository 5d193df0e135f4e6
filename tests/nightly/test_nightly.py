"""Nights on this machine and on a real dask cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from junitparser import JUnitXml

from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.nightly import judging
from olive_ext.nightly.jobs import Retention, Tolerance, read_night
from olive_ext.nightly.results import Result, junit, markdown
from olive_ext.nightly.store import JobFolder
from olive_ext.runtime import Model
from support.servers import kill_tree, running, until
from support.workflows import CONVERT, OPTIMIZE, QUANTIZE, command, command_line, contents, document, saved

QUICK = {"tokens": 128, "tolerance": {"speed": 5}}


def night(*options, code=0, **settings):
    done = command("olive-ext", "nightly", "jobs.json", *options, **settings)
    assert done.returncode == code, done.stdout + done.stderr
    return outcomes()


def outcomes():
    (suite,) = JUnitXml.fromfile("nightly/junit.xml")
    return {
        case.name: f"{case.result[0].type}: {case.result[0].message}" if case.result else "promoted" for case in suite
    }


def quantizing(**options):
    return saved(document(CONVERT, OPTIMIZE, QUANTIZE | options))


@pytest.mark.slow
def test_promotion_skipping_regression_and_retention(own_llama):
    job = {"name": "it", "model": "checkpoint", "workflow": quantizing(bits=8)}
    saved({"jobs": [job], "retention": {"models": 1}, **QUICK}, "jobs.json")
    accepted = Path("nightly/jobs/it/accepted")
    assert night() == {"it": "promoted"} and Model(accepted).generate("a", max_tokens=1).tokens
    first = Manifest.of(accepted).content
    Path("elsewhere").mkdir()
    again = command("olive-ext", "nightly", "../jobs.json", cwd="elsewhere")
    assert again.returncode == 0 and outcomes()["it"].startswith("unchanged") and not contents("elsewhere")

    quantizing(bits=4)
    assert night(code=1)["it"].startswith("regressed: Its KL went from") and Manifest.of(accepted).content == first
    assert "**regressed**" in Path("nightly/summary.md").read_text("utf-8")
    assert night("--accept") == {"it": "promoted"} and Manifest.of(accepted).content != first

    next(accepted.glob("*.data")).write_bytes(b"spoilt")
    assert night() == {"it": "promoted"} and Manifest.of(accepted).damage() is None
    own_llama.edit_config(rms_norm_eps=2e-6)
    assert night() == {"it": "promoted"}
    runs = accepted.with_name("runs")
    assert len(list(runs.glob("*/footprints/*.json"))) == 5 and len(list(runs.glob("*/model"))) == 1
    assert command("olive-ext", "report", "nightly").returncode == 0
    os.utime(min(runs.glob("*/log.txt")), (0, 0))
    JobFolder(Path("nightly"), "it").prune(Retention(models=0))
    assert len(list(runs.iterdir())) == 4 and not list(runs.glob("*/model")) and Manifest.of(accepted).damage() is None


@pytest.mark.slow
def test_no_job_takes_another_with_it(llama):
    base = {"model": str(llama.path), "workflow": "llama_v2_dml"}
    search = document(
        CONVERT,
        [QUANTIZE, QUANTIZE | {"bits": 8}],
        evaluator={"type": "StreamingCandidateEvaluator", "tokens": 128},
        search_strategy={"execution_order": "joint", "sampler": "sequential"},
    )
    jobs = [
        base | {"name": "missing", "model": "./nowhere"},
        base | {"name": "slow", "timeout": "0.05s"},
        base | {"name": "greedy", "max_memory": "20MiB"},
        base | {"name": "picky", "select": {"max_kl": 1e-9}},
        base | {"name": "searched", "workflow": saved(search), "select": {"prefer": "size"}},
        base | {"name": "fine"},
    ]
    saved({"jobs": jobs, **QUICK}, "jobs.json")
    found = night(code=1)
    assert "no folder './nowhere'" in found["missing"] and "time limit" in found["slow"]
    assert found["greedy"].startswith("refused") and "nearest miss" in found["picky"]
    assert found["fine"] == found["searched"] == "promoted"
    assert {path.parent.name for path in Path("nightly/jobs").glob("*/accepted")} == {"fine", "searched"}
    record = json.loads(Path("nightly/jobs/searched/accepted/olive_ext.json").read_bytes())["nightly"]
    assert record["label"].startswith("4-bit")


@pytest.mark.slow
def test_a_killed_night_is_resumed(llama):
    saved({"models": str(llama.path), "workflows": ["llama_v2_cuda", "llama_v2_dml"], **QUICK}, "jobs.json")
    with running(command_line("olive-ext", "nightly", "jobs.json"), "llama_v2_dml: running") as (process, _):
        assert "still using" in command("olive-ext", "nightly", "jobs.json").stderr or process.poll() is not None
        kill_tree(process)
    first = next(iter(outcomes()))
    assert outcomes()[first] == "promoted"
    resumed = night()
    assert resumed.pop(first).startswith("unchanged") and all("error" not in value for value in resumed.values())
    assert len(list(Path("nightly/jobs").glob("*/accepted/model.onnx"))) == 2


@pytest.mark.slow
def test_a_cluster_with_a_worker_killed_in_mid_job(llama):
    pytest.importorskip("distributed")
    base = {"model": str(llama.path), "workflow": "llama_v2_cpu"}
    jobs = [base | {"name": "one"}, base | {"name": "two"}, base | {"name": "gpu", "workflow": "llama_v2_cuda"}]
    saved({"jobs": jobs, **QUICK}, "jobs.json")
    dask, local = [sys.executable, "-m", "dask"], ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address"]
    local.append("127.0.0.1:0")
    with running([*dask, "scheduler", *local, "--port", 0], r"Scheduler at:\s+(tcp://\S+)") as (_, found):
        worker = [*dask, "worker", found[1], *local, "--no-nanny", "--nthreads", 1, "--memory-limit"]
        ready = r"(?s)Start worker at:\s+(tcp://\S+).*Registered to"
        with running([*worker, "4GiB"], ready) as (doomed, lost), running([*worker, "4GiB"], ready) as (_, spared):
            with Path("night.log").open("w") as log:
                line = command_line("olive-ext", "nightly", "jobs.json", "--scheduler", found[1])
                process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                until(
                    lambda: (
                        psutil.Process(doomed.pid).children() and f"running on {lost[1]}" in Path(log.name).read_text()
                    )
                )
                doomed.kill()
                assert process.wait(240) == 1
            output, results = Path("night.log").read_text(), outcomes()
            assert f"its worker {lost[1]} was lost" in output and output.count(f"running on {spared[1]}") == 2
            assert results["one"] == results["two"] == "promoted"
            assert results["gpu"].startswith("refused") and "CUDAExecutionProvider" in results["gpu"]
        with running([*worker, "220MiB"], ready):
            assert (
                "its memory limit allows" in night("--scheduler", found[1], "--only", "one", "--force", code=1)["one"]
            )


def test_timings_are_allowed_their_noise():
    def worse(speed, spread=0.0, **others):
        new = {"figures": {"tokens_per_second": speed, **others}, "spread": {"tokens_per_second": spread}}
        return list(judging.regressions(new, {"figures": {"tokens_per_second": 100}}, Tolerance(), judging.TIMED))

    assert not worse(95) and not worse(300) and not worse(80, spread=0.2)
    assert worse(80) == ["tokens/s went from 100.0 to 80.0, beyond 10%"] and "no longer" in worse(None)[0]


def test_a_doubt_about_speed_is_settled_by_timing_both_again(monkeypatch, exact, quantized):
    from olive_ext.nightly import task
    from olive_ext.nightly.jobs import Job

    def judged(old_now, machine="here"):
        speeds = {exact: 50, quantized: old_now}
        monkeypatch.setattr(
            task, "time_alone", lambda path, _: {"figures": {"tokens_per_second": speeds[path]}, "spread": {}}
        )
        new = {"figures": {"tokens_per_second": 50}, "machine": "here", "provider": "cpu"}
        old = {"figures": {"tokens_per_second": 100 if machine == "here" else 9}, "machine": machine, "intact": True}
        return task._timed_regressions(Job(workflow="w"), new, old, [exact, quantized])

    assert not judged(51) and judged(100) and judged(100, machine="a slow one")


def test_messages_stay_text():
    results = [Result("a", "failed", "x | <b>&\x1b[0m\n[link](y) @all")]
    (suite,) = JUnitXml.fromstring(junit(results))
    assert next(iter(suite)).result[0].message.startswith("x | <b>&?[0m") and suite.errors == 1
    assert r"x \| \<b\>\&" in markdown(results).decode() and r" \[link\](y) \@all |" in markdown(results).decode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model": ["a"], "workflows": ["w"]}', "Did you mean 'models'"),
        ('{"models": ["a"]}', "needs 'workflows'"),
        ('{"workflows": ["w"], "timeout": 30}', "with a unit"),
        ('{"workflows": ["w"], "select": {"max_size": "big"}}', "not a size"),
        ('{"models": ["a/m", "b/M"], "workflows": ["w"]}', "Two jobs"),
        ('{"models": ["C:\\new"], "workflows": ["w"]}', "backslash"),
        ('{"workflows": ["w"], "workflows": ["v"]}', "twice"),
        ('{"jobs": [{"workflow": "w", "name": "../up"}]}', "name"),
        (json.dumps({"models": ["m"] * 100, "workflows": ["w"] * 11}), "more than 1000"),
    ],
    ids=lambda value: f"{value:.30}",
)
def test_bad_jobs_files(text, message):
    Path("jobs.json").write_text(text)
    with pytest.raises(OliveExtError, match=message):
        read_night(Path("jobs.json"))


def test_a_job_changes_only_the_settings_that_it_names():
    shared = {"timeout": "30 min", "select": {"max_size": "1GiB"}}
    text = json.dumps({**shared, "jobs": [{"workflow": "w", "select": {"max_kl": 0.1}}]})
    Path("jobs.json").write_text(text, "utf-16")
    job = read_night(Path("jobs.json")).jobs["w"]
    assert (job.timeout, job.select.max_size, job.select.max_kl) == (1800, 2**30, 0.1)
