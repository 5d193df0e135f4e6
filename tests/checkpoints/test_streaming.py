"""Building straight from a Hub of our own, through the real client."""

import logging
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

from olive_ext.checkpoints import hub_requests
from olive_ext.checkpoints.locations import open_repository
from olive_ext.checkpoints.schedule import Sweep, blocks_over
from olive_ext.checkpoints.spool import Spool
from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.formats.output_folder import OutputFolder
from olive_ext.hardware import disk
from olive_ext.layerwise import probe
from olive_ext.preflight import download
from olive_ext.weights.onnx_writer import Layout
from olive_ext.workflow.forecast import run_preflight
from olive_ext.workflow.run import builder_for
from support import checkpoints
from support.hub import Hub
from support.servers import HEED_CTRL_C
from support.workflows import (
    CONVERT,
    HALF,
    OPTIMIZE,
    QUANTIZE,
    command_line,
    contents,
    document,
    run,
    saved,
    workflow_of,
)

REPO, WEIGHTS = "team/model", "model.safetensors"
FLOAT16, PROBED = document(CONVERT, HALF), document(CONVERT, OPTIMIZE, QUANTIZE)
UNPROBED = document(CONVERT, OPTIMIZE, QUANTIZE | {"probe": False})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many times larger than what is read ahead."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 12}
    return checkpoints.make(tmp_path_factory.mktemp("deep"), "llama", **sizes).path


@pytest.fixture
def hub(monkeypatch, model):
    hub = Hub()
    hub.redirects, hub.files = True, hub.publish(REPO, model)
    hub.size = len(hub.files[WEIGHTS][0])
    monkeypatch.setattr(constants, "ENDPOINT", hub.front.address)
    template = hub.front.address + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # huggingface_hub 0.36 reads its own copy
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    assert hf_hub_url(REPO, WEIGHTS).startswith(hub.front.address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hf/hub").absolute()))
    monkeypatch.setattr(hub_requests, "_PAUSES", (0, 0, 0, 0))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", os.name == "nt", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield hub
    hub.stop()


def leave_free(monkeypatch, size):
    for module in (download, disk):
        monkeypatch.setattr(module, "volume_of", lambda _: disk.Volume(0, int(size)))


def preflight(workflow, **overrides):
    loaded = workflow_of(workflow, REPO, **overrides)
    return run_preflight(loaded, builder_for(loaded))


def stream(workflow):
    return contents(run(workflow, REPO, checkpoint="stream"))


def after(ranges, action):
    """An `on_range` that acts from that request on."""
    numbers = count()
    return lambda *_: action() if next(numbers) >= ranges else None


@pytest.mark.parametrize("workflow", [FLOAT16, UNPROBED, PROBED], ids=["float16", "unprobed", "probed"])
def test_the_same_bytes_from_one_download(hub, model, workflow, capsys):
    assert stream(workflow) == contents(run(workflow, model, "local"))
    samples = 0.15 if workflow is UNPROBED else 0.03  # of each matrix's rows, which are few here
    assert hub.size <= hub.sent[WEIGHTS] < (1 + samples) * hub.size
    assert not list(Path("hf").rglob(WEIGHTS))
    hub.sent.clear()
    stream(workflow)
    assert hub.sent[WEIGHTS] < hub.size / 100 and "already up to date" in capsys.readouterr().out


@pytest.mark.parametrize("workflow", [UNPROBED, PROBED], ids=["unprobed", "probed"])
@pytest.mark.slow
def test_a_disk_smaller_than_the_checkpoint(hub, model, workflow, monkeypatch):
    local = contents(run(workflow, model, "local"))
    leave_free(monkeypatch, 0.75 * hub.size)
    report, used = preflight(workflow), []
    assert report.to_json()["checkpoint"] == "stream" and not report.problems
    assert ("read twice" in report.download.verdict) == (workflow is PROBED)
    assert "disk" in preflight(workflow, checkpoint="keep").problems[0]
    hub.sent.clear()
    hub.on_range = after(0, lambda: used.append(OutputFolder(Path("out")).unfinished_bytes()))
    assert contents(run(workflow, REPO)) == local
    assert report.disk / 3 < max(used) <= report.disk
    assert 0.8 < hub.sent[WEIGHTS] / report.download.size < 1.15


def test_what_is_kept(hub):
    calibrated = document(CONVERT, OPTIMIZE, QUANTIZE | {"calibration": ["gptq"]})
    assert preflight(PROBED).to_json()["checkpoint"] == "keep"
    assert preflight(PROBED | {"checkpoint": "stream"}).to_json()["checkpoint"] == "stream"
    assert "many times" in preflight(calibrated).download.verdict
    for workflow in (calibrated, "llama_v2_search"):
        with pytest.raises(OliveExtError, match="cannot be streamed"):
            preflight(workflow, checkpoint="stream")
    with pytest.raises(OliveExtError, match="auto, keep or stream"):
        preflight(PROBED, checkpoint="yes")
    hub.serves_ranges = False
    with pytest.raises(OliveExtError, match="only whole files"):
        preflight(PROBED, checkpoint="stream")


def test_a_tied_head_saved_twice(hub, tmp_path):
    from safetensors.torch import load_file, save_file

    tied = checkpoints.make(tmp_path / "tied", "llama", vocab_size=8000, tie_word_embeddings=True).path
    tensors = load_file(tied / WEIGHTS)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, tied / "both")
    del tensors
    hub.publish(REPO, tied, **{WEIGHTS: (tied / "both").read_bytes()})
    assert stream(PROBED) == contents(run(PROBED, tied, "local"))
    assert hub.sent[WEIGHTS] < 1.2 * (tied / "both").stat().st_size


def test_failures_are_retried_and_the_token_stays_with_the_hub(hub, model, capfd, caplog):
    hub.token, hub.rate, chance = "open-sesame", 100e6, random.Random(0)
    failed = set()

    def fail(_, start):
        if start not in failed and chance.random() < 0.4:
            failed.add(start)
            return chance.choice(["drop", "hang up", 429, 500, 503, 520])

    hub.on_range = fail
    caplog.set_level(logging.DEBUG)
    private = {"type": "HfModel", "model_path": REPO, "load_kwargs": {"token": hub.token}}
    built = contents(run(FLOAT16 | {"input_model": private}, checkpoint="stream"))
    assert len(failed) > 20 and hub.sent[WEIGHTS] < 1.1 * hub.size and hub.most_at_once > 3
    assert hub.cdn.tokens == {None}
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert hub.token not in "".join([*capfd.readouterr(), caplog.text]) and hub.token.encode() not in written
    assert built == contents(run(FLOAT16, model, "local"))


def test_the_revision_is_pinned(hub, model, llama):
    hub.on_range = after(0, lambda: hub.publish(REPO, llama.path) and None)
    builder = document({"type": "StreamingModelBuilder", "precision": "int4"})  # one pass, so it is planned twice over
    assert stream(builder) == contents(run(builder, model, "local"))


@pytest.mark.parametrize(("change", "message"), [("short", "bytes, not"), ("other", "changed at the revision")])
def test_a_short_or_changed_file(hub, change, message):
    content, tag = hub.files[WEIGHTS]
    replacement = (content[: hub.size // 2], tag) if change == "short" else (content[::-1], "other")
    hub.on_range = after(30, lambda: hub.files.update({WEIGHTS: replacement}))
    with pytest.raises(OliveExtError, match=message):
        stream(FLOAT16)
    assert not Path("out/model.onnx").exists()


@pytest.mark.parametrize(
    ("workflow", "ranges"),
    [(PROBED, 100), (document(CONVERT, HALF | {"all_tensors_to_one_file": False}), 120)],
    ids=["in the probe", "in the writer"],
)
def test_a_failed_build_goes_on(hub, model, workflow, ranges):
    hub.rate, hub.on_range = 30e6, after(ranges, lambda: 503)
    with pytest.raises(OliveExtError, match="too busy"):
        stream(workflow)
    for block in sorted(Path("out").rglob("blocks/*"))[:2]:  # as a power cut may leave them
        block.write_bytes(bytes(block.stat().st_size))
    hub.rate, hub.on_range = None, lambda *_: None
    hub.sent.clear()
    assert contents(run(workflow, REPO)) == contents(run(workflow, model, "local"))
    assert hub.sent[WEIGHTS] < 0.7 * hub.size


def test_a_finished_probe_is_not_downloaded_for_again(hub, model, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    local = contents(run(PROBED, model, "local"))
    leave_free(monkeypatch, 0.75 * hub.size)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(Layout, "_finish", fail)
        hub.rate = 60e6
        stream(PROBED)
    hub.sent.clear()
    monkeypatch.setattr(probe, "_Probe", lambda *_: pytest.fail("the model was probed again"))
    assert stream(PROBED) == local and hub.sent[WEIGHTS] < hub.size  # how much of it depends on the last flush


def started(hub, workflow):
    environment = {key: value for key, value in (os.environ | hub.environment).items() if value is not None}
    line = command_line("olive", "run", "--config", saved(workflow | {"checkpoint": "stream"}), "-m", REPO, "-o", "out")
    heed = None if os.name == "nt" else HEED_CTRL_C
    return subprocess.Popen(line, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, preexec_fn=heed)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


@pytest.mark.slow
def test_the_same_command_resumes_after_a_kill(hub, model):
    hub.rate = hub.size / 6
    with started(hub, FLOAT16) as process:
        wait_until(lambda: hub.sent[WEIGHTS] > 0.8 * hub.size, process)
        process.kill()
    hub.rate = None
    hub.sent.clear()
    assert started(hub, FLOAT16).wait(120) == 0
    assert contents("out") == contents(run(FLOAT16, model, "local")) and not Manifest.of(Path("out")).damage()
    assert hub.sent[WEIGHTS] < 0.5 * hub.size


@pytest.mark.skipif(os.name == "nt", reason="Ctrl-C cannot be sent to one process")
@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_hub(hub):
    stalled = []
    hub.on_range = after(40, lambda: stalled.append(1) or time.sleep(30))
    with started(hub, FLOAT16) as process:
        wait_until(lambda: stalled, process)
        time.sleep(2)
        process.send_signal(signal.SIGINT)
        assert process.wait(8) == 130


def test_any_reads_in_any_order_give_the_file(hub, tmp_path):
    file, (content, _), chance = open_repository(REPO).file(WEIGHTS), hub.files[WEIGHTS], random.Random(1)
    steps = [blocks_over(file, start, start + 1) for start in chance.sample(range(hub.size), 60)]
    reads = [(chance.randrange(hub.size), int(2 ** chance.uniform(0, 20))) for _ in range(120)]

    def is_right(read):
        with file.open() as opened:
            opened.seek(read[0])
            return opened.read(read[1]) == content[read[0] :][: read[1]]

    with Spool(tmp_path / "blocks", [file]) as spool, ThreadPoolExecutor(4) as pool:
        spool.follow(Sweep(steps), steps[0])
        assert all(pool.map(is_right, reads[:60]))
        spool.follow_writer(Sweep(steps))
        results = pool.map(is_right, reads[60:])
        for done in range(len(steps)):
            spool.release(done)
        assert all(results)
