"""The two commands, as users type them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from olive_ext.workflow.file import shipped_workflows
from support import checkpoints
from support.workflows import CONVERT, QUANTIZE, command, command_line, contents, document, run, saved

COMMANDS = [("olive", "run", "--config"), ("olive-ext", "run")]


@pytest.mark.parametrize("start", COMMANDS)
def test_a_run_ends_with_a_summary(llama, start):
    workflow = shipped_workflows()["llama_v2_dml"]
    result = command(*start, workflow, "-m", llama.path, "-o", "é 模型.v1", env={"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("Model:", "Size:", "Time:", "Peak memory:", "Footprint:"))
    assert contents("é 模型.v1") == contents(run("llama_v2_dml", llama.path))


@pytest.mark.parametrize("start", COMMANDS)
def test_a_failure_is_a_short_message_and_an_exit_code(llama, start):
    Path("broken.json").write_text('{\n"passes": }')
    failures = {
        "line 2": ["broken.json"],
        "Did you mean 'StreamingOnnxConversion'": [saved(document({"type": "StremingOnnxConversion"}))],
        "Did you mean 'llama_v2_dml'": ["llama_v2_dlm"],
        "a file is in the way": ["llama_v2_cpu", "-m", llama.path, "-o", "broken.json"],
    }
    for message, arguments in failures.items():
        result = command(*start, *arguments)
        assert result.returncode == 1 and message in result.stderr, result.stderr
        assert result.stderr.count("\n") == 1


def test_a_traceback_on_request():
    assert "Traceback" in command("olive-ext", "run", "nothing", "--debug").stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("stop", "code", "message"), [(9, 137, "memory runs out"), (signal.SIGINT, 130, "Interrupted")]
)
@pytest.mark.slow
def test_a_worker_that_is_stopped_is_reported(tmp_path, stop, code, message):
    made = checkpoints.make(tmp_path / "large", "llama", vocab_size=100_000)
    line = command_line("olive-ext", "run", "llama_v2_dml", "-m", made.path, "-o", "out")
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not Path("out/.olive-ext.partial").exists():
        time.sleep(0.002)
    (process.children()[0] if stop == 9 else process).send_signal(stop)
    assert message in process.communicate()[1] and process.returncode == code
    assert not Path("out/model.onnx").exists()


@pytest.mark.slow
def test_nothing_reports_home():
    """Without CI=1, Olive has no logger to send with. No connection can be made here, whatever it tries."""
    script = (
        "import os, socket, sys\n"
        "def refuse(*_): os._exit(3)\n"
        "socket.socket.connect = socket.getaddrinfo = refuse\n"
        "import olive.telemetry\n"
        "telemetry = olive.telemetry.Telemetry()\n"
        "telemetry.log('event'); telemetry.shutdown()\n"
        "assert telemetry._logger is None and os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
    )
    environment = {key: value for key, value in os.environ.items() if key not in ("CI", "ORT_DISABLE_TELEMETRY")}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_workflow_with_a_stock_pass_through_the_olive_command(llama):
    workflow = saved(document(CONVERT, {"type": "OnnxPeepholeOptimizer"}, QUANTIZE))
    result = command("olive", "run", "--config", workflow, "-m", llama.path, "-o", "out")
    assert result.returncode == 0, result.stderr
    assert Path("out/genai_config.json").exists()
    assert len(json.loads(command("olive-ext", "cache", "list", "--json").stdout)) == 2
    assert "Removed 0" in command("olive-ext", "cache", "prune", "--keep", "1GiB", "--older-than", "1").stdout
    assert "Removed 2" in command("olive-ext", "cache", "prune").stdout
    assert json.loads(command("olive-ext", "cache", "list", "--json").stdout) == []
    assert Path("out/model.onnx").exists()


def test_inspect(llama):
    summary = json.loads(command("olive-ext", "inspect", llama.path, "--json").stdout)
    assert (summary["parameters"], summary["model_type"]) == (llama.model.num_parameters(), "llama")
    folder = run("llama_v2_cpu", llama.path)
    graph = json.loads(command("olive-ext", "inspect", folder, "--json").stdout)["graphs"]["model"]
    assert graph["operators"]["MatMulNBits"] == 11
    assert "do_rotary" in graph["provider_faults"]["DmlExecutionProvider"][0]
    assert "MatMulNBits 11" in command("olive-ext", "inspect", folder / "model.onnx").stdout


def test_doctor_finds_two_runtimes():
    healthy = command("olive-ext", "doctor")
    assert healthy.returncode == 0 and "CPUExecutionProvider" in healthy.stdout
    Path("site/onnxruntime_gpu-1.24.0.dist-info").mkdir(parents=True)
    Path("site/onnxruntime_gpu-1.24.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.24.0\n")
    broken = command("olive-ext", "doctor", env={"PYTHONPATH": "site"})
    assert broken.returncode == 1 and "installed over each other" in broken.stderr
    assert "pip uninstall -y onnxruntime" in broken.stderr


def test_doctor_finds_no_runtime(monkeypatch):
    from olive_ext.preflight.installation import examine

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (problem,) = examine().problems
    assert "No ONNX Runtime" in problem and "pip install onnxruntime" in problem


@pytest.mark.parametrize(
    "words",
    [
        "run",
        "preflight",
        "doctor",
        "inspect",
        "evaluate",
        "cache list",
        "cache prune",
        "select",
        "report",
        "nightly",
        "generate",
        "chat",
        "serve",
        "package",
    ],
)
def test_help_has_an_example(words):
    assert f"Example: olive-ext {words}" in command("olive-ext", *words.split(), "--help").stdout
