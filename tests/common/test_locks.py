"""A folder's lock, while other runs make and remove the same folders."""

import os
import sys
from pathlib import Path

import pytest
from filelock import Timeout

from olive_ext.common.files import locked, make_folder
from olive_ext.errors import OliveExtError


def contested(tmp_path, monkeypatch, there, moment):
    """A folder of which `there` exists, and which another run removes with its parents after that many mkdirs."""
    folder, mkdir, calls = tmp_path / "cache/models/key", os.mkdir, []
    (tmp_path / there).mkdir(parents=True, exist_ok=True)

    def raced(path, *arguments):
        try:
            mkdir(path, *arguments)
        finally:
            calls.append(path)
            if len(calls) == moment:
                for made in filter(os.path.isdir, (folder, folder.parent, folder.parent.parent)):
                    made.rmdir()

    monkeypatch.setattr(os, "mkdir", raced)
    return folder


@pytest.mark.parametrize(
    ("there", "moment"),
    [
        (there, moment)
        for depth, there in enumerate(["cache/models/key", "cache/models", "cache", ""])
        for moment in range(1, max(2, 2 * depth))
    ],
)
def test_the_lock_is_taken_whenever_another_run_removes_the_folders(tmp_path, monkeypatch, there, moment):
    with locked(contested(tmp_path, monkeypatch, there, moment)):
        monkeypatch.undo()
        with pytest.raises(Timeout), locked(tmp_path / "cache/models/key", wait=False):
            pass


@pytest.mark.parametrize("moment", range(1, 5))
def test_a_folder_is_made_though_another_run_removes_its_parents(tmp_path, monkeypatch, moment):
    folder = contested(tmp_path, monkeypatch, "", moment)
    make_folder(folder)
    assert folder.is_dir()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a working folder, and links need a privilege")
class TestAFolderThatCanNeverBeMade:
    def test_under_a_working_folder_that_is_gone(self, tmp_path, monkeypatch):
        (tmp_path / "gone").mkdir()
        monkeypatch.chdir(tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        with pytest.raises(FileNotFoundError), locked(Path("out")):
            pass

    @pytest.mark.parametrize("name", ["link", "link/out"])
    def test_behind_a_broken_link(self, tmp_path, name):
        (tmp_path / "link").symlink_to(tmp_path / "unmounted")
        with pytest.raises(OliveExtError, match=r"link is a link to .*unmounted"), locked(tmp_path / name):
            pass
