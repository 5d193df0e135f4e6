"""A built folder holds one whole model or is refused, and a build loses nothing of the user's."""

import errno
import json
import os
import shutil
from pathlib import Path

import filelock
import pytest

from olive_ext.errors import OliveExtError
from olive_ext.formats.manifest import Manifest
from olive_ext.runtime import Model
from olive_ext.runtime.folder import read_folder
from olive_ext.selection.handover import hand_over
from olive_ext.selection.reading import read_footprints
from support import checkpoints
from support.workflows import CONVERT, HALF, OPTIMIZE, QUANTIZE, build, command, contents, document, run

HELLO = [{"role": "user", "content": "Hello"}]


def flip(path, at=-40):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def zero_tail(path):
    path.write_bytes(path.read_bytes()[:-3000] + bytes(3000))


def swap_two_tokens(path):
    path.write_text(
        path.read_text("utf-8").replace('"a":', '"§":').replace('"b":', '"a":').replace('"§":', '"b":'), "utf-8"
    )


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.bin", flip),
        ("weights.bin", zero_tail),
        ("weights.bin", Path.unlink),
        ("model.onnx", flip),
        ("tokenizer.json", swap_two_tokens),
    ],
)
def test_a_damaged_folder_is_neither_answered_from_nor_packaged(llama, name, damage):
    folder = build(llama.path, CONVERT, OPTIMIZE, QUANTIZE | {"external_data_name": "weights.bin"})
    damage(folder / name)
    with pytest.raises(OliveExtError, match=f"{name} (has changed|is gone)"):
        Model(folder).generate([5], max_tokens=1)
    done = command("olive-ext", "package", folder, "--for", "triton", "-o", "package")
    assert done.returncode and name in done.stderr and not Path("package").exists()


def test_weights_are_known_by_the_graph_and_not_by_their_suffix(llama):
    named = read_folder(build(llama.path, CONVERT | {"external_data_name": "weights.txt"})).spec
    usual = read_folder(build(llama.path, CONVERT, output="usual")).spec
    assert named.weight_files == ("model.onnx", "weights.txt") and named.graphs[0].memory == usual.graphs[0].memory
    flip(Path("out/weights.txt"))
    with pytest.raises(OliveExtError, match="has changed"):
        Model("out")


def test_a_float32_cache_counts_twice_as_much_on_a_gpu(llama):
    single, half = (build(llama.path, CONVERT, o, provider="CUDA", output=n) for n, o in (("a", OPTIMIZE), ("b", HALF)))
    assert [read_folder(folder).spec.graphs[0].memory.cache for folder in (single, half)] == [512, 256]


def test_an_edited_template_and_config_are_honoured_and_outlive_a_rebuild(llama):
    folder = run("llama_v2_cpu", llama.path)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(320))}))
    for _ in range(2):
        model = Model(folder)
        assert model.generate([5, 6], max_tokens=4, temperature=0).finish_reason == "end"
        assert model.tokenizer.encode_chat(HELLO) == model.tokenizer.encode("Hello?")
        build(llama.path, CONVERT, OPTIMIZE, QUANTIZE | {"block_size": 16})


def test_an_edit_that_a_rebuild_would_lose_stops_it(own_llama):
    (run("llama_v2_cpu", own_llama.path) / "chat_template.jinja").write_text("mine")
    (own_llama.path / "chat_template.jinja").write_text("{{ messages }}")
    before = contents("out")
    with pytest.raises(OliveExtError, match=r"chat_template\.jinja was edited"):
        run("llama_v2_cpu", own_llama.path)
    assert contents("out") == before


def test_a_loaded_model_stays_whole_through_a_rebuild(llama):
    other = checkpoints.make("other", "llama", seed=1)
    (other.path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    expected = Model(run("llama_v2_cpu", llama.path, "alone")).generate(HELLO, max_tokens=8, temperature=0).tokens
    model = Model(run("llama_v2_cpu", llama.path))
    run("llama_v2_cpu", other.path)
    assert model.generate(HELLO, max_tokens=8, temperature=0).tokens == expected


def test_files_that_no_run_wrote_are_refused_or_set_aside(llama):
    Path("out").mkdir()
    for name in ("model_config.json", "config.json", "model.onnx"):
        Path("out", name).write_text('{"mine": 1}')
    before = contents("out")
    with pytest.raises(OliveExtError, match="which no run put there"):
        run("llama_v2_cpu", llama.path)
    assert contents("out") == before
    Path("out/model_config.json").write_text('{"type": "ONNXModel", "config": {"model_path": "out"}}')
    run("llama_v2_cpu", llama.path)
    assert contents("out/replaced_1") == {name: before[name] for name in ("config.json", "model.onnx")}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_and_footprints_that_cannot_be_written_are_a_note(llama, monkeypatch, capsys, code):
    real = Path.mkdir

    def mkdir(path, *arguments, **options):
        if "out" not in path.parts and not path.is_dir():
            raise OSError(code, os.strerror(code), str(path))
        real(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    assert Manifest.of(run("llama_v2_cpu", llama.path)).damage() is None
    assert os.strerror(code) in "".join(capsys.readouterr()) and list(Path().iterdir()) == [Path("out")]


def test_the_earlier_model_runs_after_a_kill_before_the_last_rename(llama, monkeypatch):
    other = checkpoints.make("other", "llama", seed=1)
    expected = Model(run("llama_v2_cpu", llama.path)).generate([5, 6], max_tokens=6, temperature=0).tokens
    real = Path.replace

    def replace(source, target):
        if Path(target).parts[-2:] == ("out", "model.onnx"):
            shutil.copytree("out", "killed", ignore=shutil.ignore_patterns("*.lock"))
        return real(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    run("llama_v2_cpu", other.path)
    assert Model("killed").generate([5, 6], max_tokens=6, temperature=0).tokens == expected


def test_no_path_or_secret_of_the_source_is_copied(own_llama):
    own_llama.edit_config(_name_or_path="/home/private/model")
    own_llama.edit_config("tokenizer_config.json", token="private", vocab_file="C:\\private\\vocab.json")
    assert not [path for path in run("llama_v2_cpu", own_llama.path).iterdir() if b"private" in path.read_bytes()]


def test_a_pick_is_copied_without_writing_to_its_share(llama, monkeypatch):
    source = run("llama_v2_cpu", llama.path, "share/model").absolute()
    locks, real = [], filelock.FileLock
    monkeypatch.setattr(filelock, "FileLock", lambda path, **options: locks.append(Path(path)) or real(path, **options))
    hand_over(*read_footprints([Path("footprints")]), source, Path("picked"))
    assert contents("picked") == contents(source) and locks and not [p for p in locks if "share" in p.parts]


@pytest.mark.parametrize("settings", [{}, {"evaluator": {"type": "StreamingQualityEvaluator", "tokens": 64}}])
def test_a_token_for_the_hub_is_written_nowhere(llama, settings):
    model = {"type": "HfModel", "model_path": str(llama.path), "load_kwargs": {"token": "hf_private"}}
    run(document(CONVERT, input_model=model, **settings))
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hf_private" in path.read_bytes()]
