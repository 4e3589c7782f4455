"""A limit on how long Python code may run for a stranger's input, such as a chat template or a schema."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import CO_GENERATOR
from time import monotonic, thread_time
from typing import Any


class LimitExceeded(BaseException):
    """Raised at a limit. It is not an Exception, because libraries swallow those in places."""


@contextmanager
def time_limit(seconds: float, looping_file: str | None = None) -> Iterator[None]:
    """Raise `LimitExceeded` once this thread has used so much CPU time. A busy machine therefore fails nothing.

    Python's trace hook sees each call, and each line of `looping_file`. Unlike a signal, it works in any thread.
    """
    deadline = thread_time() + seconds
    earliest = monotonic() + seconds  # this clock is much quicker to read

    def on_event(frame: Any, event: str, argument: Any) -> Any:
        # A generator is also entered to be thrown away. An error raised then would be lost, and this hook with it.
        may_be_closing = event != "line" and frame.f_code.co_flags & CO_GENERATOR
        if not may_be_closing and monotonic() > earliest and thread_time() > deadline:
            raise LimitExceeded(f"it ran for more than {seconds:.2g} seconds")
        return on_event if frame.f_code.co_filename == looping_file else None

    earlier_hook = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(earlier_hook)
