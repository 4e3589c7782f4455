"""Each machine's cost, which traces and estimates add up, against a count that is made another way."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import filled
from jiuzhang_cli.engine.buffers import spec_of
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.machines.fused import FUSIONS
from tests.helpers.cases import cases

# No machine does more than this for each value that it reads or writes, beside its products.
MOST_FLOPS_EACH = 16


def of_kind(*kinds):
    return sorted(name for name, machine in MACHINES.items() if machine.kind in kinds and name not in FUSIONS)


def cost_of(name, case):
    return MACHINES[name].cost([spec_of(read) for read in case.reads], case.attributes)


def counted_by_torch(name, case):
    """Give the FLOPs of the products and convolutions in the machine's plain compute, and its output."""
    with FlopCounterMode(display=False) as counter:
        out = MACHINES[name].compute(*case.reads, **case.attributes)
    return counter.get_total_flops(), out


@pytest.mark.parametrize("name", of_kind("product"))
def test_a_product_takes_what_torch_counts(name):
    for case in cases(name):
        counted, _ = counted_by_torch(name, case)
        assert cost_of(name, case).flops == counted


@pytest.mark.parametrize("name", FUSIONS)
def test_a_fused_machine_takes_its_products_and_a_little_more(name):
    for case in cases(name):
        counted, out = counted_by_torch(name, case)
        assert counted <= cost_of(name, case).flops <= counted + MOST_FLOPS_EACH * out.numel()


def test_attention_takes_two_products_for_each_open_cell():
    for case in cases("attention"):
        q, k, _ = case.reads
        queries = q[0, ..., 0].numel()
        cells = queries * k[0, ..., 0].numel()
        if (segments := case.attributes["segments"]) is not None:
            cells = Layout.of(filled(segments, queries), target_id=None).rows(0, queries).sum()
        assert cost_of("attention", case).flops == 2 * 2 * cells * len(q) * q.shape[-1]


@pytest.mark.parametrize("name", of_kind("move"))
def test_a_move_does_no_arithmetic(name):
    assert {cost_of(name, case).flops for case in cases(name)} == {0}


@pytest.mark.parametrize("name", sorted(MACHINES))
def test_a_machine_moves_its_output_and_at_most_all_that_it_reads_twice(name):
    machine = MACHINES[name]
    for case in cases(name):
        reads = [spec_of(read) for read in case.reads]
        out = machine.rule(*reads, **case.attributes)
        least = 1 if machine.action == "update_cache" else out.nbytes  # a cache is written only in part
        assert least <= cost_of(name, case).bytes <= 2 * (out.nbytes + sum(read.nbytes for read in reads))
