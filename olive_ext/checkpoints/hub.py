"""Models on the Hugging Face Hub: headers are read in place, and only the files in use are downloaded."""

import io
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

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
_BUSY = (408, 429, 500, 502, 503, 504)
_PAUSES = (1, 2, 4, 8, 8)
_LONGEST_PAUSE = 300

Answer = TypeVar("Answer")
Token = str | bool | None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retried(request: Callable[[], Answer]) -> Answer:
    """The Hub's client waits like this for a busy server in its downloads, but not in its other calls."""
    for pause in _PAUSES:
        try:
            return request()
        except hub_errors.HfHubHTTPError as error:
            if _status(error) not in _BUSY:
                raise
            asked = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
    return request()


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
    elif _status(error) in _BUSY:
        message = f"The Hub is too busy to give '{repo}' (HTTP {_status(error)}). Try again later. {otherwise}"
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
    def __init__(self, repo: str, commit: str, filename: str, token: Token) -> None:
        self._repo, self._commit, self._filename, self._token = repo, commit, filename, token
        self.name = f"{repo}/{filename}"
        self._url = hub.hf_hub_url(repo, filename, revision=commit)
        cached = hub.try_to_load_from_cache(repo, filename, revision=commit)
        self._path = Path(cached) if isinstance(cached, str) else None
        if self._path:
            self.size = self._path.stat().st_size
        else:
            with _explained(repo):
                found = _retried(lambda: hub.get_hf_file_metadata(self._url, token=token, timeout=_TIMEOUT_SECONDS))
            self.size = found.size or 0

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
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        def request() -> bytes:
            response = get_session().get(
                self._url, headers=build_hf_headers(token=self._token) | headers, timeout=_TIMEOUT_SECONDS
            )
            hf_raise_for_status(response)
            return bytes(response.content if response.status_code == 206 else response.content[start:stop])

        with _explained(self._repo):
            return _retried(request)

    def fetch(self) -> Path:
        if self._path is None:
            with _explained(self._repo):
                path = hub.hf_hub_download(self._repo, self._filename, revision=self._commit, token=self._token)
            self._path = Path(path)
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
    def __init__(
        self, repo: str, commit: str, names: list[str], subfolder: str, token: Token, moved: tuple[Path, str] | None
    ) -> None:
        super().__init__()
        self._repo, self._token, self._moved = repo, token, moved
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.name, self.revision = f"{repo}/{subfolder}".rstrip("/"), commit
        self.names = [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]
        if subfolder and not self.names:
            raise OliveExtError(f"{repo} has no subfolder '{subfolder}'.")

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
        return HubFile(self._repo, self.revision, self._prefix + name, self._token)


def _snapshots(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots"


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def open_hub(repo: str, revision: str | None, otherwise: str, subfolder: str, token: Token) -> Repository:
    """The repository at `revision`, or its cached copy if the Hub cannot be reached."""
    revision = revision or "main"
    reference = _snapshots(repo).parent / "refs" / relative_name(revision, "'revision'")
    try:
        info = _retried(lambda: hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS, token=token))
    except Exception as error:
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = _snapshots(repo) / commit
        if isinstance(error, hub_errors.RevisionNotFoundError) or not snapshot.is_dir():
            raise _explain(error, repo, otherwise) from error
        say(f"The Hub gave no answer for {repo}, so its cached revision {commit[:12]} is used.")
        return HubRepository(repo, commit, files_under(snapshot), subfolder, token, None)
    assert info.sha
    if revision != info.sha and not (reference.is_file() and reference.read_text().strip() == info.sha):
        moved = reference, info.sha
    else:
        moved = None
    names = sorted(file.rfilename for file in info.siblings or ())
    return HubRepository(repo, info.sha, names, subfolder, token, moved)
