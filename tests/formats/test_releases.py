"""What released versions wrote opens whole. The files in tests/data are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from olive_ext.formats.manifest import Manifest
from olive_ext.nightly.jobs import Tolerance
from olive_ext.nightly.judging import STEADY, regressions
from olive_ext.nightly.store import JobFolder
from olive_ext.runtime import Model
from olive_ext.selection.reading import read_footprints
from support.workflows import command, contents, run

MANIFESTS = {"0.2": 1, "0.3": 2}


@pytest.fixture(autouse=True, params=MANIFESTS)
def release(in_tmp_path, request):
    shutil.copytree(Path(__file__).parents[1] / "data" / request.param, ".", dirs_exist_ok=True)
    return request.param


def stored_tokens(folder):
    """What the release itself generated."""
    return json.loads(Path("tokens.json").read_bytes())[folder]


def tokens_of(folder):
    return Model(folder, provider="cpu").generate([5, 6, 7], max_tokens=6, temperature=0).tokens


@pytest.mark.parametrize("folder", ["dml", "split", "jobs/it/accepted"])
def test_a_folder_answers_as_it_did(folder, release):
    before = contents(folder)
    assert Manifest.of(Path(folder)).format == MANIFESTS[release]
    assert tokens_of(folder) == stored_tokens(folder) and contents(folder) == before


def test_a_nightly_record_is_still_the_one_to_beat(release):
    record = JobFolder(Path(), "it").last_accepted()
    assert record["intact"] and record["figures"]["size_bytes"] == {"0.2": 66966, "0.3": 66739}[release]
    worse = record | {"figures": record["figures"] | {"kl": 1.0}}
    assert [text[:2] for text in regressions(worse, record, Tolerance(), STEADY)] == ["KL"]


def test_footprints_lead_to_their_models():
    assert len(read_footprints([Path("footprints")])) == 3
    done = command("olive-ext", "select", "footprints/dml.json", "--prefer", "size", "-o", "picked")
    assert done.returncode == 0, done.stderr
    assert tokens_of("picked") == stored_tokens("dml")
    assert command("olive-ext", "report", "footprints").returncode == 0


def test_a_folder_can_be_packaged_and_rebuilt(llama):
    done = command("olive-ext", "package", "split", "--for", "triton", "-o", "package")
    assert done.returncode == 0, done.stderr
    assert tokens_of(next(Path("package").rglob("stages.json")).parent) == stored_tokens("split")
    for folder in ("dml", "split"):
        assert contents(run("llama_v2_cpu", llama.path, folder)) == contents(run("llama_v2_cpu", llama.path, "clean"))
