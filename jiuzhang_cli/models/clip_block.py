"""CLIP's transformer block. SigLIP's is the same, down to the names of its weights."""

from typing import NamedTuple

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.models.attention_rules import AttentionRule
from jiuzhang_cli.models.layers import Activation, layer_norm, linear, plain_mlp


class ClipBlock(NamedTuple):
    inner: int  # the width inside the MLP
    head_width: int
    activation: Activation
    eps: float


def clip_block(w: Scope, x: Value, attend: AttentionRule, c: ClipBlock, unpadded: int | None = None) -> Value:
    """Run one block. With `unpadded`, only that many first tokens are keys."""
    x = x + named("attention_out", attention(w.self_attn, layer_norm(w.layer_norm1, x, c.eps), attend, c, unpadded))
    fed = plain_mlp(w.mlp.fc1, w.mlp.fc2, layer_norm(w.layer_norm2, x, c.eps), c.inner, x.width, c.activation)
    return named("residual", x + named("mlp_out", fed))


def attention(w: Scope, x: Value, attend: AttentionRule, c: ClipBlock, unpadded: int | None) -> Value:
    attended = x if unpadded is None else call("take", x, at=w.unpadded, axis=1, start=0, end=unpadded)
    q = linear(w.q_proj, x, x.width, bias=True)
    k = linear(w.k_proj, attended, x.width, bias=True)
    v = linear(w.v_proj, attended, x.width, bias=True)
    mixed = named("heads", attend(w, q, k, v, c.head_width), head_width=c.head_width)
    return linear(w.out_proj, mixed, x.width, bias=True)
