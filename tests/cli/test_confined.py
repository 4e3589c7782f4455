"""Running in a sandbox, or under tight limits."""

import errno
import itertools
import mmap
import threading
from pathlib import Path

import pytest

import jiuzhang_cli
from jiuzhang_cli import system
from jiuzhang_cli.backends.cpu import cache
from jiuzhang_cli.cli.main import explained
from tests.helpers.scripts import run_python


@pytest.mark.skipif(not system.IS_LINUX, reason="it stands in for Linux's files")
@pytest.mark.parametrize("missing", [b"VmHWM", b"VmRSS", b"MemAvailable"])
def test_a_kernel_may_leave_out_a_figure(jz, llama, monkeypatch, missing):
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path).replace(missing + b":", b"Other:"))
    assert jz("trace", "--json", "gen-text", "hi", "-m", llama, "-n", 1).json["measured_bytes"] is not None
    assert min(system.peak_resident_bytes(), system.resident_bytes(), system.available_bytes()) > 1 << 20


def test_a_home_where_no_cache_can_be_made_gets_a_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # permissions would not stop the superuser
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("JZ_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    notes = []
    (code,) = cache.object_code([cache.Routine("rowwise.copy")], 1, notes.append)
    assert b"rowwise.copy" in code and "JZ_CACHE" in notes[-1]


def test_threads_that_cannot_start_are_named_and_the_model_works_once_they_can(llama, monkeypatch):
    model = jiuzhang_cli.load(llama, threads=5)
    start, count = threading.Thread.start, itertools.count()

    def start_only_two(thread):
        if thread.name.startswith("jz-kernels") and next(count) >= 2:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch, pytest.raises(jiuzhang_cli.RunError, match="3 of 5 threads.*ulimit"):
        patch.setattr(threading.Thread, "start", start_only_two)
        model.generate("hi", max_tokens=2)
    expected = jiuzhang_cli.load(llama).generate("hi", max_tokens=2)
    assert model.generate("hi", max_tokens=2).token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("can't start new thread"), "ulimit"),
        (RuntimeError("std::bad_alloc"), "Out of memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "Out of memory"),
    ],
)
def test_a_limit_that_is_met_elsewhere_is_named(error, words):
    assert words in str(explained(error))


@pytest.mark.skipif(not system.IS_LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_all_that_is_said_to_be_available_under_a_limit_can_be_mapped(kind):
    script = """
import mmap, resource, sys
from jiuzhang_cli import system
resource.setrlimit(getattr(resource, sys.argv[1]), (200 << 20, 200 << 20))
print(len(mmap.mmap(-1, system.available_bytes() - (2 << 20), flags=mmap.MAP_PRIVATE)) >> 20)
"""
    finished = run_python(script, kind)
    assert finished.returncode == 0 and 100 < int(finished.stdout) < 200, finished.stderr


def test_weights_that_cannot_be_mapped_are_not_called_damaged(jz, llama, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    jz("gen-text", "hi", "-m", llama).refuses(4, "model.safetensors", "ulimit -v")
