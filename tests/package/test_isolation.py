"""A model and the program that calls it leave each other alone: Torch's settings, and forks."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import jiuzhang_cli as api
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.weights import Residency
from jiuzhang_cli.isolation import configure_torch, isolated
from jiuzhang_cli.model import Model
from tests.helpers.cases import cases

PRECISIONS = [torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.cuda.matmul]
PRECISIONS.append(torch.backends.cudnn.conv)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


@contextmanager
def switched(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


@contextmanager
def medium_precision():
    with switched(torch.set_float32_matmul_precision, "medium", "highest"):
        yield
    torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


PROGRAMS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": lambda: switched(torch.set_default_device, "meta", None),
    "inference mode": torch.inference_mode,
    "no grad": torch.no_grad,
    "matmul precision": medium_precision,
    "all precisions": lambda: switched(partial(setattr, torch.backends, "fp32_precision"), "bf16", "none"),
    "no oneDNN": lambda: switched(partial(setattr, torch.backends.mkldnn, "enabled"), False, True),
    "plain attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "no denormals": lambda: switched(torch.set_flush_denormal, True, False),
    "three threads": lambda: switched(torch.set_num_threads, 3, torch.get_num_threads()),
}


def torch_settings():
    return [
        *(torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(), sys.float_info.min / 2),
        *(torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled(), torch.get_rng_state().tolist()),
        *(owner.fp32_precision for owner in [torch.backends, *PRECISIONS]),
    ]


def drawer(name, **keywords):
    """Give a function that draws, and returns the decoder's last values before they are rounded to bytes."""
    last = {}

    def observe(event):
        if event.step.write == "image":
            last["image"] = event.buffers["image"].numpy().copy()

    model = Model(str(name), api.Options(threads=1), observer=observe)

    def draw():
        model.draw("a red apple", seed=1, steps=1, **keywords)
        return last.pop("image")

    return draw


def writer(name, **options):
    model = api.load(name, threads=1, **options)

    def write():
        answer = model.generate("hi", max_tokens=2, temperature=0, logprobs=3)
        return f"{answer.logprobs} {model.score('a pond at dusk').perplexity}"

    return write


@pytest.fixture(scope="module", params=["sticker", "sd", "text", "text in 16 bits"])
def work(request, sd, llama):
    """Give a function that loads a model and gives its call, and what that call returns with Torch untouched."""
    load = {
        "sticker": partial(drawer, "sticker"),
        "sd": partial(drawer, sd, size="32x32"),
        "text": partial(writer, llama, backend="reference"),
        "text in 16 bits": partial(writer, llama, dtype="bfloat16"),  # which runs the GPU's kernels
    }[request.param]
    return load, load()()


@pytest.mark.parametrize("program", PROGRAMS)
def test_neither_sides_torch_settings_reach_the_other(work, program):
    load, expected = work
    with switched(torch.set_num_threads, 2, torch.get_num_threads()):
        usual = torch_settings()
        with PROGRAMS[program]():
            before = torch_settings()
            call = load()
            assert np.array_equal(call(), expected)
            assert torch_settings() == before
        assert torch_settings() == usual
        assert np.array_equal(call(), expected)  # with the stages that were made under the program's settings


@pytest.mark.parametrize("program", ["float64", "bfloat16"])
def test_no_machine_follows_the_default_type(program):
    """That setting is the whole process's, so changing it for a call would reach the program's other threads."""
    for name, machine in MACHINES.items():
        for case in cases(name, 3) if machine.action != "update_cache" else ():
            expected = machine.compute(*case.reads, **case.attributes).clone()
            with PROGRAMS[program]():
                found = machine.compute(*case.reads, **case.attributes)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=name)


def test_overlapping_calls_and_failures_give_the_settings_back():
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    seen = []

    def second():
        first_is_in.wait()
        with isolated():
            configure_torch("cpu", 1)
            second_is_in.set()
            first_is_out.wait()
            seen.extend([torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision])
        seen.append(torch.get_num_threads())

    with medium_precision(), switched(torch.set_num_threads, 3, torch.get_num_threads()):
        before = torch_settings()
        thread = threading.Thread(target=second)
        thread.start()
        with pytest.raises(KeyboardInterrupt), isolated():
            configure_torch("cuda:0", 2)
            seen.append([owner.fp32_precision for owner in PRECISIONS])
            first_is_in.set()
            second_is_in.wait()
            raise KeyboardInterrupt
        first_is_out.set()
        thread.join()
        assert seen == [["ieee", "none", "ieee", "ieee"], 1, "ieee", 3] and torch_settings() == before


FORKS = """
import multiprocessing, sys, threading
import jiuzhang_cli as jz

def draw(seed, model=None):
    return (model or sticker).draw("a red apple", seed=seed, steps=1).images[0].tobytes()

def in_children(work, *arguments):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(work, arguments).get(120)

def refusal(work):
    try:
        work(1)
    except jz.UsageError as error:
        return str(error)

def draw_anew(seed):
    return draw(seed, jz.load("sticker", threads=2))

def while_paused(name, call, *works):
    is_inside, may_go_on = threading.Event(), threading.Event()
    model = jz.Model(name, jz.Options(), observer=lambda event: (is_inside.set(), may_go_on.wait()))
    globals()["busy"] = model
    thread = threading.Thread(target=call, args=[1], daemon=True)
    thread.start()
    is_inside.wait()
    assert all("spawn" in message for message in in_children(refusal, *works))
    may_go_on.set()
    thread.join()

def draw_busy(seed):
    return draw(seed, busy)

def write_busy(seed):
    return busy.generate("hi", max_tokens=2, seed=seed).text

def write(seed):
    return text.generate("hi", max_tokens=2, seed=seed).text

text = jz.load(sys.argv[1], threads=1, backend="reference")
answer = write(1)  # which is the first to import Torch
import torch
assert torch.get_num_threads() == 2
while_paused(sys.argv[1], write_busy, write_busy, write)
assert in_children(write, 1) == [answer]

sticker = jz.load("sticker", threads=2)
expected = [draw(1), draw(2)]
assert in_children(draw, 1, 2) == in_children(draw_anew, 1, 2) == expected
while_paused("sticker", draw_busy, draw_busy, draw, draw_anew)
assert in_children(draw, 1) == [draw(1)] == expected[:1]

for _ in range(8):  # a thread is still freeing MKL's buffers, under a lock, when it has been joined
    thread = threading.Thread(target=draw, args=[1])
    thread.start()
    thread.join()
    child = multiprocessing.get_context("fork").Process(target=draw, args=[1], daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
"""


@needs_fork
def test_a_fork_works_between_calls_and_is_refused_with_the_mend_during_one(llama):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    finished = subprocess.run([sys.executable, "-c", FORKS, llama], capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(("is_on_gpu", "mend"), [(True, "spawn"), (False, "Load it in this process")])
def test_a_gpu_and_streamed_weights_do_not_survive_a_fork(monkeypatch, is_on_gpu, mend):
    model = api.load("sticker")
    model.session.device.is_host = not is_on_gpu
    model.session.weights.cache.residency = Residency("resident" if is_on_gpu else "streamed")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(api.UsageError, match=mend):
        model.draw("a red apple")
