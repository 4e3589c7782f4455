"""Between a picture's latents and the decoder's tokens. Time enters only here, and never inside the decoder."""

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.models.flow_layers import TIME_WIDTH
from jiuzhang_cli.models.layers import conv, gelu, linear, one_plus, plain_mlp, silu, split, timestep_embedding
from jiuzhang_cli.models.picture_layers import GroupNorm

group_norm = GroupNorm(groups=32, eps=1e-5)


def embed_time(w: Scope, time: Value, width: int) -> Value:
    return plain_mlp(w.mlp[0], w.mlp[2], timestep_embedding(w.sinusoids, time, TIME_WIDTH), width, width, gelu)


def to_tokens(w: Scope, latents: Value, time: Value, inner: int, width: int) -> Value:
    """Embed latents as a token for each latent pixel, row by row."""
    x = conv(w.patch_embed.model[0], latents, inner)
    x = timed_block(w.patch_embed.model[1], x, embed_time(w.time_embed, time, width), width)
    rows, down, across, _ = x.shape
    return call("reshape", x, shape=(rows, down * across, width))


def to_velocity(w: Scope, tokens: Value, time: Value, inner: int, shape: tuple[int, int, int]) -> Value:
    """Turn the decoder's tokens into velocities. `shape` is that of one picture's latents."""
    down, across, channels = shape
    x = call("reshape", tokens, at=w.final_layer.grid, shape=(tokens.shape[0], down, across, tokens.width))
    x = timed_block(w.final_layer.model[0], x, embed_time(w.time_embed_2, time, tokens.width), inner)
    head = w.final_layer.model[1]
    return conv(head[2], silu(group_norm(head[0], x)), channels)


def timed_block(w: Scope, x: Value, time: Value, channels: int) -> Value:
    """Apply a residual block in which the time scales and shifts each channel between the two convolutions."""
    scale, shift = split(linear(w.emb_layers[1], silu(time), 2 * channels, bias=True), 2)
    y = conv(w.in_layers[2], silu(group_norm(w.in_layers[0], x)), channels)
    y = group_norm(w.out_layers[0], y) * one_plus(scale) + shift
    shortcut = x if x.width == channels else conv(w.skip_connection, x, channels, size=1)
    return shortcut + conv(w.out_layers[3], silu(y), channels)
