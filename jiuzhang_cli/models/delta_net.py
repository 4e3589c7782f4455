"""A Gated DeltaNet layer, which stands in for attention. Its two states have the same size however long the text."""

from typing import NamedTuple, Protocol, runtime_checkable

from jiuzhang_cli.engine.builder import Scope, Value, call, named
from jiuzhang_cli.machines.recurrence import DeltaHeads
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import Table, linear, silu
from jiuzhang_cli.models.text import CacheRows

# Stored as [channels, 1, taps]. The plan has each tap's channels side by side.
TRANSPOSED = ("*.conv1d.weight",)
MOST_TAPS = 64
WIDEST_HEAD = 1024


class DeltaNet(NamedTuple):
    sizes: DeltaHeads
    taps: int  # how many tokens the convolution sees
    tiled: bool  # whether the heads are in GGUF's order, in which the key heads take turns

    @classmethod
    def read(cls, config: Config) -> "DeltaNet":
        sizes = DeltaHeads(
            heads=config.size("linear_num_value_heads", 32),
            key_width=config.size("linear_key_head_dim", 128, WIDEST_HEAD),
            value_width=config.size("linear_value_head_dim", 128, WIDEST_HEAD),
            key_heads=config.size("linear_num_key_heads", 16),
        )
        if sizes.heads % sizes.key_heads:
            raise config.fault("linear_num_key_heads must divide linear_num_value_heads")
        taps = config.size("linear_conv_kernel_dim", 4, MOST_TAPS)
        if taps == 1:
            raise config.unsupported("linear_conv_kernel_dim")
        return cls(sizes, taps, config.get("tiled_value_heads", bool, False))


@runtime_checkable
class HasDeltaNet(Protocol):
    """An architecture in which the layers of the kind LINEAR have a DeltaNet."""

    @property
    def delta_net(self) -> DeltaNet: ...

    @property
    def layer_kinds(self) -> tuple[str, ...]: ...


def delta_net(w: Scope, x: Value, cache_rows: CacheRows, c: DeltaNet, eps: float) -> Value:
    heads, key_width, value_width, _ = c.sizes
    projected = linear(w.in_proj_qkv, x, c.sizes.channels)
    gate = linear(w.in_proj_z, x, c.sizes.value_channels)
    strengths = linear(w.in_proj_b, x, heads)
    log_decays = call("log_decay", linear(w.in_proj_a, x, heads), w.A_log(heads), w.dt_bias(heads), at=w.log_decay)
    table = cache_rows.states()
    qkv = convolved(w, projected, table, c.taps)

    state = x.builder.state(w.recurrent_state, "recurrent", table.pages, heads, key_width, value_width)
    results = call("delta_rule", state, qkv, log_decays, strengths, table.rows, at=w.delta_rule, tiled=c.tiled)
    call("update_delta_state", state, qkv, log_decays, results, table.rows, tiled=c.tiled)

    outputs = call("take", results, at=w.outputs, axis=-1, start=0, end=c.sizes.value_channels)
    normed = call("rms_norm", outputs, w.norm.weight(value_width), at=w.normed, eps=eps)
    gated = named("heads", call("multiply", normed, silu(gate), at=w.gated), head_width=value_width)
    return linear(w.out_proj, gated, x.width)


def convolved(w: Scope, x: Value, table: Table, taps: int) -> Value:
    recent = x.builder.state(w.conv_state, "recurrent", table.pages, taps - 1, x.width)
    mixed = call("short_convolution", recent, x, w.conv1d.weight(taps, 1, x.width), table.rows, at=w.convolved)
    call("keep_recent", recent, x, table.rows)
    return mixed
