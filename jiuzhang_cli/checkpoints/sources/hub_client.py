"""Calls to the Hugging Face hub's client, with a limit on waiting and a clear error for each failure."""

import errno
import os
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from httpx2 import HTTPError, Request, Response, Timeout
from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    logging,
    model_info,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from jiuzhang_cli.checkpoints.sources.hub_cache import COMMIT
from jiuzhang_cli.checkpoints.sources.source import Unreachable
from jiuzhang_cli.errors import JzError, ModelError, RunError

DEFAULT_TIMEOUT_SECONDS = 15
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

# When each request of the current call was first sent. The client's session is shared by the whole process, so this
# is None outside our own calls, and the hooks then do nothing.
_first_sent: ContextVar[dict[tuple[str, ...], float] | None] = ContextVar("first_sent", default=None)


class Listing(NamedTuple):
    commit: str
    files: set[str]


class HubClient:
    """The requests for one repository."""

    def __init__(self, repository: str, cache_root: Path) -> None:
        self.repository = repository
        self.cache_root = cache_root
        logging.set_verbosity_error()
        _limit_xet_waiting()

    def listing(self, revision: str) -> Listing:
        with self._call(revision):
            info = model_info(self.repository, revision=revision)
        return Listing(info.sha or "", {file.rfilename for file in info.siblings or ()})

    def size(self, revision: str, file: str) -> int:
        """Asked of the file itself, since some mirrors leave sizes out of the listing."""
        with self._call(revision):
            return get_hf_file_metadata(hf_hub_url(self.repository, file, revision=revision)).size or 0

    def read(self, revision: str, file: str, start: int, count: int) -> bytes:
        """Part of a file. Some mirrors answer with all of it, and are left as soon as that part has come."""
        url = hf_hub_url(self.repository, file, revision=revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        wanted = bytearray()
        with self._call(revision), get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                wanted += chunk[max(start - position, 0) :]
                position += len(chunk)
                if len(wanted) >= count:
                    break
        return bytes(wanted[:count])

    def download(self, revision: str, file: str, force: bool, shows_progress: bool) -> Path:
        with self._call(revision), nullcontext() if shows_progress else disable_progress_bars():
            path = hf_hub_download(
                self.repository, file, revision=revision, cache_dir=self.cache_root, force_download=force
            )
        return Path(path)

    @contextmanager
    def _call(self, revision: str) -> Iterator[None]:
        token = _first_sent.set({})
        try:
            hooks = get_session().event_hooks
            if _limit_waiting not in hooks["request"]:
                hooks["request"].append(_limit_waiting)
                hooks["response"].append(_refuse_rate_limit)
            yield
        except (HTTPError, OSError, RuntimeError, ValueError) as error:
            raise self._explained(error, revision) from error
        finally:
            _first_sent.reset(token)

    def _explained(self, error: BaseException, revision: str) -> JzError:
        name = self.repository
        # The client wraps the true cause when it cannot look a file up.
        if error.__cause__ and (type(error) is ValueError or isinstance(error, errors.LocalEntryNotFoundError)):
            error = error.__cause__
        if isinstance(error, errors.GatedRepoError):
            return ModelError(f"{name} is gated. Accept its terms on the hub and set HF_TOKEN.")
        if isinstance(error, errors.RevisionNotFoundError):
            # Publishers squash their history, which removes the commit that a cached model came from.
            is_commit = re.fullmatch(COMMIT, revision)
            advice = " If that is the one in the cache, `jz pull --force` moves on to the latest." if is_commit else ""
            return ModelError(f"{name} has no revision {revision!r}.{advice}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return ModelError(f"{name} is neither a folder here nor a model that you can read on the hub.")
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            advice = "Try again later" if status >= 500 else "Check the name, any `revision`, and HF_TOKEN"
            return Unreachable(f"The hub answered {status} for {name}. {advice}.")
        cause = _summary(error)
        if _is_disk_failure(error):
            return RunError(f"Cannot store {name} in the hub cache: {cause}. HF_HOME moves it.")
        if _arose_in_xet(error):
            return Unreachable(
                f"The hub's Xet storage refused {name} or cannot be reached: {cause}. "
                "HF_HUB_DISABLE_XET=1 downloads over plain HTTP."
            )
        return Unreachable(f"{name} is not in the cache, and the hub cannot be reached: {cause}.")


def timeout_seconds() -> int:
    """How long the hub may stay silent. The client's own setting for that, if it is set, takes the default's place."""
    return constants.HF_HUB_DOWNLOAD_TIMEOUT if "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ else DEFAULT_TIMEOUT_SECONDS


def _limit_waiting(request: Request) -> None:
    """Stop the client from repeating a request for minutes. A download that resumes further on is a new request."""
    first_sent = _first_sent.get()
    if first_sent is None:
        return
    now = time.monotonic()
    key = (request.method, str(request.url), request.headers.get("Range", ""))
    if now - first_sent.setdefault(key, now) >= timeout_seconds():
        raise ConnectionError(f"{request.url.host} gave no answer in {timeout_seconds()} seconds")
    request.extensions["timeout"] = Timeout(timeout_seconds()).as_dict()


def _refuse_rate_limit(response: Response) -> None:
    """The client would sleep through a rate limit, for minutes at a time."""
    if _first_sent.get() is not None and response.status_code == 429:
        raise Unreachable("The hub answered 429, too many requests. Try again later, or set HF_TOKEN.")


def _limit_xet_waiting() -> None:
    """Large files come from Xet storage, through a second client that takes its settings only from the environment.

    Left alone, it waits five minutes for each of six tries.
    """
    os.environ.setdefault("HF_XET_CLIENT_CONNECT_TIMEOUT", f"{timeout_seconds()}s")
    os.environ.setdefault("HF_XET_CLIENT_READ_TIMEOUT", f"{timeout_seconds()}s")
    os.environ.setdefault("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")


def _summary(error: BaseException) -> str:
    """The innermost cause, on one line. Addresses are cut to their host, since the rest may be a signed secret."""
    innermost = re.split(r"[Ee]rror: ", " ".join(str(error).split()))[-1]
    return re.sub(r"(https?://[^/\s]+)[^\s)]*", r"\1", innermost).rstrip(".")


def _is_disk_failure(error: BaseException) -> bool:
    """The clients raise OSError for the network too, though with no error number. Xet's gives the number as text."""
    if isinstance(error, OSError) and error.errno is not None:
        return not isinstance(error, ConnectionError | TimeoutError)
    return any(f"(os error {number})" in str(error) for number in DISK_ERRORS)


def _arose_in_xet(error: BaseException) -> bool:
    """The Xet client raises Python's plain exceptions, so only the place tells them from others."""
    return any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(error.__traceback__))
