"""The GPU path with no GPU: every plan on Torch's meta device, with each call audited."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jiuzhang_cli.backends.gpu import kernels
from jiuzhang_cli.backends.gpu.devices import Gpu
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Step
from jiuzhang_cli.engine.scheduler import Scheduler
from jiuzhang_cli.runtime import session
from tests.helpers import checkpoints, gguf_files, hunyuan_checkpoints, qwen_checkpoints
from tests.helpers.cases import cases
from tests.helpers.gpt_oss_checkpoints import gpt_oss
from tests.helpers.processes import SAMPLES

HOST_READS = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal", "is_nonzero"}


class MetaGpu(Gpu):
    name = description = "meta"
    reserve_bytes = 0
    free = 80 << 30
    lacks = ()
    waits = 0

    def driver(self):
        return ""

    def synchronize(self):
        self.waits += 1

    def supports(self, dtype):
        return dtype not in self.lacks

    def used_bytes(self):
        return 0

    peak_bytes = used_bytes

    def free_bytes(self):
        return self.free


class Audit(TorchDispatchMode):
    """Inside a step, a call may touch no host tensor and read no value. Each is noted with its ponds' addresses."""

    def __init__(self, stage):
        super().__init__()
        self.calls = []
        self.stage = stage
        self.ponds = {b.owner.untyped_storage()._cdata for b in stage.storage.values() if b.owner is not None}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.__name__.partition(".")[0] not in HOST_READS, function
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert self.stage.stream.ponds or all(tensor.is_meta for tensor in tensors), function
        places = [(t.shape, t.dtype, t.storage_offset(), *self.ponds & {t.untyped_storage()._cdata}) for t in tensors]
        self.calls.append((function, *places))
        return result


@pytest.fixture
def gpu(monkeypatch):
    """Record each run's calls in `runs`, by its stage's name, and each stage's lowered plan in `plans`."""
    gpu = MetaGpu()
    gpu.runs = defaultdict(list)
    gpu.plans = {}
    run = Scheduler.run

    def audited_run(scheduler, stage, **inputs):
        binding = scheduler.prepare(stage, **inputs)
        audit = Audit(stage)
        launches = list(binding.launches)
        prologue = list(binding.prologue)

        def under(mode, launch):
            with mode:
                launch()

        binding.launches[:] = [partial(under, audit, launch) for launch in launches]
        binding.prologue[:] = [partial(under, Audit(stage), launch) for launch in prologue]
        outputs = run(scheduler, stage, **inputs)
        binding.launches[:] = launches
        binding.prologue[:] = prologue
        gpu.runs[stage.name].append(tuple(audit.calls))
        gpu.plans[stage.name] = stage.plan
        return outputs

    monkeypatch.setattr(session, "find_device", lambda *_: gpu)
    monkeypatch.setattr(Scheduler, "run", audited_run)
    return gpu


def types_read(plan, machine):
    return {plan.pond[step.reads[1]].dtype for step in plan.steps if step.machine == machine}


@pytest.mark.parametrize("kind", sorted(checkpoints.FAMILIES))
def test_a_decode_step_is_the_same_calls_within_a_bucket(jz, gpu, tmp_path, kind):
    model = checkpoints.llama(tmp_path, **checkpoints.FAMILIES[kind])
    assert jz("gen-text", "-m", model, "--ids", "7," * 510, "-n", 5, "--ignore-eos").code == 0
    first, second, next_bucket, after = gpu.runs["decode"]
    has_only_windows = kind == "mistral"
    assert first == second and next_bucket == after and (second == after) == has_only_windows and gpu.runs["prefill"]


@pytest.mark.parametrize(("lacks", "dtype"), [((), "bfloat16"), (("bfloat16",), "float32")])
def test_quantised_text_never_runs_in_float16_unasked(jz, gpu, tmp_path, lacks, dtype):
    model = checkpoints.llama(tmp_path, hidden_size=96, intermediate_size=160, num_attention_heads=4, head_dim=16)
    file = gguf_files.convert(model, tmp_path / "model.gguf", gguf_files.Type.Q8_0)
    gpu.lacks = lacks
    assert jz("gen-text", "hi", "-m", file, "-n", 2, "--ignore-eos").code == 0
    assert {pond.dtype for pond in gpu.plans["decode"].having("cache")} == {dtype}


@pytest.mark.parametrize("write", [partial(qwen_checkpoints.qwen, kind="qwen3_5"), gpt_oss])
def test_recurrent_states_sinks_and_biased_experts_need_no_value_on_the_host(jz, gpu, tmp_path, write):
    model = write(tmp_path / "model")
    assert jz("gen-text", "-m", model, "--ids", "7," * 70, "-n", 3, "--ignore-eos").code == 0
    first, second = gpu.runs["decode"]
    assert first == second and gpu.runs["prefill"]


@pytest.mark.parametrize("options", [["--quant", "q8"], ["--quant", "q4"], ["--dtype", "float32"]])
def test_a_batch_with_long_prompts(jz, gpu, tmp_path, options):
    model = checkpoints.llama(tmp_path, hidden_size=128, num_attention_heads=4, num_hidden_layers=1)
    rows = b"a\n" + b"b" * 530 + b"\n" + b"b" * 540
    assert jz("gen-text", "-m", model, "--batch", "-", "-n", 6, "--ignore-eos", *options, stdin=rows).code == 0
    assert gpu.runs["decode"][0] == gpu.runs["decode"][1]


@pytest.mark.parametrize(
    ("kind", "options", "stages"),
    [
        ("sd", ["--init", "in.png", "--sampler", "euler-a", "--dtype", "float16", "--quant", "q8"], {"vae_encode"}),
        ("qwen", ["--image", "in.png", "--image-size", 32, "--guidance", 2], {"vision", "vae_encode", "prefix"}),
        ("qwen", ["--no-prefix-cache"], set()),
    ],
)
def test_a_denoising_step_is_the_same_calls_every_time(jz, gpu, request, kind, options, stages):
    Image.linear_gradient("L").save("in.png")
    model = request.getfixturevalue(kind)
    assert jz("gen-image", "x", "-m", model, "--size", "32x32", "--steps", 3, "-o", "out.png", *options).code == 0
    assert set(gpu.runs) == {"text_encoder", "denoise", "sampler", "vae_decode"} | stages
    assert all(len(gpu.runs[stage]) > 1 == len(set(gpu.runs[stage])) for stage in ("denoise", "sampler"))
    assert {pond.dtype for stage in ("sampler", "vae_decode") for pond in gpu.plans[stage].ponds} == {"float32"}
    assert bool(gpu.plans["denoise"].prologue) == (kind == "sd")


def test_a_decoder_that_reasons_and_edits(jz, gpu, tmp_path):
    Image.linear_gradient("L").save("in.png")
    model = hunyuan_checkpoints.hunyuan_image(tmp_path).folder
    outcome = jz("gen-image", "x", "-m", model, "--image", "in.png", "--dtype", "bfloat16", "-o", "out.png")
    assert outcome.code == 0, outcome.stderr
    assert {"vae_encode", "vision", "picture_prefill", "decode", "prefix", "vae_decode"} < set(gpu.runs)
    assert len(gpu.runs["denoise"]) > 1 == len(set(gpu.runs["denoise"]))


@pytest.mark.parametrize("fault", [lambda x: x + torch.tensor([1.0]).to(x.device), lambda x: x * x.sum().item()])
def test_the_audit_would_notice(jz, gpu, llama, monkeypatch, fault):
    append = kernels.append_token
    monkeypatch.setattr(kernels, "append_token", lambda cache, new, rows: append(cache, fault(new), rows))
    assert "AssertionError" in jz("gen-text", "hi", "-m", llama, "-n", 2).stderr


def test_projections_are_merged_and_only_products_and_attention_are_narrow(jz, gpu, llama):
    assert jz("gen-text", "hi", "-m", llama, "-n", 2).code == 0
    plan = gpu.plans["decode"]
    assert sum(step.machine == "linear" for step in plan.steps) == 2 * 4 + 1
    assert types_read(plan, "linear") == types_read(plan, "cached_attention") == {"bfloat16"}
    assert types_read(plan, "rope") == types_read(plan, "rms_norm") == {"float32"}
    norms = [call for call in gpu.runs["decode"][0] if call[0].__name__.startswith(("rsqrt", "cos"))]
    assert norms and {call[1][1] for call in norms} == {torch.float32}


def test_the_type_is_the_checkpoints_where_the_gpu_has_it(jz, gpu, llama):
    gpu.lacks = ["bfloat16"]
    assert jz("gen-text", "hi", "-m", llama, "-n", 2).code == jz("gen-image", "a frog", "--steps", 1).code == 0
    assert [types_read(gpu.plans[s], "linear") for s in ("decode", "denoise", "vae_decode")] == [
        {"float32"},
        {"float16"},
        {"float32"},
    ]
    jz("gen-text", "hi", "-m", llama, "--dtype", "bfloat16").refuses(2, "bfloat16")
    jz("gen-text", "hi", "-m", llama, "--dtype", "float16", "--backend", "reference").refuses(2, "float32")


def test_the_planner_sizes_against_the_gpu(jz, gpu, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1)
    command = ["gen-text", "-m", SAMPLES / "llama-1b-shape", "--ids", "1,2", "-n", 2]
    gpu.free = 100 << 20
    jz(*command).refuses(4, "has only 105 MB")
    for allowed, way in [("3GiB", "resident"), ("1.6GiB", "streamed")]:
        assert jz("trace", "--dry-run", "--json", *command, "--max-memory", allowed).json["residency"] == way


def test_weights_stream_to_a_small_gpu(jz, gpu, small_scale, tmp_path):
    gpu.free = 400_000
    model = checkpoints.llama(tmp_path, num_hidden_layers=6)
    outcome = jz("gen-text", "hi", "-m", model, "-n", 2)
    assert outcome.code == 0 and "streamed" in outcome.stderr


def test_only_a_trace_waits_for_the_gpu_at_every_step(jz, gpu, llama):
    command = ["gen-text", "hi", "-m", llama, "-n", 3, "--ignore-eos"]
    assert jz(*command).code == 0 and gpu.waits == 0
    summary = jz("trace", "--json", *command).json
    assert gpu.waits == 2 * summary["steps"] and summary["device"] == "meta"


def test_what_fits_a_small_gpu_is_not_refused(jz, gpu):
    def residency(*command):
        return jz("trace", "--dry-run", "--json", *command).json["residency"]

    text = ["gen-text", "-m", SAMPLES / "llama-1b-shape", "--ids", "1,2", "-n", 1]
    assert residency(*text, "--quant", "q8", "--max-memory", "1.8GB") == "resident"
    picture = ["gen-image", "x", "-m", SAMPLES / "jiuzhang-image", "--steps", 1, "--dtype", "float16"]
    assert residency(*picture, "--max-memory", "3GB") == "staged"


@given(st.integers(1, 1 << 20))
def test_a_bucket_holds_its_length_and_little_more(length):
    assert length <= kernels.bucket(length) == kernels.bucket(kernels.bucket(length)) <= max(length + 255, 1.5 * length)


@pytest.mark.parametrize("name", ["cached_attention", "update_cache"])
def test_the_fixed_shape_kernels_agree_with_their_machines(name):
    for case in cases(name, 40):
        reads = list(case.reads)
        tokens = int(name == "update_cache")
        reads[tokens] = reads[tokens][:, : len(reads[-1])].clone(memory_format=torch.contiguous_format)
        reads[-1][:, -2] = reads[-1][:, -1] - 1
        expected = MACHINES[name].compute(*(tensor.clone() for tensor in reads), **case.attributes)
        tensors = {str(index): tensor for index, tensor in enumerate(reads)}
        step = Step("compute", name, tuple(tensors), "out", tuple(case.attributes.items()))
        tensors["out"] = reads[0] if tokens else torch.empty(expected.shape)
        buffers = {name: Buffer.of(tensor) for name, tensor in tensors.items()}
        kernels.launch(step, buffers, {step.reads[-1]: reads[-1].numpy()}, "float32")()
        torch.testing.assert_close(tensors["out"], expected, rtol=1e-4, atol=1e-5, equal_nan=bool(tokens))
