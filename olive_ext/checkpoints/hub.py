"""Models on the Hugging Face Hub: headers are read in place, and only the files in use are downloaded."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from olive_ext.checkpoints.repository import Repository
from olive_ext.common.console import say
from olive_ext.common.files import files_under, stamp
from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.paths import relative_name
from olive_ext.weights.blob import Blob

_TIMEOUT_SECONDS = 10
_RANGE_BYTES = 64 * KIB


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(error: Exception, repo: str, otherwise: str = "") -> OliveExtError:
    if isinstance(error, hub_errors.GatedRepoError):
        message = f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
    elif isinstance(error, hub_errors.RevisionNotFoundError):
        message = f"{repo} has no such revision on the Hub. Check 'revision' in the input model's load_kwargs."
    elif _status(error) in (401, 403, 404):
        message = (
            f"The Hub has no model '{repo}' that you may read (HTTP {_status(error)}). Check the spelling; for a "
            f"private or gated model, run `hf auth login`. {otherwise}"
        )
    else:
        message = (
            f"The Hub could not be reached for '{repo}', which is not wholly in its cache "
            f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder. {otherwise}"
        )
    return OliveExtError(message.strip())


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client raises the errors of whichever HTTP library its version uses
        if type(error) is OSError and error.errno:
            raise
        raise _explain(error, repo) from error


class HubFile(Blob):
    def __init__(self, repo: str, commit: str, filename: str) -> None:
        self._repo, self._commit, self._filename = repo, commit, filename
        self.name = f"{repo}/{filename}"
        self._url = hub.hf_hub_url(repo, filename, revision=commit)
        cached = hub.try_to_load_from_cache(repo, filename, revision=commit)
        self._path = Path(cached) if isinstance(cached, str) else None
        if self._path:
            self.size = self._path.stat().st_size
        else:
            with _explained(repo):
                self.size = hub.get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS).size or 0

    @property
    def stamp(self) -> str:  # type: ignore[override]
        return stamp(self._path) if self._path else self._commit

    @property
    def path(self) -> Path | None:
        return self._path

    def open(self) -> BinaryIO:
        if self._path:
            return self._path.open("rb")
        return io.BufferedReader(_Remote(self), _RANGE_BYTES)

    def read_range(self, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _explained(self._repo):
            response = get_session().get(self._url, headers=headers, timeout=_TIMEOUT_SECONDS)
            hf_raise_for_status(response)
        return bytes(response.content if response.status_code == 206 else response.content[start:stop])

    def fetch(self) -> Path:
        if self._path is None:
            with _explained(self._repo):
                self._path = Path(hub.hf_hub_download(self._repo, self._filename, revision=self._commit))
        return self._path


class _Remote(io.RawIOBase):
    """A file on the Hub, read by ranges. Unlike HfFileSystem, it needs no listing of the repository for each file."""

    def __init__(self, file: HubFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        data = self._file.read_range(self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class HubRepository(Repository):
    def __init__(self, repo: str, commit: str, names: list[str], moved: tuple[Path, str] | None = None) -> None:
        super().__init__()
        self.name, self.revision, self.names = repo, commit, names
        self._moved = moved

    def fetch(self) -> None:
        super().fetch()
        # Files are fetched by commit, so that all are of one revision. The client then leaves the branch's record
        # in its cache alone, and an offline run needs that record. It moves only once every file is here.
        if self._moved:
            reference, commit = self._moved
            with suppress(OSError):  # a read-only cache
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)

    def _find(self, name: str, referrer: str | None) -> Blob:
        assert self.revision
        if referrer:
            name = posixpath.join(posixpath.dirname(referrer), relative_name(name, f"{self.name}/{referrer}"))
        return HubFile(self.name, self.revision, name)


def _snapshots(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots"


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def open_hub(repo: str, revision: str | None, otherwise: str) -> Repository:
    """The repository at `revision`, or its cached copy if the Hub cannot be reached."""
    revision = revision or "main"
    reference = _snapshots(repo).parent / "refs" / relative_name(revision, "'revision'")
    try:
        info = hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = _snapshots(repo) / commit
        if isinstance(error, hub_errors.RevisionNotFoundError) or not snapshot.is_dir():
            raise _explain(error, repo, otherwise) from error
        say(f"The Hub gave no answer for {repo}, so its cached revision {commit[:12]} is used.")
        return HubRepository(repo, commit, files_under(snapshot))
    assert info.sha
    if revision != info.sha and not (reference.is_file() and reference.read_text().strip() == info.sha):
        moved = reference, info.sha
    else:
        moved = None
    return HubRepository(repo, info.sha, sorted(file.rfilename for file in info.siblings or ()), moved)
