"""GGUF's quantised types, against the `gguf` package, and the integer kernels that multiply by them."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from jiuzhang_cli.backends.cpu.cache import Routine, load
from jiuzhang_cli.backends.cpu.compiled.arguments import Format
from jiuzhang_cli.backends.cpu.kernels.products import IntegerProduct, UnpackingProduct
from jiuzhang_cli.backends.cpu.kernels.rowwise import Embedding
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.checkpoints.comfy.quantisation import restored_tensors
from jiuzhang_cli.checkpoints.formats.nvfp4 import with_matrix_scales
from jiuzhang_cli.checkpoints.formats.stored import StoredTensor
from jiuzhang_cli.checkpoints.formats.tensor_files import open_tensors
from jiuzhang_cli.checkpoints.gguf.reading import PLAIN_TYPES, TYPE_NAMES
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.machines.blocks import GGUF_BLOCKS, grid_entries, table_levels
from jiuzhang_cli.machines.lookups import embedding
from jiuzhang_cli.machines.packing import TILED, stored_spec, tiled_spec, widened
from jiuzhang_cli.machines.products import linear
from tests.helpers import comfy_files
from tests.helpers.cases import PACKER, Case, Draw, random_blocks
from tests.helpers.kernel_trials import Trial, assert_agrees


def dequantised(blocks, name):
    with np.errstate(all="ignore"):
        return torch.from_numpy(
            gguf.quants.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType[name])
        )


def random_matrix(name, rows, columns, seed=0):
    """Make random bits with small scales, and the values that the `gguf` package reads in them."""
    spec = stored_spec(rows, columns, name)
    blocks = random_blocks(name, rows, columns, seed)
    return Buffer(spec, blocks.reshape(-1)), dequantised(blocks, name)


def test_every_type_that_gguf_can_dequantise_is_read():
    def is_dequantised(kind):
        try:
            return dequantised(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind.name) is not None
        except NotImplementedError:
            return False

    known = {kind.name: kind for kind in gguf.GGMLQuantizationType if is_dequantised(kind)}
    assert set(known) == {*GGUF_BLOCKS, *PLAIN_TYPES}
    assert all(TYPE_NAMES[kind] == name for name, kind in known.items())


@pytest.mark.parametrize("name", GGUF_BLOCKS)
def test_every_type_has_the_values_that_gguf_gives(name):
    matrix, values = random_matrix(name, 35, 8192)
    assert torch.equal(widened(matrix), values)
    ids = torch.tensor([[34, 0, 17]])
    assert torch.equal(embedding(ids, matrix), values[ids])
    x = torch.randn(3, 8192, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(linear(x, matrix), x @ values.T)


def test_every_integer_that_is_looked_up_is_smaller_than_its_zero():
    """The kernels infer from `zero` how many products fit in 16 bits. Random blocks would seldom show an overflow."""
    for name, block in GGUF_BLOCKS.items():
        series = block.integers
        if series.grid:
            assert np.max(np.abs(grid_entries(series.grid))) + bool(series.grid.nudges) < series.zero, name
        elif series.table:
            assert np.max(np.abs(table_levels(series.table))) < (series.zero or 128), name


def test_a_quantised_matrix_can_be_split_and_have_its_rows_reordered():
    matrix, values = random_matrix("Q5_K", 6, 256)
    stored = StoredTensor(matrix.spec, lambda: matrix)
    order = np.array([5, 0, 3, 1, 2, 4])
    assert torch.equal(widened(stored.with_rows(order).split(2)[1].buffer()), values[order[3:]])


# Between them: offsets with parts, spans of 16 with a zero, a grid, and both kinds of table, of which one is in a
# matrix that fills no whole tiles.
MULTIPLIED = {"Q4_K_tiled": 112, "Q6_K_tiled": 80, "IQ3_S_tiled": 48, "MXFP4_tiled": 48, "IQ4_NL": 83}
UNPACKED = ["Q4_K", "IQ2_XS", "scaled_fp8", "scaled_int8_convrot256"]


@pytest.fixture(scope="module")
def routines():
    wanted = [Routine("integer_product.multiply", Format[name]) for name in MULTIPLIED]
    wanted += [Routine("tiles.arrange", Format[name]) for name in GGUF_BLOCKS]
    wanted += [Routine("rowwise.embedding", Format[name + TILED]) for name in GGUF_BLOCKS]
    wanted += [Routine("wide_product.multiply", Format[name]) for name in UNPACKED]
    load([*wanted, Routine("rowwise.embedding", Format["Q5_0"])], 2, print)


def in_format(format_name, rows, seed=0):
    matrix, values = random_matrix(format_name.removesuffix(TILED), rows, 512, seed)
    return PACKER.pack(matrix, tiled_spec(matrix.spec)) if format_name.endswith(TILED) else matrix, values


@pytest.mark.parametrize("format_name", [*(name + TILED for name in GGUF_BLOCKS), "Q5_0"])
def test_the_kernels_read_the_values_that_gguf_gives(routines, format_name):
    matrix, values = in_format(format_name, 32)
    assert torch.equal(widened(matrix), values)
    assert torch.equal(Trial("embedding", Case([torch.arange(32), matrix])).run(Embedding), values)


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_every_byte_of_a_scale_has_the_value_that_gguf_gives(routines, name):
    spec = stored_spec(256, 64, name)
    blocks = random_blocks(name, 256, 64).reshape(spec.shape)
    blocks[..., 0] = np.arange(256)[:, None]
    matrix = Buffer(spec, blocks.reshape(-1))
    looked_up = Trial("embedding", Case([torch.arange(256), PACKER.pack(matrix, tiled_spec(spec))])).run(Embedding)
    assert torch.equal(widened(matrix), dequantised(blocks, name))
    assert torch.equal(looked_up, dequantised(blocks, name))


def test_a_matrix_scale_does_not_change_how_the_scales_of_nvfp4_are_read():
    """The converter keeps a source's NaN, as 0x7F, which llama.cpp reads as zero. It never writes 0xFF."""
    spec = stored_spec(255, 64, "NVFP4")
    blocks = random_blocks("NVFP4", 255, 64)
    blocks[:, :4] = (np.arange(255)[:, None] + np.arange(4)) % 255
    buffers = {"a.weight": Buffer(spec, blocks.reshape(-1)), "a.scale": Buffer.of(torch.tensor([0.25]))}
    stored = {name: StoredTensor(buffer.spec, lambda buffer=buffer: buffer) for name, buffer in buffers.items()}
    (scaled,) = with_matrix_scales(stored, ()).values()
    assert torch.equal(widened(scaled.buffer()), dequantised(blocks, "NVFP4") / 4)


@pytest.mark.parametrize("format_name", MULTIPLIED)
def test_an_integer_product_is_right_and_gives_a_row_the_same_bits_whatever_its_neighbours(routines, format_name):
    gate, up = (in_format(format_name, MULTIPLIED[format_name], seed)[0] for seed in (0, 1))
    x = Draw(0).floats(1, 101, 512)
    for machine, weights in (("linear", [gate]), ("gated_linear", [gate, up])):
        trial = Trial(machine, Case([x, *weights]))
        together = trial.run(IntegerProduct, threads=3)
        assert_agrees(together, trial.expected)
        for rows in (slice(0, 1), slice(1, 3), slice(80, 97)):
            alone = Trial(machine, Case([x[:, rows], *weights])).run(IntegerProduct, threads=1)
            assert torch.equal(alone, together[:, rows])


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_rounding_the_inputs_costs_under_one_percent_at_any_size(routines, size):
    matrix, values = in_format("Q4_K_tiled", 32)
    x = Draw(0).floats(1, 5, 512) * size
    trial = Trial("linear", Case([torch.ones_like(x), matrix]))
    trial.reads[0].write(x)
    exact = x.double() @ values.double().T
    assert (trial.run(IntegerProduct) - exact).norm() <= 0.007 * exact.norm()


def from_comfy_file(path, stored):
    save_file(stored, path)
    (tensor,) = restored_tensors(open_tensors(path)).values()
    return tensor.buffer()


@pytest.mark.parametrize("format_name", UNPACKED)
def test_an_unpacking_product_rounds_nothing(routines, tmp_path, format_name):
    def matrix(seed):
        if format_name in GGUF_BLOCKS:
            return random_matrix(format_name, 83, 768, seed)
        kind = "int8" if "int8" in format_name else "scaled fp8"
        stored, meant = comfy_files.quantised({"a.weight": Draw(seed).floats(83, 768) / 30}, kind, group=256)
        return from_comfy_file(tmp_path / f"{seed}.safetensors", stored), meant["a.weight"]

    (gate, gate_values), (up, up_values) = matrix(0), matrix(1)
    assert gate.spec.format == format_name
    assert_agrees(widened(gate), gate_values, 2e-7)
    for rows in (1, 301):
        x = Draw(2).floats(1, rows, 768)
        trial = Trial("gated_linear", Case([x, gate, up]))
        trial.reads[0].write(x)  # in place of values that could be rounded without loss
        exact = torch.nn.functional.silu(x @ gate_values.T) * (x @ up_values.T)
        assert_agrees(trial.run(UnpackingProduct, threads=3), exact)


def test_every_8_bit_float_keeps_its_value(routines, tmp_path):
    values = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64).view(torch.float8_e4m3fn)
    matrix = from_comfy_file(tmp_path / "a.safetensors", {"a.weight": values, "a.weight_scale": torch.tensor(0.3)})
    trial = Trial("linear", Case([torch.ones(1, 1, 64), matrix]))
    trial.reads[0].write(torch.eye(64)[None, :1])
    for found in (trial.run(UnpackingProduct).flatten(), widened(matrix)[:, 0]):
        torch.testing.assert_close(found, values[:, 0].float() * torch.tensor(0.3), rtol=0, atol=0, equal_nan=True)


SET_CHECKS = """
import numpy as np
from llvmlite import binding
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
from jiuzhang_cli.backends.cpu.compiled import instruction_sets as sets

present = [each for each in sets.INSTRUCTION_SETS.values() if set(each.features) <= set(sets.FEATURES)]
for each in present:
    assert np.array_equal(sets.trial_results(each), sets.trial_results(sets.PORTABLE)), each
assert sets.best_set() is present[0]

arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+dotprod")
code = arm.emit_assembly(binding.parse_assembly(str(sets.trial_module(sets.INSTRUCTION_SETS["ARM dot product"]))))
assert "sdot" in code and "tbl" in code

def saturating(builder, sums, weights, inputs, bits):
    return sets.avx2_dot(builder, sums, weights, inputs, 4 if bits == 5 else bits)

sets.INSTRUCTION_SETS = {"faulty": sets.INSTRUCTION_SETS["AVX2"]._replace(dot=saturating)}
sets.best_set.cache_clear()
assert sets.best_set() is sets.PORTABLE
"""


@pytest.mark.skipif("+avx2" not in target_processor().features, reason="it tries x86 instructions")
def test_each_instruction_set_agrees_with_portable_code_and_a_faulty_one_is_not_used():
    """With 8 lanes, as the other tests run the processor's own best set."""
    features = [name for name in target_processor().features.split(",") if "avx512" not in name and "avx10" not in name]
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ",".join(features)}
    finished = subprocess.run([sys.executable, "-c", SET_CHECKS], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
