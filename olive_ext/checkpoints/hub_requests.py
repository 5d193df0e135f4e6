"""Requests to the Hugging Face Hub through its client's session, with retries and messages."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import get_session, hf_raise_for_status

from olive_ext.common.interruption import INTERRUPTED
from olive_ext.common.units import KIB
from olive_ext.errors import OliveExtError

_PAUSES = (0.2, 1, 2, 4, 8, 8, 16)
_LONGEST_PAUSE = 300
_CHUNK = 256 * KIB
_OF_FILES = (OSError, PermissionError, FileNotFoundError)


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_busy(error: Exception) -> bool:
    return (status := _status(error) or 0) in (408, 429) or status >= 500


def is_local(error: Exception) -> bool:
    """The client raises the errors of whichever HTTP library its version uses, so those are known by exclusion."""
    return isinstance(error, OliveExtError) or (type(error) in _OF_FILES and bool(getattr(error, "errno", None)))


def _pause_after(error: Exception, usual: float, reachable: bool) -> float | None:
    if _is_busy(error):
        headers = error.response.headers  # type: ignore[attr-defined]
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
            r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")
        )
        return min(int(asked[1]), _LONGEST_PAUSE) if asked else usual
    if _status(error) or is_local(error) or isinstance(error, hub_errors.OfflineModeIsEnabled):
        return None
    return usual if reachable or type(error).__name__ in ("ReadError", "RemoteProtocolError") else None


def retried[Answer](request: Callable[[], Answer], *, reachable: bool = True) -> Answer:
    """The client waits like this in its downloads of whole files, but not in its other calls.

    Until the Hub is known to be `reachable`, a connection that cannot be made means that there is no network.
    """
    for usual in _PAUSES:
        try:
            return request()
        except Exception as error:
            if (pause := _pause_after(error, usual, reachable)) is None:
                raise
        resume_at = time.monotonic() + pause
        while time.monotonic() < resume_at:
            if INTERRUPTED.wait(0.1):
                raise KeyboardInterrupt
    return request()


def explain(error: Exception, repo: str, otherwise: str = "") -> OliveExtError:
    if isinstance(error, hub_errors.GatedRepoError):
        message = f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
    elif isinstance(error, hub_errors.RevisionNotFoundError):
        message = f"{repo} has no such revision on the Hub. Check 'revision' in the input model's load_kwargs."
    elif _status(error) in (401, 403, 404):
        message = (
            f"The Hub has no model '{repo}' that you may read (HTTP {_status(error)}). Check the spelling; for a "
            f"private or gated model, run `hf auth login`. {otherwise}"
        )
    elif _is_busy(error):
        message = f"The Hub is too busy to give '{repo}' (HTTP {_status(error)}). Try again later. {otherwise}"
    else:
        message = (
            f"The Hub could not be reached for '{repo}', which is not wholly in its cache "
            f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder. {otherwise}"
        )
    return OliveExtError(message.strip())


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_local(error):
            raise
        raise explain(error, repo) from error


@contextmanager
def streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """A response and its body. The session follows redirects, and leaves the token out when one leaves the host."""
    session: Any = get_session()
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    is_httpx = callable(session.stream)  # releases before 1.0 use requests
    with session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as response:
        if response.status_code >= 400 and response.status_code != 416:
            _ = response.read() if is_httpx else response.content
            hf_raise_for_status(response)
        yield response, response.iter_bytes(_CHUNK) if is_httpx else response.iter_content(_CHUNK)
