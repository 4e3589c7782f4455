"""Layouts and masks for tests, and reading what `jz mask` prints."""

import json

import numpy as np
import torch
from hypothesis import strategies as st
from transformers.masking_utils import sliding_window_causal_mask_function

from jiuzhang_cli.attention.layout import Layout

ITEMS = st.tuples(st.sampled_from(["text", "pad", "img0", "img1", "img2", "target"]), st.integers(1, 9))
LAYOUTS = st.lists(ITEMS, min_size=1, max_size=8).map(lambda items: ",".join(f"{kind}:{n}" for kind, n in items))
EDIT = "text:5,pad:3,img0:3x2,img1:2x3,text,target:3x3"


def dense(text):
    layout = Layout.parse(text)
    return layout.rows(0, layout.length)


def windowed(length, window):
    """Give the mask that transformers builds."""
    tokens = torch.arange(length)
    return sliding_window_causal_mask_function(window)(0, 0, tokens[:, None], tokens[None]).numpy()


def bits(outcome):
    return np.array([[digit == "1" for digit in line] for line in outcome.text.split()])


def failures(outcome):
    report = json.loads(outcome.stdout)
    failed = [check["name"] for check in report["checks"] if not check["ok"]]
    assert outcome.code == bool(failed) and all(name in outcome.stderr for name in failed)
    return failed
