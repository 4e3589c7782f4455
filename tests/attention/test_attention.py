"""Segmented attention against the rule written out densely."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import filled, visibility
from jiuzhang_cli.machines import attention as machines
from tests.helpers.cases import cases


def dense_mask(segments, length):
    ids, valid = torch.full((length,), -1), torch.ones(length, dtype=torch.bool)
    for start, end, image_id, is_valid in segments:
        ids[start:end], valid[start:end] = image_id, is_valid
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    return (causal | (ids[:, None] == ids) & (ids >= 0)) & valid


@pytest.mark.parametrize("mask_rows", [3, 256])
def test_segments_equal_the_dense_mask(mask_rows, monkeypatch):
    monkeypatch.setattr(machines, "MASK_ROWS", mask_rows)
    for case in cases("attention", 200):
        length, segments = case.reads[0].shape[1], case.attributes["segments"]
        mask = None if segments is None else dense_mask(segments, length)
        q, k, v = (machines.split_heads(x, case.attributes["head_width"]) for x in case.reads)
        expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)
        torch.testing.assert_close(machines.attention(*case.reads, **case.attributes), expected.nan_to_num())
        assert segments is None or sum(seen.cells for seen in visibility(filled(segments, length))) == mask.sum()


def test_a_window_equals_the_dense_mask(monkeypatch):
    """A sink is one more key, with a given score and a value of zero."""
    monkeypatch.setattr(machines, "MASK_ROWS", 4)
    for case in cases("cached_attention", 100):
        q, keys, values, *sinks, rows = case.reads
        *pages, start, end = rows[0].tolist()
        positions = torch.arange(end)
        gaps = positions[start:, None] - positions
        seen = (gaps >= 0) & (gaps < (case.attributes["window"] or 1000))
        places = torch.tensor(pages)[positions // 64 % len(pages)], slice(None), positions % 64
        held = [cache[places].transpose(0, 1)[None].nan_to_num() for cache in (keys, values)]
        queries = machines.split_heads(q[:, : end - start], keys.shape[3])
        biases = torch.where(seen, 0.0, -torch.inf).expand(queries.shape[1], -1, -1)
        for sink in sinks:
            held = [F.pad(cache, (0, 0, 0, 1)) for cache in held]
            biases = torch.cat([biases, sink.float().view(-1, 1, 1).expand(-1, end - start, 1)], dim=-1)
        expected = F.scaled_dot_product_attention(queries, *held, biases, enable_gqa=True).transpose(1, 2).flatten(2)
        torch.testing.assert_close(
            machines.cached_attention(*case.reads, **case.attributes)[:, : end - start], expected
        )


@given(st.integers(1, 12), st.integers(1, 14), st.integers(0, 11))
def test_a_layouts_window_is_the_one_that_the_engine_applies(length, window, first):
    """Equal scores, and values that are one-hot by position, make the machine give back its own mask."""
    keys, values = torch.zeros(1, 1, length, length), torch.eye(length)[None, None]
    shares = machines.cached_attention(keys[0], keys, values, torch.tensor([[0, 0, length]]), window=window)
    applied, layout = (shares[0] > 0).numpy(), Layout.causal(length, window)
    assert (layout.rows(first % length, length) == applied[first % length :]).all()
    assert layout.allowed_cells == applied.sum()


@pytest.mark.parametrize("name", ["attention", "cached_attention", "prefixed_attention"])
def test_nan_in_a_query_is_not_mistaken_for_a_masked_row(name):
    for case in cases(name):
        if not case.attributes.get("segments"):
            case.reads[0].view(-1)[0] = torch.nan
            assert getattr(machines, name)(*case.reads, **case.attributes).isnan().any()
