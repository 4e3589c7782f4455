"""What the convolutional networks share: norms, residual blocks, and moving pixels into channels and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.models.layers import conv, linear, silu

RGB = 3

Grid = tuple[int, int]  # height and width, in tokens
Layer = Callable[[Scope, Value], Value]
# The order in which a square of pixels lists its values once it is folded, from the slowest axis to the fastest.
FoldOrder = Literal["row column channel", "channel row column", "channel column row"]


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
