"""Models on the Hugging Face Hub: headers are read in place, and only the files in use are downloaded."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers

from olive_ext.checkpoints.hub_requests import explain, explained, is_local, retried, streamed
from olive_ext.checkpoints.remote import RemoteFile, Sink
from olive_ext.checkpoints.repository import Repository
from olive_ext.common.console import say
from olive_ext.common.files import files_under, stamp
from olive_ext.errors import OliveExtError
from olive_ext.formats.paths import relative_name
from olive_ext.weights.blob import Blob

_TIMEOUT_SECONDS = 10

Token = str | bool | None


class _CutShort(Exception):
    pass


class HubFile(RemoteFile):
    def __init__(self, repo: str, commit: str, filename: str, token: Token) -> None:
        self._repo, self._commit, self._filename, self._token = repo, commit, filename, token
        self.name = f"{repo}/{filename}"
        self._url = hub.hf_hub_url(repo, filename, revision=commit)
        self._versions: dict[tuple[str, str], str] = {}
        """What each host first said of the file's identity."""
        cached = hub.try_to_load_from_cache(repo, filename, revision=commit)
        self._path = Path(cached) if isinstance(cached, str) else None
        if self._path:
            self.size = self._path.stat().st_size
        else:
            with explained(repo):
                found = retried(lambda: hub.get_hf_file_metadata(self._url, token=token, timeout=_TIMEOUT_SECONDS))
            self.size, self._etag = found.size or 0, found.etag

    @property
    def stamp(self) -> str:  # type: ignore[override]
        return stamp(self._path) if self._path else f"{self._commit}-{self._etag}"

    @property
    def path(self) -> Path | None:
        return self._path

    def _start_of(self, response: Any) -> int:
        """Where in the file the response begins. Refuses one from another file than the earlier ones."""
        part = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", response.headers.get("Content-Range", ""))
        size = int(part[2] if part else response.headers.get("Content-Length", self.size))
        versions = {
            (urlsplit(str(hop.url)).netloc, key): hop.headers[key]
            for hop in (*response.history, response)
            for key in ("X-Repo-Commit", "X-Linked-Etag", *(["ETag"] if hop is response else []))
            if key in hop.headers
        }
        if size != self.size or any(self._versions.setdefault(key, one) != one for key, one in versions.items()):
            how = f"has {size:,} bytes, not {self.size:,}" if size != self.size else "changed"
            raise OliveExtError(
                f"{self.name} {how} at the revision {self._commit[:12]}. The Hub or a proxy before it serves a file "
                "that is cut short or replaced. Run again later, or download the model and give its folder."
            )
        self.serves_ranges &= bool(part)
        return int(part[1] or 0) if part else 0

    def copy_range(self, start: int, stop: int, sink: Sink) -> None:
        def request() -> None:
            nonlocal start
            asked, headers = start, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            try:
                with streamed(self._url, build_hf_headers(token=self._token) | headers) as (response, chunks):
                    position = self._start_of(response)
                    for chunk in chunks if position <= start else ():
                        sink(useful := chunk[start - position : stop - position])
                        start, position = start + len(useful), position + len(chunk)
                        if position > stop:
                            break
            except Exception as error:
                if start == asked or is_local(error):
                    raise
            if start == asked:
                raise _CutShort

        with explained(self._repo):
            while start < stop:  # a connection that drops after it has brought something is no failure
                retried(request)

    def fetch(self) -> Path:
        if self._path is None:
            with explained(self._repo):
                path = hub.hf_hub_download(self._repo, self._filename, revision=self._commit, token=self._token)
            self._path = Path(path)
        return self._path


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
        info = retried(
            lambda: hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS, token=token),
            reachable=False,
        )
    except Exception as error:
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = _snapshots(repo) / commit
        if isinstance(error, hub_errors.RevisionNotFoundError) or not snapshot.is_dir():
            raise explain(error, repo, otherwise) from error
        say(f"The Hub gave no answer for {repo}, so its cached revision {commit[:12]} is used.")
        return HubRepository(repo, commit, files_under(snapshot), subfolder, token, None)
    assert info.sha
    if revision != info.sha and not (reference.is_file() and reference.read_text().strip() == info.sha):
        moved = reference, info.sha
    else:
        moved = None
    names = sorted(file.rfilename for file in info.siblings or ())
    return HubRepository(repo, info.sha, names, subfolder, token, moved)
