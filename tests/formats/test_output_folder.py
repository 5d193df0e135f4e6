"""Kills, full disks, concurrent runs, the user's files and the cache."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from olive_ext.cli.failures import exit_code_of
from olive_ext.common.files import content_digest
from olive_ext.errors import OliveExtError
from olive_ext.workflow import cache
from support import checkpoints
from support.decoding import logit_error
from support.workflows import CONVERT, QUANTIZE, build, command_line, contents, digest, last_footprint, run

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX processes")


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".olive-ext")}


def holds_model(found, model):
    """Whether every file that the model needs is there. It does not need the manifest."""
    return all(found.get(name) == data for name, data in model.items() if name != "olive_ext.json")


def was_reused():
    return list(last_footprint().values())[-1]["olive_ext"]["reused"]


@pytest.fixture
def two_builds(llama, tmp_path):
    """A checkpoint, the folder of an earlier build with other weights, and the contents of both builds."""
    newer = checkpoints.make(tmp_path / "newer", "llama", seed=1)
    run("llama_v2_cpu", llama.path, "earlier")
    return newer, contents("earlier"), contents(run("llama_v2_cpu", newer.path, "clean"))


def restore_earlier():
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree("earlier", "out")


def die_at(point, job):
    """Runs `job` in a child that gets SIGKILL just before its `point`-th change to a file. False if it has fewer."""
    if child := os.fork():
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])
    changes = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(changes) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        job()
    finally:
        os._exit(0)


@posix
@pytest.mark.parametrize("other_config", [False, True])
@pytest.mark.slow
def test_a_kill_before_every_change_to_a_file(two_builds, other_config):
    newer, earlier, clean = two_builds
    if other_config:
        newer.edit_config(max_position_embeddings=128)
        clean = contents(run("llama_v2_cpu", newer.path, "clean"))
    between = 0
    for point in itertools.count():
        restore_earlier()
        if not die_at(point, lambda: run("llama_v2_cpu", newer.path)):
            break
        found = visible("out")
        if other_config and "model.onnx" not in found:
            between += 1  # while the configs are exchanged there is no model, and never a mixed one
        else:
            assert holds_model(found, earlier) or holds_model(found, clean), point
        assert contents(run("llama_v2_cpu", newer.path)) == clean, point
    assert point >= 35 and between <= 12


@posix
@pytest.mark.slow
def test_kills_and_interrupts_at_fifty_seeded_moments(two_builds):
    newer, earlier, clean = two_builds
    restore_earlier()
    start = time.perf_counter()
    run("llama_v2_cpu", newer.path)
    duration, rng = time.perf_counter() - start, random.Random(0)
    for moment in range(50):
        restore_earlier()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                run("llama_v2_cpu", newer.path)
            finally:
                os._exit(0)
        time.sleep(rng.uniform(0.01, 1.3 * duration))
        os.kill(child, signal.SIGKILL if moment % 3 else signal.SIGINT)
        os.waitpid(child, 0)
        assert holds_model(visible("out"), earlier) or holds_model(visible("out"), clean)
        assert contents(run("llama_v2_cpu", newer.path)) == clean


@pytest.mark.parametrize("program", ["olive", "olive-ext"])
@pytest.mark.slow
def test_a_killed_command_and_its_rerun(llama, tmp_path, program):
    made = checkpoints.make(tmp_path / "large", "llama", vocab_size=100_000)
    earlier = contents(run("llama_v2_dml", llama.path))
    line = command_line(program, "run", "--config", "llama_v2_dml", "-m", made.path, "-o", "out")
    process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None and not Path("out/.olive-ext.partial").exists():
        time.sleep(0.002)
    process.kill()
    assert process.wait() != 0
    assert holds_model({name: digest(Path("out", name).read_bytes()) for name in earlier}, earlier)
    assert contents(run("llama_v2_dml", made.path)) == contents(run("llama_v2_dml", made.path, "clean"))


@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.slow
def test_a_full_disk_at_every_flush_and_rename(two_builds, monkeypatch, capsys, function):
    newer, earlier, _ = two_builds
    newer.edit_config(max_position_embeddings=128)
    clean, real = contents(run("llama_v2_cpu", newer.path, "clean")), getattr(os, function)
    for point in itertools.count():
        restore_earlier()
        calls = itertools.count()

        def failing(*arguments, point=point, calls=calls):
            if next(calls) == point:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, function, failing)
            if not exit_code_of(lambda: run("llama_v2_cpu", newer.path) and None):
                break
        assert "The disk is full" in capsys.readouterr().err
        assert contents("out") == earlier, point
        assert contents(run("llama_v2_cpu", newer.path)) == clean
    assert point > 3 and contents("out") == clean


def test_runs_that_share_an_output_folder_and_a_cache(two_builds, llama):
    newer, earlier, clean = two_builds
    lines = [
        command_line("olive", "run", "--config", "llama_v2_cpu", "-m", made.path, "-o", "out")
        for made in (llama, newer, llama)
    ]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    assert [process.wait() for process in [subprocess.Popen(line, **quiet) for line in lines]] == [0, 0, 0]
    assert contents("out") in (earlier, clean)


def test_the_users_files_stay(llama):
    mine = {"notes.txt": digest(b"mine"), "model": False, "model/weights.data": digest(b"mine")}
    Path("out/model").mkdir(parents=True)
    for name in ("notes.txt", "model/weights.data"):
        Path("out", name).write_bytes(b"mine")
    run("llama_v2_dml", llama.path)
    assert contents(run("llama_v2_cpu", llama.path)) == mine | contents(run("llama_v2_cpu", llama.path, "clean"))


def test_a_file_of_the_users_is_never_replaced(llama):
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    with pytest.raises(OliveExtError, match=r"already has config\.json"):
        run("llama_v2_cpu", llama.path)
    assert contents("out") == {"config.json": digest(b"mine")}


def test_the_input_is_never_replaced(own_llama):
    for source, passes in ((own_llama.path, CONVERT), (build(own_llama.path, CONVERT), QUANTIZE)):
        before = contents(source)
        with pytest.raises(OliveExtError, match="would replace the input"):
            build(source, passes, output=source)
        assert contents(source) == before


def test_a_manifest_cannot_delete_outside_its_folder(llama):
    manifest = run("llama_v2_cpu", llama.path) / "olive_ext.json"
    Path("precious").write_text("mine")
    manifest.write_text(json.dumps({"format": 1, "files": {"../precious": {}}}))
    with pytest.raises(OliveExtError, match="outside"):
        run("llama_v2_dml", llama.path)
    assert Path("precious").exists()


def test_the_manifest_describes_the_files(llama):
    folder = run("llama_v2_cpu", llama.path)
    manifest = json.loads((folder / "olive_ext.json").read_bytes())
    assert manifest["format"] == 2 and {*manifest["files"], "olive_ext.json"} == set(contents(folder))
    assert all(entry["xxh3_128"] == content_digest(folder / name) for name, entry in manifest["files"].items())


def test_folders_with_spaces_dots_and_accents(llama):
    source = shutil.copytree(llama.path, "mes modèles/llama v2.1 [é]")
    assert logit_error(run("llama_v2_cpu_fp32", source, "sortie é/v1.0.onnx"), llama.model) < 1e-4


def test_a_model_that_is_being_served_can_be_rebuilt(two_builds):
    from support.decoding import session

    newer, _, clean = two_builds
    restore_earlier()
    serving = session("out")
    assert holds_model(contents(run("llama_v2_cpu", newer.path)), clean)
    del serving
    assert contents(run("llama_v2_dml", newer.path)) == contents(run("llama_v2_dml", newer.path, "other"))


def test_an_unchanged_job_is_not_built_again(llama):
    before = contents(run("llama_v2_cpu", llama.path))
    assert not was_reused()
    assert contents(run("llama_v2_cpu", llama.path)) == before and was_reused()
    assert len(list(Path("footprints").iterdir())) == 2


def overwrite_in_place(path):
    """Changes a value near the end, and keeps the size and the modification time."""
    status = path.stat()
    time.sleep(0.02)
    with path.open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"\x00\x00\x80\x3f")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", ["weights", "external data", "options", "code", "output edited", "output deleted"])
def test_the_cache_is_never_stale(own_llama, monkeypatch, change):
    source, passes = own_llama.path, [CONVERT, QUANTIZE]
    if change == "external data":
        source, passes = build(source, CONVERT, output="onnx") / "model.onnx", [QUANTIZE]
    build(source, *passes)
    data = next(Path("out").glob("*.data"))
    match change:
        case "weights":
            overwrite_in_place(source / "model.safetensors")
        case "external data":
            overwrite_in_place(next(source.parent.glob("*.data")))
        case "options":
            passes[-1] = QUANTIZE | {"bits": 8}
        case "code":
            monkeypatch.setattr("olive_ext.workflow.build.code_digest", lambda: cache.code_digest() + "edited")
        case "output edited":
            overwrite_in_place(data)
        case "output deleted":
            data.unlink()
    rebuilt = contents(build(source, *passes))
    assert not was_reused()
    assert rebuilt == contents(build(source, *passes, output="clean"))
