"""Machines that move and rearrange values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import FLOATS, Shape, Spec


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def take_rule(x: Spec, *, axis: int, start: int, end: int | None) -> Spec:
    size = len(range(x.shape[axis])[start:end])
    require(size > 0 and (end or 0) <= x.shape[axis], "the range lies outside the pond")
    return Spec(resized(x.shape, axis, size), x.dtype)


@machine(take_rule, traffic=lambda out, x, **_: 2 * out.nbytes, action="copy")
def take(x: Tensor, *, axis: int, start: int, end: int | None) -> Tensor:
    """`x[start:end]` along one axis."""
    span = range(x.shape[axis])[start:end]
    return x.narrow(axis, span.start, len(span))


def concat_rule(*parts: Spec, axis: int) -> Spec:
    require(len({(resized(part.shape, axis, 0), part.dtype in FLOATS) for part in parts}) == 1, "the other axes differ")
    return Spec(resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)


@machine(concat_rule, action="concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, dim=axis)


def upsample_rule(x: Spec, *, height: int, width: int) -> Spec:
    require(len(x.shape) == 4 and x.shape[1:3] == ((height + 1) // 2, (width + 1) // 2), "that is not twice the size")
    return Spec((x.shape[0], height, width, x.shape[3]))


@machine(upsample_rule, action="copy")
def upsample(x: Tensor, *, height: int, width: int) -> Tensor:
    """Double every pixel. An odd size drops the last copy."""
    doubled = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(3, 4).flatten(1, 2)
    return doubled[:, :height, :width]


def spread_rule(x: Spec, *, factor: int, sources: tuple[int, ...]) -> Spec:
    require(len(x.shape) == 4, "it takes [batch, height, width, channels]")
    require(len(sources) % factor**2 == 0 and 0 <= min(sources) <= max(sources) < x.shape[3], "bad source channels")
    return Spec((x.shape[0], x.shape[1] * factor, x.shape[2] * factor, len(sources) // factor**2))


@machine(spread_rule, action="copy")
def spread(x: Tensor, *, factor: int, sources: tuple[int, ...]) -> Tensor:
    """Grow each pixel into a square. `sources` gives the input channel for each (row, column, channel) of it."""
    batch, height, width, _ = x.shape
    squares = (
        x[..., torch.as_tensor(sources, device=x.device)].view(batch, height, width, factor, factor, -1).transpose(2, 3)
    )
    return squares.reshape(batch, height * factor, width * factor, -1)


def pool_rule(x: Spec, *, factor: int, sources: tuple[int, ...], channels: int) -> Spec:
    require(
        len(x.shape) == 4 and x.shape[1] % factor == x.shape[2] % factor == 0, "the squares do not tile the picture"
    )
    require(len(sources) % channels == 0 and -1 <= min(sources) <= max(sources) < factor**2 * x.shape[3], "bad sources")
    return Spec((x.shape[0], x.shape[1] // factor, x.shape[2] // factor, channels))


@machine(pool_rule, lambda out, x, **_: x.level)
def pool(x: Tensor, *, factor: int, sources: tuple[int, ...], channels: int) -> Tensor:
    """Shrink each square of pixels to one, whose channels are the means of equal runs of `sources`.

    A source counts through the square's (row, column, channel); -1 is a zero.
    """
    batch, height, width, _ = x.shape
    squares = x.view(batch, height // factor, factor, width // factor, -1).transpose(2, 3).flatten(3)
    chosen = F.pad(squares, (0, 1))[..., torch.as_tensor(sources, device=x.device)]
    return chosen.view(*squares.shape[:3], channels, -1).mean(-1)


def merge_tokens_rule(x: Spec, *, count: int) -> Spec:
    require(len(x.shape) == 3 and x.shape[1] % count == 0, f"the tokens do not come in groups of {count}")
    return Spec((x.shape[0], x.shape[1] // count, x.shape[2] * count))


@machine(merge_tokens_rule, action="copy")
def merge_tokens(x: Tensor, *, count: int) -> Tensor:
    return x.reshape(len(x), -1, x.shape[2] * count)


def check_cache(cache: Spec, x: Spec, rows: Spec) -> None:
    require(len(cache.shape) == 4 and len(x.shape) == 3, "it takes a cache and [rows, tokens, channels]")
    require(rows == Spec((x.shape[0], 2), "int64"), "each row needs a slot and a length")


def update_cache_rule(cache: Spec, new: Spec, rows: Spec) -> Spec:
    check_cache(cache, new, rows)
    require(new.shape[2] == cache.shape[1] * cache.shape[3], "the heads do not fit the cache")
    return cache


@machine(update_cache_rule, traffic=lambda out, cache, new, rows: 2 * new.nbytes, action="update_cache")
def update_cache(cache: Tensor, new: Tensor, rows: Tensor) -> Tensor:
    """Write each row's tokens, in place, as the last ones of its slot's `length`."""
    _, heads, _, head_width = cache.shape
    for tokens, (slot, length) in zip(new, rows.tolist(), strict=True):
        cache[slot, :, length - len(tokens) : length] = tokens.view(-1, heads, head_width).transpose(0, 1)
    return cache
