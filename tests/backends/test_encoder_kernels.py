"""An encoder's products, beside their machines' plain compute."""

import os
import subprocess
import sys

import pytest
import torch

from jiuzhang_cli.backends.cpu.kernels import encoder_products
from jiuzhang_cli.backends.cpu.kernels.encoder_products import EncoderProduct, EncoderQ8Product, PairedProduct
from jiuzhang_cli.backends.cpu.kernels.products import READS
from jiuzhang_cli.backends.cpu.processor import target_processor
from tests.helpers import kernel_trials
from tests.helpers.cases import Case, Draw
from tests.helpers.kernel_trials import Trial, assert_agrees

KERNELS = [EncoderProduct, PairedProduct, EncoderQ8Product]


@pytest.fixture(autouse=True)
def small_items_on_any_processor(monkeypatch):
    monkeypatch.setattr(encoder_products, "has_spare_adders", lambda: True)
    monkeypatch.setattr(kernel_trials, "in_whole_steps", lambda x: x)
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "most_rows", 24)
        monkeypatch.setattr(kernel, "most_outputs", 128)


def drawn(kernel, seed):
    d = Draw(seed)
    d.scheme = "q8" if kernel is EncoderQ8Product else None
    d.weight_type = torch.bfloat16 if kernel is EncoderProduct else torch.float32
    return d


def whole_steps(d, rows, width):
    """Make inputs that any processor rounds to bytes without loss: each 64 have one 127, and small others."""
    integers = torch.randint(-15, 16, (1, rows, width // 64, 64), generator=d.generator).float()
    place = d.randrange(64)
    integers[..., place] = d.choice([-127, 127])
    integers[..., place ^ 1] = 0
    return (integers * d.floats(1, rows, width // 64, 1) / 50).flatten(-2)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("machine", EncoderProduct.machines)
def test_products_agree_on_any_shape(kernel, machine):
    for seed in range(12):
        d = drawn(kernel, seed)
        rows, width, outputs = d.size(70), d.size(200), d.size(300)
        if d.scheme:
            width, outputs = width + -width % 64, outputs + -outputs % 16
        reads = {
            "x": whole_steps(d, rows, width) if d.scheme else d.floats(1, rows, width),
            "weight": d.matrix(outputs, width),
            "bias": d.floats(outputs),
            "residual": d.floats(1, rows, outputs),
        }
        attributes = {"approximate": d.choice(["none", "tanh"])} if machine == "gelu_linear" else {}
        trial = Trial(machine, Case([reads[name] for name in READS[machine]], attributes), "encode")
        assert_agrees(trial.run(kernel, threads=1 + seed % 3), trial.expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_row_keeps_its_bits_beside_any_others(kernel):
    d = drawn(kernel, 0)
    weight, x = d.matrix(80, 192), d.floats(1, 41, 192)
    x[0, 5, 7] = torch.nan
    x[0, 6] *= 1e6
    whole = Trial("linear", Case([x, weight]), "encode").run(kernel)
    assert whole[0, 5].isnan().all()
    for start, end in [(0, 1), (4, 5), (7, 20), (40, 41)]:
        assert torch.equal(Trial("linear", Case([x[:, start:end], weight]), "encode").run(kernel), whole[:, start:end])


def test_pairs_are_as_exact_at_any_size_and_offset():
    d = drawn(PairedProduct, 1)
    sizes = torch.tensor([1e-12, 1e-4, 1, 1e4, 1e12])[:, None]
    x = ((d.floats(5, 1536) + 3) * sizes)[None]
    weight = (d.floats(5, 1536) - 3) * sizes
    result = Trial("linear", Case([x, weight]), "encode").run(PairedProduct)
    torch.testing.assert_close(result.double(), x.double() @ weight.double().T, rtol=5e-6, atol=0)


def test_pairs_are_as_exact_beside_an_outlier():
    d = drawn(PairedProduct, 3)
    x, weight = d.floats(1, 24, 384), d.floats(64, 384)
    x[0, range(24), range(24)] = 3e4  # as large as in a real decoder, and at each place of a pair
    exact = x.double() @ weight.double().T
    result = Trial("linear", Case([x, weight]), "encode").run(PairedProduct)
    assert ((result - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 1e-6


def test_the_largest_bytes_overflow_no_sum():
    d = drawn(EncoderQ8Product, 2)
    signs = torch.stack([torch.ones(128), -torch.ones(128), *d.floats(14, 128).sign()])
    d.weight = lambda *_: signs
    trial = Trial("linear", Case([signs[None], d.matrix(16, 128)]), "encode")
    torch.testing.assert_close(trial.run(EncoderQ8Product), trial.expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("wider", [(), ("+avx512f", "+avx512bw", "+avx512vl")], ids=["AVX2", "AVX-512"])
def test_processors_with_no_instruction_for_a_quad(wider):
    features = ["+avx", "+avx2", "+fma", "+f16c", *wider]
    if not set(features) <= set(target_processor().features.split(",")):
        pytest.skip("this processor cannot run their code")
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ",".join(features)}
    chosen = "Q8 or largest" if wider else "not processors"
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-k", chosen, __file__]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
