"""Every tuned kernel against its reference machine, on generated shapes."""

import os
import platform
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from jiuzhang_cli.backends.cpu import program
from jiuzhang_cli.backends.cpu.backend import COMPILED_KERNELS, TORCH_KERNELS
from jiuzhang_cli.backends.cpu.cache import Routine, load
from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.kernels import attention, products, strassen, with_torch
from jiuzhang_cli.backends.cpu.kernels.attention import PagedAttention, UnmaskedAttention, UpdateCache
from jiuzhang_cli.backends.cpu.kernels.convolution import Winograd
from jiuzhang_cli.backends.cpu.kernels.encoder_products import EncoderProduct
from jiuzhang_cli.backends.cpu.kernels.experts import MixtureOfExperts
from jiuzhang_cli.backends.cpu.kernels.norms import RmsNorm
from jiuzhang_cli.backends.cpu.kernels.products import IntegerProduct, NarrowProduct, OrderedProduct, WideProduct
from jiuzhang_cli.backends.cpu.kernels.rowwise import Elementwise, Embedding
from jiuzhang_cli.backends.cpu.kernels.strassen import StrassenProduct
from jiuzhang_cli.machines.blocks import OWN_BLOCKS
from jiuzhang_cli.machines.experts import Mixture
from jiuzhang_cli.machines.packing import matrix_size
from tests.helpers.cases import CASES, Case, Draw, cases
from tests.helpers.kernel_trials import Trial, assert_agrees, fenced, turned

# One reads only the formats of files, which test_blocks.py makes. The other takes only a denoiser's large products.
TRIED_APART = (products.UnpackingProduct, StrassenProduct)
TRIED_HERE = [
    kernel for kernel in COMPILED_KERNELS if kernel not in TRIED_APART and not issubclass(kernel, EncoderProduct)
]


@pytest.fixture(autouse=True)
def our_products_on_any_processor(monkeypatch):
    """Keep the wide product from leaving work to Torch, as it does on most processors."""
    monkeypatch.setattr(products, "is_torch_narrow", lambda: True)


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    """Compile the kernels in one go, as a compiler process takes a second to start."""
    plain = [Format.bfloat16, Format.float16, Format.float32]
    own = [Format[name] for name in OWN_BLOCKS]
    formats = {
        "rowwise.embedding experts.multiply_narrow": plain + own,
        "narrow_product.multiply wide_product.multiply ordered_product.multiply experts.multiply_wide": plain,
        "winograd.multiply winograd.transform_input quantiser.pack": plain,
        "rowwise.embedding narrow_product.multiply ordered_product.multiply": [Format.float8_e4m3fn],
        "integer_product.multiply": own,
        "paged_attention.attend wide_attention.attend paged_attention.update_cache": [Format.float32],
        "wide_product.block_rows ordered_product.turn_rows strassen.combine_rows rowwise.gather_patches": [None],
        "strassen.multiply": [Format.bfloat16],
        "experts.choose experts.group experts.gather experts.activate experts.combine": [None],
        "recurrence.short_convolution": plain,
        "recurrence.keep_recent": [Format.float32],
        "recurrence.log_decay recurrence.delta_rule recurrence.update_delta_state rowwise.sigmoid_gate": [None],
        "rowwise.scale rowwise.soft_cap rowwise.edit": [None],
        "walker.lead walker.assist walker.join": [None],
        "norms.rms_norm norms.layer_norm norms.group_moments norms.group_scales norms.group_apply": [None],
        "rowwise.copy rowwise.elementwise rowwise.rope rowwise.sinusoids rowwise.swiglu": [None],
    }
    load([Routine(path, f) for paths in formats for path in paths.split() for f in formats[paths]], 2, print)


@pytest.mark.parametrize(
    ("kernel", "machine"),
    [(kernel, machine) for kernel in TRIED_HERE for machine in dict.fromkeys(kernel.machines)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_compiled_kernel(kernel, machine, monkeypatch):
    monkeypatch.setattr(program, "SMALLEST_CHUNK", 1)
    monkeypatch.setattr(products, "MOST_ROWS", 20)
    ran = 0
    for index, case in enumerate(cases(machine, 60)):
        trial = Trial(machine, case)
        if (result := trial.run(kernel, threads=1 + index % 3)) is not None:
            assert_agrees(result, trial.expected, trial.tolerance)
            ran += 1
    assert ran >= (8 if kernel in (Winograd, UnmaskedAttention, Elementwise) else 15)


@pytest.mark.parametrize("kernel", [NarrowProduct, OrderedProduct, WideProduct])
@pytest.mark.parametrize("seed", range(6))
def test_compiled_products_across_blocks(kernel, seed):
    d = Draw(seed)
    d.weight_type = torch.bfloat16
    gate, up = d.matrix(530, 300), d.matrix(530, 300)
    trial = Trial("gated_linear", Case([d.floats(1, 301 + seed, matrix_size(gate)[1]), gate, up]))
    assert_agrees(trial.run(IntegerProduct, kernel, threads=3), trial.expected)


def product_case(d, machine, rows, width, outputs):
    stored_rows = 2 * outputs if machine in ("geglu_linear", "swiglu_linear") else outputs
    reads = {
        "x": d.floats(2, rows // 2, width),
        "weight": d.weight(stored_rows, width),
        "up": d.weight(outputs, width),
        "bias": d.floats(stored_rows),
        "residual": d.floats(2, rows // 2, outputs),
    }
    return Case([reads[name] for name in products.READS[machine]])


@pytest.mark.parametrize("machine", StrassenProduct.machines)
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "in_pairs"),
    [(2, 32, 64, False), (74, 352, 448, False), (1202, 96, 128, False), (74, 352, 448, True), (602, 640, 64, True)],
)
def test_compiled_strassen_products(machine, rows, width, outputs, in_pairs, monkeypatch):
    monkeypatch.setattr(strassen, "uses_pairs", lambda: in_pairs)
    monkeypatch.setattr(strassen, "FEWEST_ROWS", 1)
    monkeypatch.setattr(strassen, "SHORTEST_SIDE", 1)
    monkeypatch.setattr(strassen, "PASS_BYTES", 1_000_000)
    d = Draw(rows)
    d.weight_type = torch.bfloat16
    trial = Trial(machine, product_case(d, machine, rows, width, outputs), "denoise")
    alone = trial.run(StrassenProduct, threads=1).clone()
    assert_agrees(alone, trial.expected)
    assert torch.equal(trial.run(StrassenProduct, threads=3), alone)


@pytest.mark.parametrize("row_size", [0, 1e-8, 1e8])
@pytest.mark.parametrize("weight_size", [0, 1e-8, 1e4])
def test_strassen_in_pairs_is_as_exact_on_small_and_large_rows_and_weights(row_size, weight_size, monkeypatch):
    monkeypatch.setattr(strassen, "uses_pairs", lambda: True)
    d = Draw(1)
    x = d.floats(1, 384, 320) * row_size
    weight = (d.floats(256, 320) * weight_size).bfloat16()
    exact = x.double() @ weight.double().T
    error = Trial("linear", Case([x, weight]), "denoise").run(StrassenProduct) - exact
    assert error.abs().max() <= (3e-6 * exact.abs().max() or 1e-10)  # a line of zeros is given a least size


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize("outliers", [[7], [7, 327]])
def test_strassen_loses_at_most_two_digits_to_channels_a_thousand_times_the_rest(in_pairs, outliers, monkeypatch):
    monkeypatch.setattr(strassen, "uses_pairs", lambda: in_pairs)
    d = Draw(1)
    x, weight = d.floats(1, 384, 640), d.floats(256, 640)
    x[..., outliers] *= 1000
    weight[:, outliers] /= 1000
    exact = x.double() @ weight.double().T
    error = Trial("linear", Case([x, weight]), "denoise").run(StrassenProduct) - exact
    assert error.norm() <= 3e-5 * exact.norm()


def test_strassen_takes_only_a_denoisers_large_even_products():
    d = Draw(0)
    d.weight_type = torch.float32
    case = product_case(d, "biased_linear_add", 512, 640, 320)
    trial = Trial("biased_linear_add", case, "denoise")
    assert_agrees(trial.run(StrassenProduct), trial.expected)
    trial.reads[0].torch()[1, 7, 400] = torch.inf
    assert not trial.run(StrassenProduct)[1, 7].isfinite().any()
    for stage in ("text", "text_encoder", "vae_decode"):
        assert Trial("biased_linear_add", case, stage).run(StrassenProduct) is None
    for shape, outputs in [((1, 511, 640), 320), ((1, 512, 656), 320), ((1, 512, 640), 352), ((1, 64, 640), 320)]:
        case = Case([d.floats(*shape), d.weight(outputs, shape[2])])
        assert Trial("linear", case, "denoise").run(StrassenProduct) is None


def test_compiled_q4_rows_that_fill_the_scratch():
    d = Draw(4)
    trial = Trial("linear", Case([d.floats(1, 90, 16384), d.matrix(16, 16384)]))
    assert trial.reads[1].spec.format == "q4"
    assert_agrees(trial.run(IntegerProduct), trial.expected)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_compiled_gelu_is_exact_to_float32_over_the_whole_line(approximate):
    x = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e10, 1e30, 1e-30, torch.nan])])
    result = Trial("gelu", Case([x], {"approximate": approximate})).run(Elementwise)
    exact = torch.nn.functional.gelu(x.double(), approximate=approximate).float()
    torch.testing.assert_close(result, exact, rtol=3e-7, atol=2e-7, equal_nan=True)


def test_compiled_geglu_is_exact_to_float32_over_the_whole_line():
    x = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e30, 1e30, 1e-30, torch.nan])])[None, :, None]
    result = Trial("geglu_linear", Case([x, torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 0.0])])).run(WideProduct)
    exact = torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(result, exact, rtol=3e-7, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(300, 77, 40), (33, 500, 160), (1, 1, 1), (64, 97, 7), (2700, 10, 40), (300, 99, 512)],
)
def test_compiled_attention_across_blocks(queries, keys, width, monkeypatch):
    monkeypatch.setattr(attention, "WIDEST_UNMASKED_HEAD", 512)
    reads = [3 * Draw(0).floats(2, queries, 3 * width), *Draw(1).floats(2, 2, keys, 3 * width)]
    trial = Trial("attention", Case(reads, {"head_width": width, "segments": None}))
    assert_agrees(trial.run(UnmaskedAttention), trial.expected)
    trial.reads[1].torch()[0, 0, 0] = torch.nan
    assert trial.run(UnmaskedAttention).isnan().any()


@pytest.mark.parametrize(
    ("window", "width"), [(None, 256), (None, 512), (50, 300), (1, 8), (31, 20), (96, 64), (130, 8), (299, 8)]
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_compiled_attention_is_the_same_wherever_the_text_is_cut(window, width, has_sinks):
    d = Draw(0)
    q = 2 * d.floats(1, 400, 3 * width)
    keys, values = d.floats(2, 7, 1, 64, width)
    sinks = [torch.tensor([-30.0, 2.0, 9.0])] * has_sinks

    def attended(*cuts):
        """Each piece is a row of one run."""
        rows = torch.tensor([[3, 1, 0, 6, 5, 4, 2, start, end] for start, end in pairwise(cuts)])
        trial = Trial(
            "cached_attention", Case([q[:, cuts[0] : cuts[-1]], keys, values, *sinks, rows], {"window": window})
        )
        assert_agrees(trial.run(PagedAttention), trial.expected)
        return trial.out.torch()

    pieces = [attended(0, 1), attended(1, 2, 97, 98, 101), attended(101, 390), attended(*range(390, 401))]
    assert torch.equal(torch.cat(pieces, dim=1), attended(0, 400))


def test_compiled_keys_are_appended_to_turned_pages():
    for case in cases("update_cache", 20):
        cache, *others = case.reads
        expected = Trial("update_cache", case).expected
        found = Trial("update_cache", Case([turned(cache), *others])).run(UpdateCache)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("machine", sorted(CASES))
def test_torch_kernel(machine, monkeypatch):
    monkeypatch.setattr(with_torch, "BLOCK_ELEMENTS", 2000)
    monkeypatch.setattr(with_torch, "GATED_ROWS", 20)
    for case in cases(machine):
        trial = Trial(machine, case)
        assert_agrees(trial.run(*TORCH_KERNELS), trial.expected)


@pytest.mark.skipif(not with_torch.HAS_ONEDNN, reason="Torch has oneDNN on x86")
@pytest.mark.parametrize("machine", with_torch.RepeatedProduct.machines)
def test_a_small_denoisers_products(machine):
    ran = 0
    for seed, case in enumerate(cases(machine, 30)):
        x, *weights = case.reads
        case = Case([Draw(seed).floats(2, 25 + seed, x.shape[-1]), *weights])
        trial = Trial(machine, case, "denoise")
        if (result := trial.run(with_torch.RepeatedProduct)) is not None:
            assert_agrees(result, trial.expected)
            ran += 1
        assert Trial(machine, case, "text_encoder").run(with_torch.RepeatedProduct) is None
    assert ran >= 8


@pytest.mark.parametrize("poisoned", range(5))
def test_attention_of_a_small_image_to_its_prefix(poisoned):
    d = Draw(poisoned)
    reads = [
        *d.floats(3, 2, 9, 3 * 7),
        *d.floats(2, 3, 3, 11, 7),
        torch.tensor([[2, 11, 11], [0, 1 + poisoned, 1 + poisoned]]),
    ]
    trial = Trial("prefixed_attention", Case(reads))
    assert_agrees(trial.run(with_torch.SmallPrefixedAttention), trial.expected)
    trial.reads[poisoned].torch().view(-1)[0] = torch.nan
    assert trial.run(with_torch.SmallPrefixedAttention).isnan().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_compiled_widening_is_exact_for_every_value(dtype):
    table = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).view(1, -1)
    widened = Trial("embedding", Case([torch.tensor([0]), table])).run(Embedding)
    torch.testing.assert_close(widened, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kernel", "machine", "read"),
    [
        (NarrowProduct, "linear", 0),
        (NarrowProduct, "gated_linear", 0),
        (RmsNorm, "rms_norm", 0),
        (PagedAttention, "cached_attention", 0),
        (MixtureOfExperts, "mixture_of_experts", 0),
        (MixtureOfExperts, "mixture_of_experts", 1),
    ],
)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_compiled_kernels_keep_a_bad_value_visible(kernel, machine, read, poison):
    for case in cases(machine, 6):
        case.reads[read].view(-1)[0] = poison
        assert not Trial(machine, case).run(IntegerProduct, kernel).isfinite().all()


def test_compiled_embedding_does_not_follow_a_stray_id():
    trial = Trial("embedding", Case([torch.arange(3), torch.ones(3, 5)]))
    trial.reads[0].numpy()[:] = [3, -1, 1 << 40]
    trial.out.numpy()[:] = 0
    assert trial.run(Embedding).isnan().all()


def test_compiled_experts_on_wide_products():
    for index, case in enumerate(cases("mixture_of_experts", 40)):
        trial = Trial("mixture_of_experts", case, "denoise")
        if trial.is_packed:
            continue
        assert_agrees(trial.run(MixtureOfExperts, threads=1 + index % 3), trial.expected, trial.tolerance)


def test_compiled_experts_that_no_token_chose_are_not_read():
    skipped = 0
    for case in cases("mixture_of_experts", 40):
        trial = Trial("mixture_of_experts", case)
        chosen = case.reads[1].topk(case.attributes["top"]).indices.unique().tolist()
        *_, matrices = Mixture(**case.attributes).sorted(trial.reads[2:])
        set_size = 2 if case.attributes["fused"] else 3
        for index, matrix in enumerate(matrices):
            if len(matrices) > set_size and index // set_size not in chosen:
                matrix.address += matrix.nbytes  # the unreadable page
                skipped += 1
        assert_agrees(trial.run(MixtureOfExperts), trial.expected, trial.tolerance)
    assert skipped


@pytest.mark.parametrize("last", [1, 2])
def test_compiled_experts_give_a_token_the_same_bits_whatever_its_neighbours(last):
    for case in cases("mixture_of_experts", 12):
        x, scores, *weights = case.reads
        together = Trial("mixture_of_experts", case).run(MixtureOfExperts)
        alone = Trial("mixture_of_experts", Case([x[:, -last:], scores[:, -last:], *weights], case.attributes))
        assert torch.equal(alone.run(MixtureOfExperts, threads=1), together[:, -last:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", [NarrowProduct, OrderedProduct, WideProduct, with_torch.PlainProduct])
def test_weights_need_not_be_aligned(dtype, kernel):
    trial = Trial("linear", Case([Draw(0).floats(1, 3, 37), Draw(1).floats(21, 37).to(dtype)]))
    trial.reads[1] = fenced(trial.reads[1], shift=1)
    assert_agrees(trial.run(kernel), trial.expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("width", "outputs"), [(300, 2501), (1024, 33), (2601, 70)])
def test_compiled_row_is_the_same_whatever_its_neighbours_or_the_threads(dtype, width, outputs):
    x = Draw(0).floats(1, 301, width)
    weights = Draw(1).floats(2, outputs, width).to(dtype)
    together = Trial("gated_linear", Case([x, *weights])).run(OrderedProduct, threads=3)
    for rows in (*(slice(7 * count, 8 * count) for count in range(1, 8)), slice(253, 301)):
        for kernel in (NarrowProduct, OrderedProduct):
            alone = Trial("gated_linear", Case([x[:, rows], *weights])).run(kernel, threads=1)
            assert torch.equal(alone, together[:, rows])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other targets are x86 processors")
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_other_processors(cpu, features):
    """Narrower vectors, and with plain x86-64 no masked loads, fused multiply-add or float16 conversion."""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-k", "compiled"]
    command = [sys.executable, "-m", "pytest", *options, __file__]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
