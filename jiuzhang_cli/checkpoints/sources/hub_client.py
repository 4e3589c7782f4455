"""Calls to the Hugging Face hub's client, with a limit on waiting and a clear error for each failure."""

import errno
import math
import os
import re
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar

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
from jiuzhang_cli.errors import JzError, ModelError, Note, RunError

TIMEOUT_SECONDS = 15
LARGE_TIMEOUT_SECONDS = 60
# The hub counts requests over five minutes.
LONGEST_LARGE_WAIT_SECONDS = 600
MOST_WAITS = 5
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


Result = TypeVar("Result")


@dataclass
class Call:
    """One call to the client. A large download is patient, since giving up on it loses what has come so far."""

    is_large: bool
    note: Note
    first_sent: dict[tuple[str, ...], float] = field(default_factory=dict)  # when, for each of its requests


# The client's session is shared by the whole process. Outside our own calls this is None, and the hooks do nothing.
_current: ContextVar[Call | None] = ContextVar("hub_call", default=None)


class RateLimited(Unreachable):
    """The hub refuses requests for a while."""

    def __init__(self, seconds: int | None) -> None:
        when = "later" if seconds is None else f"in {seconds} seconds"
        super().__init__(f"The hub answered 429, too many requests. Try again {when}, or set HF_TOKEN.")
        self.seconds = seconds


class Listing(NamedTuple):
    commit: str
    files: set[str]


class HubClient:
    """The requests for one repository."""

    def __init__(self, repository: str, cache_root: Path, note: Note) -> None:
        self.repository = repository
        self.cache_root = cache_root
        self.note = note
        logging.set_verbosity_error()

    def listing(self, revision: str) -> Listing:
        info = self._called(revision, lambda: model_info(self.repository, revision=revision))
        return Listing(info.sha or "", {file.rfilename for file in info.siblings or ()})

    def size(self, revision: str, file: str) -> int:
        """Ask the file itself for its size, since some mirrors leave sizes out of the listing."""
        return self._called(revision, lambda: get_hf_file_metadata(self._url(revision, file))).size or 0

    def read(self, revision: str, file: str, start: int, count: int) -> bytes:
        return self._called(revision, lambda: _read_part(self._url(revision, file), start, count))

    def download(self, revision: str, file: str, force: bool, is_large: bool) -> Path:
        def fetch() -> str:
            with nullcontext() if is_large else disable_progress_bars():
                return hf_hub_download(
                    self.repository, file, revision=revision, cache_dir=self.cache_root, force_download=force
                )

        return Path(self._called(revision, fetch, is_large))

    def _url(self, revision: str, file: str) -> str:
        return hf_hub_url(self.repository, file, revision=revision)

    def _called(self, revision: str, function: Callable[[], Result], is_large: bool = False) -> Result:
        """Call the client, and call it again after each rate limit that is worth waiting out."""
        for _ in range(MOST_WAITS):
            call = Call(is_large, self.note)
            try:
                return self._called_once(revision, function, call)
            except RateLimited as limit:
                time.sleep(_agreed_wait(call, limit))
        return self._called_once(revision, function, Call(is_large, self.note))

    def _called_once(self, revision: str, function: Callable[[], Result], call: Call) -> Result:
        token = _current.set(call)
        try:
            hooks = get_session().event_hooks
            if _limit_waiting not in hooks["request"]:
                hooks["request"].append(_limit_waiting)
                hooks["response"].append(_meet_rate_limit)
            return function()
        except (HTTPError, OSError, RuntimeError, ValueError) as error:
            raise self._explained(error, revision) from error
        finally:
            _current.reset(token)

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


def _read_part(url: str, start: int, count: int) -> bytes:
    """Read part of a file. Some mirrors answer with all of it, and are left as soon as that part has come."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    wanted = bytearray()
    with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            wanted += chunk[max(start - position, 0) :]
            position += len(chunk)
            if len(wanted) >= count:
                break
    return bytes(wanted[:count])


def _timeout_seconds(call: Call) -> int:
    """Say how long the hub may stay silent. The client's own setting, if it is set, takes the default's place."""
    if "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ:
        return constants.HF_HUB_DOWNLOAD_TIMEOUT
    return LARGE_TIMEOUT_SECONDS if call.is_large else TIMEOUT_SECONDS


def _limit_waiting(request: Request) -> None:
    """Stop the client from repeating a small request for minutes. A large download keeps all of its retries."""
    call = _current.get()
    if call is None:
        return
    seconds = _timeout_seconds(call)
    request.extensions["timeout"] = Timeout(seconds).as_dict()
    now = time.monotonic()
    key = (request.method, str(request.url), request.headers.get("Range", ""))
    if not call.is_large and now - call.first_sent.setdefault(key, now) >= seconds:
        raise ConnectionError(f"{request.url.host} gave no answer in {seconds} seconds")


def _meet_rate_limit(response: Response) -> None:
    """End the call at a rate limit, unless that would lose part of a large file. Then the client waits and resumes."""
    call = _current.get()
    if call is None or response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return
    limit = RateLimited(_seconds_asked_for(response))
    if not (call.is_large and response.request.method == "GET"):
        raise limit
    response.headers["Retry-After"] = str(_agreed_wait(call, limit))  # the client reads only this form of it


def _seconds_asked_for(response: Response) -> int | None:
    """Read the hub's own header, or else the standard one, which holds seconds or a date."""
    if spent := re.search(r"\br=0;\s*t=(\d{1,9})", response.headers.get("RateLimit", "")):
        return int(spent[1])
    stated = response.headers.get("Retry-After", "")
    try:
        seconds = int(stated) if stated.isdecimal() else parsedate_to_datetime(stated).timestamp() - time.time()
    except ValueError:
        return None
    return max(math.ceil(seconds), 0)


def _agreed_wait(call: Call, limit: RateLimited) -> int:
    """Give the seconds to wait, and say so. Raise if the wait is too long for this kind of call."""
    seconds = limit.seconds
    if seconds is None and call.is_large:
        seconds = TIMEOUT_SECONDS
    if seconds is None or seconds > (LONGEST_LARGE_WAIT_SECONDS if call.is_large else TIMEOUT_SECONDS):
        raise limit
    call.note(f"The hub has had too many requests. Waiting {seconds} s.")
    return seconds


def _summary(error: BaseException) -> str:
    """Give an error's innermost cause, on one line. Cut addresses to their host, as the rest may be a secret."""
    innermost = re.split(r"[Ee]rror: ", " ".join(str(error).split()))[-1]
    return re.sub(r"(https?://[^/\s]+)[^\s)]*", r"\1", innermost).rstrip(".")


def _is_disk_failure(error: BaseException) -> bool:
    """Tell a failure of the disk from one of the network.

    The clients raise OSError for the network too, though with no error number. Xet's gives the number as text.
    """
    if isinstance(error, OSError) and error.errno is not None:
        return not isinstance(error, ConnectionError | TimeoutError)
    return any(f"(os error {number})" in str(error) for number in DISK_ERRORS)


def _arose_in_xet(error: BaseException) -> bool:
    """Say whether the Xet client raised the error. It raises Python's plain exceptions, so only the place tells."""
    return any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(error.__traceback__))
