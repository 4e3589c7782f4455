"""Keeping a model's calls apart from the program that makes them: its Torch settings, and its forks."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from jiuzhang_cli.errors import UsageError

FULL_PRECISION = ("ieee", "none")
OMP_PAUSE_SOFT = 1
MOST_ENDING_SECONDS = 2
START_AFRESH = 'Start processes with multiprocessing.get_context("spawn"), and load the model in each.'


class Setting(NamedTuple):
    """One of Torch's process-wide settings that changes results."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    harmless: tuple[Any, ...]  # any other value is replaced by the first of these


class OpenCalls:
    """The calls in progress, and how to give the program its settings back when they end."""

    def __init__(self, was_forked_in_one: bool = False) -> None:
        self.was_forked_in_one = was_forked_in_one
        self.lock = threading.RLock()
        self.undo_by_thread: dict[int, ExitStack] = {}
        self.callers: set[int] = set()  # the threads that have made a call, less those seen to have ended
        self.undo_for_process = ExitStack()
        self.program_threads: int | None = None  # Torch's count of threads before the first of these calls


_calls = OpenCalls()


@contextmanager
def isolated() -> Iterator[None]:
    """Mark a call into the library, and undo at its end whatever `configure_torch` changes inside it.

    Enter it before taking any lock. It raises in a process that was forked in the middle of another thread's call,
    where that thread's locks are held for ever and its work is half done. No other model is safe there either, since
    some of those locks are the whole process's, such as Python's on a module that is being imported.
    """
    calls = _calls
    if calls.was_forked_in_one:
        raise UsageError(
            f"This process was forked while another thread was using a model, so no model can run in it. {START_AFRESH}"
        )
    thread = threading.get_ident()
    if thread in calls.undo_by_thread:
        yield
        return
    with ExitStack() as undo:
        undo.callback(_end_call, thread)
        with calls.lock:
            calls.undo_by_thread[thread] = undo
            calls.callers.add(thread)
        yield


def configure_torch(device: str, threads: int) -> None:
    """Give Torch, if it has been imported, the settings that a model runs under on this device and thread.

    Outside `isolated`, the process is taken to be a command's own, and the settings stay.
    """
    if "torch" not in sys.modules:
        return
    import torch

    kind = device.partition(":")[0]
    undo = _calls.undo_by_thread.get(threading.get_ident())
    with _calls.lock:
        for setting in _process_settings(kind):
            if (value := setting.read()) not in setting.harmless:
                if undo:
                    _calls.undo_for_process.callback(setting.write, value)
                setting.write(setting.harmless[0])
        if undo and _calls.program_threads is None:
            _calls.program_threads = torch.get_num_threads()
        _set_threads(threads)
    if undo:
        _leave_thread_modes(kind, undo)


def _end_call(thread: int) -> None:
    with _calls.lock:
        _calls.undo_by_thread.pop(thread, None)
        if _calls.program_threads:
            _set_threads(_calls.program_threads)
        if not _calls.undo_by_thread:
            _calls.program_threads = None
            _calls.undo_for_process.close()


def _set_threads(count: int) -> None:
    """Set the calling thread's count. Torch keeps one for each, so two models on two threads each get their own."""
    import torch

    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@cache
def _process_settings(kind: str) -> list[Setting]:
    """List those that bear on this kind of device. A precision that others inherit comes before them."""
    import torch

    def attribute(owner: object, name: str, *harmless: Any) -> Setting:
        return Setting(partial(getattr, owner, name), partial(setattr, owner, name), harmless)

    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    settings = [attribute(backends, "fp32_precision", "none", "ieee")]
    precisions = [mkldnn.matmul, mkldnn.conv, *([cuda.matmul, cudnn.conv] if kind == "cuda" else [])]
    settings += [attribute(owner, "fp32_precision", *FULL_PRECISION) for owner in precisions]
    settings.append(attribute(mkldnn, "enabled", True))
    # Despite their names, these two choose the CPU's attention kernels too.
    settings.append(Setting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp, (True,)))
    settings.append(Setting(cuda.math_sdp_enabled, cuda.enable_math_sdp, (True,)))
    if kind == "cuda":
        settings.append(Setting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, (True,)))
        settings.append(attribute(cuda.matmul, "allow_fp16_accumulation", False))
        settings.append(attribute(cudnn, "benchmark", False))
    return settings


def _leave_thread_modes(kind: str, undo: ExitStack) -> None:
    """Switch off the modes that Torch keeps for the calling thread, until `undo` is closed."""
    import torch

    for autocast_kind in {"cpu", kind} & {"cpu", "cuda", "mps"}:
        if torch.is_autocast_enabled(autocast_kind):
            undo.enter_context(torch.autocast(autocast_kind, enabled=False))
    if torch.is_inference_mode_enabled():  # a tensor that is made in it cannot be written by a later call outside it
        undo.enter_context(torch.inference_mode(False))
    if torch.get_default_device().type != "cpu":
        undo.enter_context(torch.device("cpu"))
    flushes_denormals = sys.float_info.min / 2 == 0
    if flushes_denormals:
        undo.callback(torch.set_flush_denormal, True)
        torch.set_flush_denormal(False)


def _stop_openmp_threads() -> None:
    """End the forking thread's OpenMP workers, for which a child would wait for ever. Both sides start new ones."""
    extension = sys.modules.get("torch._C")
    if extension and (pause := getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None)):
        pause(OMP_PAUSE_SOFT)


def _wait_for_ending_threads() -> None:
    """Let callers that have just ended, and their OpenMP workers, finish leaving.

    `Thread.join` returns before they have freed MKL's buffers. A child would never get the lock that they hold.
    """
    ended = _calls.callers - {thread.ident for thread in threading.enumerate()}
    _calls.callers -= ended
    deadline = time.monotonic() + MOST_ENDING_SECONDS
    while ended and "torch" in sys.modules and _is_a_native_thread_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_a_native_thread_busy() -> bool:
    """Ask Linux about the threads that Python does not list."""
    listed = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError, IndexError):  # it has just gone
            if task.name not in listed and (task / "stat").read_bytes().rpartition(b")")[2].split()[0] in b"RD":
                return True
    return False


def _forget_other_threads() -> None:
    global _calls
    inherited = _calls
    if inherited.undo_by_thread.keys() - {threading.get_ident()}:
        _calls = OpenCalls(was_forked_in_one=True)
        inherited.undo_for_process.close()
    else:
        inherited.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_forget_other_threads)
    os.register_at_fork(before=_wait_for_ending_threads)
