"""Choosing a device, and the self-check. Stand-ins keep their tensors on the CPU, and have real GPUs' faults."""

import json
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jiuzhang_cli
from jiuzhang_cli import system
from jiuzhang_cli.backends.gpu import kernels, self_check
from jiuzhang_cli.backends.gpu.devices import Cuda, Gpu, Mps
from jiuzhang_cli.backends.reference.backend import ReferenceBackend
from jiuzhang_cli.checkpoints.weights import RandomWeights
from jiuzhang_cli.engine.builder import Builder, call
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.runtime import devices
from jiuzhang_cli.runtime.devices import find_device
from tests.helpers import checkpoints, gguf_files
from tests.helpers.scripts import run_python

aten = torch.ops.aten
PRODUCTS_IN_PLACE = (aten.mm.out, aten.addmm.out)


class StandIn(Gpu):
    description = "stand-in"
    version = "1"

    def driver(self):
        return self.version


class StandInMps(StandIn):
    shares_arena = Mps.shares_arena
    most_elements = Mps.most_elements


class Faulty(TorchDispatchMode):
    """Passes every call of Torch's, and its arguments, through `fault`."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.fault(function, args, kwargs or {})


def discards_products(function, args, kwargs):
    return kwargs["out"] if function in PRODUCTS_IN_PLACE else function(*args, **kwargs)


def as_macos_14(function, args, kwargs):
    """Imitate macOS 14, where a product that is written to a view with a storage offset goes to a temporary."""
    is_lost = function in PRODUCTS_IN_PLACE and kwargs["out"].storage_offset()
    return kwargs["out"] if is_lost else function(*args, **kwargs)


def spoiling(name, dtype, factor):
    """Make a fault that scales the result of one operation in one type. The reference never works in 16 bits."""

    def fault(function, args, kwargs):
        result = function(*args, **kwargs)
        first = tree_leaves(result)[0]
        if name in function.__name__ and first.dtype == dtype:
            first.mul_(factor)
        return result

    return fault


@pytest.fixture
def verdicts(tmp_path, monkeypatch):
    """Give the folder of verdicts, empty, on a machine that seems to have a GPU's driver."""
    monkeypatch.setattr("jiuzhang_cli.backends.gpu.self_check.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(devices, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="linux"))  # where `auto` may give text a GPU
    return tmp_path / "devices"


@pytest.fixture
def plug_in(verdicts, monkeypatch):
    def plug(gpu):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(devices, "open_gpu", lambda name, threads: gpu)
        return gpu

    return plug


@pytest.fixture
def checks(monkeypatch):
    """List the devices on which the self-check was asked for. It passes at once."""
    checked = []
    monkeypatch.setattr(self_check, "disagreement", checked.append)
    return checked


def test_a_sound_gpu_passes_with_room_to_spare(monkeypatch):
    monkeypatch.setattr(self_check, "TOLERANCES", {dtype: t / 3 for dtype, t in self_check.TOLERANCES.items()})
    assert self_check.disagreement(StandIn()) is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (discards_products, "products in float32"),
        (as_macos_14, "products in float32"),
        (spoiling("convolution", torch.float16, 1.05), "convolutions in float16"),
        (spoiling("attention", torch.bfloat16, 0.8), "attention in bfloat16"),
        (spoiling("index_put", torch.bfloat16, 0), "cached decoding in bfloat16"),
        (spoiling("mm", torch.float16, torch.nan), "in float16 are not numbers"),
    ],
)
def test_the_self_check_finds_each_kind_of_fault(fault, words):
    with Faulty(fault):
        assert words in self_check.disagreement(StandIn())


def skips_triu(function, args, kwargs):
    return args[0] if function is aten.triu.default else function(*args, **kwargs)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (spoiling("gelu", torch.float32, 1.01), "activations"),
        (skips_triu, "a sliding window"),
        (spoiling("solve_triangular", torch.float32, 1.01), "a recurrent state"),
    ],
)
def test_the_self_check_finds_faults_that_only_some_families_would_meet(monkeypatch, fault, words):
    """The reference makes these same calls, so only the GPU's launches have the fault."""
    bind = kernels.launch

    def run_with_fault(launch):
        with Faulty(fault):
            launch()

    monkeypatch.setattr(kernels, "launch", lambda *arguments: partial(run_with_fault, bind(*arguments)))
    assert f"{words} in float32" in self_check.disagreement(StandIn())


def test_a_type_that_the_gpu_lacks_is_not_held_against_it(monkeypatch):
    monkeypatch.setattr(StandIn, "supports", lambda _, dtype: dtype == "float32")
    with Faulty(spoiling("mm", torch.bfloat16, 0)):
        assert self_check.disagreement(StandIn()) is None


def test_a_gpu_that_discards_products_is_passed_over_or_refused(jz, llama, plug_in):
    command = ["gen-text", "hi", "-m", llama, "-n", 4, "--ignore-eos", "--json"]
    plug_in(StandIn())
    with Faulty(discards_products):
        jz(*command, "--device", "cuda").refuses(4, "self-check", "products", "cpu")
    remembered = jz(*command, "--device", "auto")
    assert "failed its self-check" in remembered.stderr and "Running on the CPU" in remembered.stderr
    assert remembered.json["token_ids"] == jz(*command, "--device", "cpu").json["token_ids"]


def test_mps_loses_no_product_below_macos_15(jz, llama, plug_in):
    command = ["gen-text", "hi", "-m", llama, "-n", 4, "--ignore-eos", "--json", "--logprobs", 2, "--dtype", "float32"]
    expected = jz(*command, "--device", "cpu", "--backend", "reference").json
    plug_in(StandInMps())
    with Faulty(as_macos_14):
        found = jz(*command, "--device", "mps").json
    np.testing.assert_allclose(found["logprobs"], expected["logprobs"], atol=1e-4)


def test_on_mps_no_storage_has_more_elements_than_one_pond(monkeypatch):
    """At full size, as in the VAE for a large picture: every pond is within MPS's limit, and their arena is not."""
    builder = Builder("decode", "vae")
    x = builder.input("x", 1, 2048, 2048, 288)
    plan = builder.finish(y=x + call("tanh", call("silu", x)))

    def most_elements(gpu):
        gpu.name = "meta"
        stage = Scheduler(ReferenceBackend(), device=gpu).load(plan, RandomWeights("vae", {}))
        return max(buffer.torch().untyped_storage().nbytes() // 4 for buffer in stage.storage.values())

    assert most_elements(Mps()) <= 2**31 - 1 < most_elements(StandIn())


def test_a_pond_past_the_limit_of_mps_is_refused_by_size():
    builder = Builder("decode", "vae")
    plan = builder.finish(y=call("silu", builder.input("x", 1, 4096, 4096, 288)))
    with pytest.raises(devices.RunError, match="4,831,838,208 values"):
        Scheduler(ReferenceBackend(), device=Mps()).load(plan, RandomWeights("vae", {}))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine's MPS may work")
def test_mps_that_is_reported_and_cannot_allocate(jz, llama, verdicts, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    outcome = jz("gen-text", "hi", "-m", llama, "-n", 1, "--device", "auto")
    assert outcome.code == 0 and "mps cannot be used" in outcome.stderr and "Running on the CPU" in outcome.stderr
    jz("gen-text", "hi", "-m", llama, "--device", "mps").refuses(4, "mps cannot be used")
    assert not verdicts.exists()


def test_a_verdict_lasts_until_the_device_driver_or_version_changes(plug_in, checks, monkeypatch):
    gpu = plug_in(StandIn())
    changes = [(gpu, "version"), (gpu, "description"), (torch, "__version__")]
    for count, (owner, name) in enumerate(changes, 1):
        assert find_device("auto") is find_device("cuda") is gpu and len(checks) == count
        monkeypatch.setattr(owner, name, "another")
    assert find_device("auto") is gpu and len(checks) == len(changes) + 1


@pytest.mark.parametrize("damage", [b"", b'{"fau', b"[]", b"{}", b"null", b"\xff\0"])
def test_a_damaged_verdict_is_reached_again(plug_in, checks, verdicts, damage):
    gpu = plug_in(StandIn())
    find_device("auto")
    (file,) = verdicts.iterdir()
    file.write_bytes(damage)
    assert find_device("auto") is gpu and len(checks) == 2 and json.loads(file.read_text())["fault"] is None


def test_a_cache_that_cannot_be_written_costs_only_the_check(plug_in, checks, verdicts):
    verdicts.write_text("a file, where the folder should be")
    gpu = plug_in(StandIn())
    assert find_device("auto") is find_device("auto") is gpu and len(checks) == 2


def test_auto_prefers_cuda_then_mps_and_an_absent_device_is_refused(jz, llama, verdicts, monkeypatch):
    monkeypatch.setattr("jiuzhang_cli.backends.gpu.self_check.fault_of", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    for cuda, mps, kind in [(True, True, Cuda), (False, True, Mps), (False, False, Device)]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert type(find_device("auto")) is kind and type(find_device("cpu")) is Device
        for absent in ["cuda:2", *["cuda"] * (not cuda), *["mps"] * (not mps)]:
            jz("gen-text", "hi", "-m", llama, "--device", absent).refuses(2, absent)
    assert torch.backends.cudnn.allow_tf32  # it is switched off only while a model runs


def test_a_gpu_that_torch_cannot_drive_is_passed_over_or_refused(jz, llama, verdicts, monkeypatch):
    def fail(index):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", fail)
    outcome = jz("gen-text", "hi", "-m", llama, "-n", 1, "--device", "auto")
    assert outcome.code == 0 and "Running on the CPU" in outcome.stderr
    jz("gen-text", "hi", "-m", llama, "--device", "cuda").refuses(4, "no kernel image")


@pytest.fixture(scope="module")
def text_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    llama = checkpoints.llama(
        folder / "llama", hidden_size=128, intermediate_size=128, num_attention_heads=4, head_dim=32
    )
    packed = gguf_files.convert(llama, folder / "packed.gguf", gguf_files.Type.Q8_0)
    return {"folder": llama, "packed": packed, "plain": gguf_files.convert(llama, folder / "plain.gguf")}


@pytest.mark.parametrize(
    ("platform", "kind", "options", "free_bytes", "takes_gpu"),
    [
        ("linux", "packed", {}, 10**10, False),
        ("linux", "folder", {"quant": "q8"}, 10**10, False),
        ("linux", "plain", {"quant": "q4"}, 10**10, False),
        ("linux", "packed", {}, Device.reserve_bytes + 1000, True),
        ("linux", "packed", {"device": "cuda"}, 10**10, True),
        ("linux", "packed", {"dtype": "float16"}, 10**10, True),
        ("linux", "plain", {}, 10**10, True),
        ("linux", "folder", {}, 10**10, True),
        ("darwin", "folder", {}, 10**10, False),
        ("darwin", "packed", {}, 1000, False),
        ("darwin", "sticker", {}, 10**10, True),
    ],
)
def test_auto_takes_a_gpu_only_for_work_that_gains(
    text_files, plug_in, checks, monkeypatch, platform, kind, options, free_bytes, takes_gpu
):
    gpu = plug_in(StandIn())
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(system, "available_bytes", lambda: free_bytes)
    model = jiuzhang_cli.load(text_files.get(kind, kind), **{"device": "auto"} | options)
    assert (model.session.device is gpu) == takes_gpu


@pytest.mark.parametrize(("platform", "kind"), [("darwin", "folder"), ("linux", "packed")])
def test_text_that_stays_on_the_cpu_imports_no_torch(text_files, platform, kind):
    script = """
import sys, types, jiuzhang_cli
from jiuzhang_cli.runtime import devices
devices.sys = types.SimpleNamespace(platform=sys.argv[1])
devices.DRIVER_FILES = [sys.executable]
jiuzhang_cli.load(sys.argv[2], device="auto").generate("hi", max_tokens=1)
print(devices.may_have_gpu(), "torch" in sys.modules)
"""
    finished = run_python(script, platform, text_files[kind])
    assert finished.stdout == "True False\n", finished.stderr


def test_two_schedulers_on_two_threads_each_give_torch_their_own_count():
    builder = Builder("demo", "text")
    plan = builder.finish(y=call("tanh", call("silu", builder.input("x", 4))))
    in_step = threading.Barrier(2, timeout=20)
    seen = {1: set(), 3: set()}

    def work(threads):
        def observe(event):
            in_step.wait()
            seen[threads].add(torch.get_num_threads())

        scheduler = Scheduler(ReferenceBackend(), observe, device=find_device("cpu", threads))
        scheduler.run(scheduler.load(plan, RandomWeights("text", {})), x=np.zeros(4, np.float32))

    workers = [threading.Thread(target=work, args=[threads]) for threads in seen]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert seen == {1: {1}, 3: {3}}


@pytest.mark.skipif(not system.IS_LINUX, reason="it stands in for Linux's files")
@pytest.mark.parametrize(
    ("cpus", "variables", "quota", "cores"),
    [
        (range(8), {}, "max", 4),
        ([0, 1, 4], {}, "max", 2),
        (range(8), {}, "250000", 3),
        (range(8), {"OMP_NUM_THREADS": "2,1"}, "max", 2),
        (range(8), {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "3"}, "max", 3),
        (range(8), {"OMP_NUM_THREADS": "99"}, "max", 4),
        (range(8), {"OMP_NUM_THREADS": "0", "MKL_NUM_THREADS": "many"}, "max", 4),
        ([8, 9], {}, "max", 2),
    ],
)
def test_the_default_threads_are_the_physical_cores_within_every_limit(
    tmp_path, monkeypatch, cpus, variables, quota, cores
):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    for name, value in {"CPUS": tmp_path, "CGROUPS": tmp_path, "OWN_CGROUPS": tmp_path / "own"}.items():
        monkeypatch.setattr(system, name, value)
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: set(cpus))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert find_device("cpu").threads == cores
