"""The kernels that only a quantised model uses: packing its matrices, and attending to a float16 cache."""

import pytest
import torch

from jiuzhang_cli.backends.cpu.compiled.sizes import converts_float16
from jiuzhang_cli.backends.cpu.kernels.attention import PagedAttention, UpdateCache
from jiuzhang_cli.backends.cpu.packer import Packer
from jiuzhang_cli.backends.cpu.processor import target_processor
from jiuzhang_cli.engine.buffers import Buffer, spec_of
from jiuzhang_cli.machines.packing import packed_spec, widened
from tests.helpers.cases import Case, Draw
from tests.helpers.kernel_trials import Trial, assert_agrees, turned


def round_trip(matrix, scheme):
    return widened(Packer(2, print).pack(Buffer.of(matrix), packed_spec(spec_of(matrix), scheme)))


@pytest.mark.parametrize(("scheme", "error"), [("q8", 0.007), ("q4", 0.09)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e4])
def test_compiled_packing_is_close_at_any_size(scheme, error, size):
    for seed in range(6):
        matrix = Draw(seed).weight(16 * (1 + seed), 192).float() * size
        matrix = matrix.to(Draw(seed).weight_type) if size == 1 else matrix
        assert ((round_trip(matrix, scheme) - matrix) / size).norm() < error * (matrix / size).float().norm()


@pytest.mark.parametrize("scheme", ["q8", "q4"])
def test_compiled_packing_keeps_zeros_constants_and_faults(scheme):
    matrix = torch.zeros(16, 64)
    matrix[1], matrix[2, 9], matrix[3, 9], matrix[4, 9] = -3, torch.nan, torch.inf, 5
    result = round_trip(matrix, scheme)
    assert result.isfinite().all(1).tolist()[:5] == [True, True, False, False, True]
    torch.testing.assert_close(result[[0, 1, 4]], matrix[[0, 1, 4]], rtol=0.01, atol=1e-3)


@pytest.mark.skipif(not converts_float16(target_processor().features), reason="the processor has no float16")
@pytest.mark.parametrize("head_width", [20, 72])
def test_keys_and_values_in_float16_are_attended_to_as_they_are(head_width):
    d = Draw(0)
    cache = d.floats(3, 2, 64, head_width).half()
    rows = torch.tensor([[2, 0, 1, 121, 130]])
    for stored in (cache, turned(cache)):
        update = Trial("update_cache", Case([stored, d.floats(1, 9, 2 * head_width), rows]))
        assert torch.equal(update.run(UpdateCache), update.expected)
    trial = Trial("cached_attention", Case([d.floats(1, 9, 6 * head_width), cache, cache.flip(1), rows]))
    assert_agrees(trial.run(PagedAttention), trial.expected)
