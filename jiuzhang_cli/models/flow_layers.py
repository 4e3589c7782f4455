"""What the transformers that denoise pictures share: the timestep's embedding, its norm, and RoPE's axes."""

from jiuzhang_cli.engine.builder import Scope, Value, call
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import plain_mlp, silu, timestep_embedding

TIME_WIDTH = 256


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
