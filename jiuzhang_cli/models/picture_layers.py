"""What picture networks share: residual and CLIP blocks, folding pixels into channels, and a timestep's embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.models.attention_rules import AttentionRule
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import Activation, conv, layer_norm, linear, plain_mlp, silu, timestep_embedding

RGB = 3

Grid = tuple[int, int]  # height and width, in tokens
Layer = Callable[[Scope, Value], Value]
# The order in which a square of pixels lists its values once it is folded, from the slowest axis to the fastest.
FoldOrder = Literal["row column channel", "channel row column", "channel column row"]
TIME_WIDTH = 256


@dataclass(frozen=True)
class GroupNorm:
    groups: int
    eps: float

    def __call__(self, w: Scope, x: Value) -> Value:
        return call("group_norm", x, w.weight(x.width), w.bias(x.width), at=w, groups=self.groups, eps=self.eps)


def resnet(w: Scope, x: Value, channels: int, norm: Layer, time: Value | None = None) -> Value:
    """Run a residual block. In a UNet, the timestep's embedding shifts each channel between the two convolutions."""
    shift = None if time is None else linear(w.time_emb_proj, time, channels, bias=True)
    y = conv(w.conv1, silu(norm(w.norm1, x)), channels)
    if shift is not None:
        y = shift + y
    shortcut = x if x.width == channels else conv(w.conv_shortcut, x, channels, size=1)
    return shortcut + conv(w.conv2, silu(norm(w.norm2, y)), channels)


def vae_middle(w: Scope, x: Value, norm: Layer, attention: Layer) -> Value:
    """Run the block that an autoencoder has at its smallest size."""
    x = resnet(w.resnets[0], x, x.width, norm)
    x = x + attention(w.attentions[0], x)
    return resnet(w.resnets[1], x, x.width, norm)


def folded(x: Value, side: int, order: FoldOrder) -> Value:
    """Fold each square of pixels into one pixel that has all their channels."""
    sources = _folded_places(side, x.width, order)
    return call("pool", x, factor=side, sources=tuple(sources.tolist()), channels=len(sources))


def unfolded(x: Value, side: int, order: FoldOrder) -> Value:
    """Undo `folded`."""
    sources = _folded_places(side, x.width // side**2, order).argsort()
    return call("spread", x, factor=side, sources=tuple(sources.tolist()))


def _folded_places(side: int, channels: int, order: FoldOrder) -> np.ndarray:
    """Find, for each channel of a folded pixel, the place of its value in the square as a picture stores that."""
    stored_order = ["row", "column", "channel"]
    places = np.arange(side * side * channels).reshape(side, side, channels)
    return places.transpose([stored_order.index(axis) for axis in order.split()]).ravel()


def embed_time(w: Scope, timestep: Value, width: int) -> Value:
    """Embed a `timestep` from 1000 to 0. Every reader takes the embedding through SiLU, so that is done here."""
    x = timestep_embedding(w.time_proj, timestep, TIME_WIDTH)
    embedder = w.timestep_embedder
    return silu(plain_mlp(embedder.linear_1, embedder.linear_2, x, width, width, silu, bias=False))


def scaled_norm(w: Scope, x: Value, scale: Value, eps: float) -> Value:
    """Apply a layer norm whose scale comes from the timestep, and not from a weight."""
    return call("layer_norm", x, at=w, eps=eps) * scale


def read_axis_widths(
    config: Config, default: tuple[int, ...], head_width: int, key: str = "axes_dims_rope"
) -> tuple[int, ...]:
    """Read how much of a head each position axis turns."""
    widths = config.items(key, int, default)
    are_even = all(width > 0 and width % 2 == 0 for width in widths)
    if len(widths) != len(default) or sum(widths) != head_width or not are_even:
        raise config.fault(f"{key} must be {len(default)} even widths that add up to {head_width}")
    return widths


class ClipBlock(NamedTuple):
    inner: int  # the width inside the MLP
    head_width: int
    activation: Activation
    eps: float


def clip_block(w: Scope, x: Value, attend: AttentionRule, c: ClipBlock, unpadded: int | None = None) -> Value:
    """Run one of CLIP's blocks. SigLIP's are the same, down to the names of their weights.

    With `unpadded`, only that many first tokens are keys.
    """
    x = x + named(
        "attention_out", _clip_attention(w.self_attn, layer_norm(w.layer_norm1, x, c.eps), attend, c, unpadded)
    )
    fed = plain_mlp(w.mlp.fc1, w.mlp.fc2, layer_norm(w.layer_norm2, x, c.eps), c.inner, x.width, c.activation)
    return named("residual", x + named("mlp_out", fed))


def _clip_attention(w: Scope, x: Value, attend: AttentionRule, c: ClipBlock, unpadded: int | None) -> Value:
    attended = x if unpadded is None else call("take", x, at=w.unpadded, axis=1, start=0, end=unpadded)
    q = linear(w.q_proj, x, x.width, bias=True)
    k = linear(w.k_proj, attended, x.width, bias=True)
    v = linear(w.v_proj, attended, x.width, bias=True)
    mixed = named("heads", attend(w, q, k, v, c.head_width), head_width=c.head_width)
    return linear(w.out_proj, mixed, x.width, bias=True)
