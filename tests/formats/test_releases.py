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

RELEASE = Path(__file__).parents[1] / "data/0.2"
TOKENS = json.loads((RELEASE / "tokens.json").read_bytes())
"""What 0.2 itself generated from each folder."""


@pytest.fixture(autouse=True)
def stored(in_tmp_path):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def tokens_of(folder):
    return Model(folder, provider="cpu").generate([5, 6, 7], max_tokens=6, temperature=0).tokens


@pytest.mark.parametrize("folder", TOKENS)
def test_a_folder_answers_as_it_did(folder):
    before = contents(folder)
    assert Manifest.of(Path(folder)).format == 1
    assert tokens_of(folder) == TOKENS[folder] and contents(folder) == before


def test_a_nightly_record_is_still_the_one_to_beat():
    record = JobFolder(Path(), "it").last_accepted()
    assert record["intact"] and record["figures"]["size_bytes"] == 66966
    worse = record | {"figures": record["figures"] | {"kl": 1.0}}
    assert [text[:2] for text in regressions(worse, record, Tolerance(), STEADY)] == ["KL"]


def test_footprints_lead_to_their_models():
    assert len(read_footprints([Path("footprints")])) == 3
    done = command("olive-ext", "select", "footprints/dml.json", "--prefer", "size", "-o", "picked")
    assert done.returncode == 0, done.stderr
    assert tokens_of("picked") == TOKENS["dml"]
    assert command("olive-ext", "report", "footprints").returncode == 0


def test_a_folder_can_be_packaged_and_rebuilt(llama):
    done = command("olive-ext", "package", "split", "--for", "triton", "-o", "package")
    assert done.returncode == 0, done.stderr
    assert tokens_of(next(Path("package").rglob("stages.json")).parent) == TOKENS["split"]
    for folder in ("dml", "split"):
        assert contents(run("llama_v2_cpu", llama.path, folder)) == contents(run("llama_v2_cpu", llama.path, "clean"))
