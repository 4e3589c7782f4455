"""The one protocol by which `against` and the benchmarks work in other processes."""

import os
import signal
from contextlib import ExitStack

import pytest

from jiuzhang_cli.errors import ModelError, RunError, UsageError
from jiuzhang_cli.inspection.child import Child, send_note

PEER = """
import os
from jiuzhang_cli.checkpoints.sources.hub_client import RateLimited
from jiuzhang_cli.errors import UsageError

class Counter:
    def __init__(self, note):
        self.note, self.count = note, 0

    def advance(self):
        print("a library's chatter")
        self.note("advancing")
        self.count += 1

    def refuse(self):
        raise UsageError("`size` is wrong.")

    def wait(self):
        raise RateLimited(7)

    def slip(self):
        raise LookupError("first line\\nsecond line")
"""


@pytest.fixture
def child(tmp_path):
    """Start a child whose package also holds the module `peer`."""
    (tmp_path / "peer.py").write_text(PEER)
    with ExitStack() as stack:
        child = Child("The peer", stack, needs="It needs 1 GB.")
        child._request(
            exec, f"import jiuzhang_cli.inspection as package; package.__path__.append({str(tmp_path)!r})", {}
        )
        yield child


def test_an_object_stays_and_its_notes_and_errors_come_back(child):
    notes = []
    child.note = notes.append
    child.keep("peer:Counter", send_note)
    child.ask("advance")
    with pytest.raises(UsageError, match="`size` is wrong"):
        child.ask("refuse")
    with pytest.raises(ModelError, match="^The hub answered 429, too many requests. Try again in 7 seconds,"):
        child.ask("wait")
    with pytest.raises(RunError, match="^The peer failed with LookupError: first line$"):
        child.ask("slip")
    child.ask("advance")
    assert (child.ask("count"), notes) == (2, ["advancing"] * 2)


def test_a_child_that_exits_is_reported_by_its_last_words(child):
    with pytest.raises(RunError, match="^The peer failed: no such device$"):
        child.call("child:sys.exit", "no such device")


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="it sends signals, and waits for their effect")
@pytest.mark.parametrize(("name", "message"), [("SIGKILL", "was killed.*It needs 1 GB"), ("SIGTERM", "crashed: Term")])
def test_a_child_that_is_killed_between_requests(child, name, message):
    pid = child.call("child:os.getpid")
    os.kill(pid, getattr(signal, name))
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(RunError, match=message):
        child.call("child:os.getpid")
