"""Hub ids, through the real client and a Hub of our own."""

import json

import pytest

from support import checkpoints
from support.hub import Hub
from support.workflows import CONVERT, command, contents, document, run, saved


@pytest.fixture
def hub():
    server = Hub()
    yield server
    server.stop()


def olive_run(hub, model, output="out"):
    return command("olive", "run", "--config", "llama_v2_cpu", "-m", model, "-o", output, env=hub.environment)


def test_preflight_download_new_revision_and_offline(hub, tmp_path):
    first, second = (checkpoints.make(tmp_path / f"v{seed}", "llama", seed=seed, vocab_size=20_000) for seed in (0, 1))
    hub.publish("team/model", first.path, **{"pytorch_model.bin": b"unused", "onnx/model.onnx": b"unused"})
    size = (first.path / "model.safetensors").stat().st_size

    checked = command("olive-ext", "preflight", "llama_v2_cpu", "-m", "team/model", "--json", env=hub.environment)
    assert checked.returncode == 0, checked.stderr
    assert json.loads(checked.stdout)["download"] >= size > 10 * hub.sent["model.safetensors"]

    assert olive_run(hub, "team/model").returncode == 0
    assert contents("out") == contents(run("llama_v2_cpu", first.path, "local"))
    assert not {"pytorch_model.bin", "onnx/model.onnx"} & set(hub.sent)

    hub.publish("team/model", second.path)
    assert olive_run(hub, "team/model").returncode == 0
    assert contents("out") == contents(run("llama_v2_cpu", second.path, "local"))

    hub.stop()
    assert olive_run(hub, "team/model", "offline").returncode == 0
    assert contents("offline") == contents("out")
    unreachable = olive_run(hub, "team/other")
    assert unreachable.returncode == 1 and "could not be reached" in unreachable.stderr


def test_a_private_subfolder_on_a_busy_hub(hub, llama):
    hub.publish("team/private", llama.path, "final/")
    hub.token, hub.busy = "open-sesame", {"api": 503, "HEAD": 429, "range": 500}
    load = {"token": hub.token, "subfolder": "final", "torch_dtype": "float16", "trust_remote_code": True}
    workflow = document(CONVERT, input_model={"type": "HfModel", "model_path": "team/private", "load_kwargs": load})
    result = command("olive-ext", "run", saved(workflow), "-o", "out", env=hub.environment)
    assert result.returncode == 0 and not hub.busy, result.stderr
    assert contents("out") == contents(run(document(CONVERT), llama.path, "local"))


@pytest.mark.parametrize(("model", "message"), [("team/gated", "is gated"), ("team/modle", "Check the spelling")])
def test_gated_and_mistyped_ids(hub, llama, model, message):
    hub.publish("team/gated", llama.path)
    hub.gated.add("team/gated")
    result = olive_run(hub, model)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
