"""What the text engine needs of an architecture, and the inputs that all their plans take."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layer_kinds import FULL
from jiuzhang_cli.models.storage import Storage


class Sizes(NamedTuple):
    """The most that one run of a plan can take. A row is one sequence of the batch, and has a slot in the cache."""

    tokens: int  # new ones, in each row
    positions: int  # that a slot holds
    rows: int = 1
    slots: int | None = None  # by default, one for each row
    logit_tokens: int = 1  # the logits are those of each row's last tokens, up to this many
    is_spliced: bool = False  # whether the tokens are a picture's. Only an architecture that takes pictures is asked.
    # The most tokens that any plan on the same caches appends in one run. With it, a window's cache can be a ring.
    longest_run: int | None = None


class TextArchitecture(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def storage(self) -> Storage: ...

    def for_tensors(self, names: Collection[str]) -> "TextArchitecture":
        """The architecture that computes what transformers does for a checkpoint that stores these tensors."""

    def plan(self, sizes: Sizes) -> Plan:
        """Starts with `text_plan`, and has the output `logits`."""


class TextInputs(NamedTuple):
    ids: Value
    positions: Value
    cache_rows: Value  # for each row, its slot and its length there


def text_plan(sizes: Sizes, dtype: str, position_axes: int | None = None) -> tuple[Builder, TextInputs]:
    """A builder with its inputs declared. With `position_axes`, a position is that many numbers, as for RoPE."""
    slots = sizes.slots or sizes.rows
    plan = Builder("text", "text", dtype, tokens=sizes.tokens, positions=sizes.positions, rows=sizes.rows, slots=slots)
    if sizes.longest_run:
        plan.limits["longest_run"] = sizes.longest_run
    cache_rows = plan.input("rows", "rows", 2, dtype="int64")
    ids = plan.input("ids", "rows", "tokens", dtype="int64")
    last_axis = () if position_axes is None else (position_axes,)
    positions = plan.input("positions", "rows", "tokens", *last_axis, dtype="int64")
    return plan, TextInputs(ids, positions, cache_rows)


def spliced(w: Scope, x: Value) -> Value:
    """The embeddings `x`, with a picture's in place of its placeholders'.

    It declares two inputs: `spliced` is zero at any text, and `is_text` is 1 there and 0 elsewhere.
    """
    rows, tokens, width = x.shape
    kept = x * x.builder.input("is_text", rows, tokens, 1)
    return call("add", kept, x.builder.input("spliced", rows, tokens, width), at=w.with_pictures)


def last_tokens(w: Scope, x: Value, count: int) -> Value:
    return call("take", x, at=w.last_token, axis=1, start=-count, end=None)


def refuse_shared_switches(config: Config) -> None:
    """Refuse what transformers applies to every architecture, and no plan here implements."""
    config.insist(quantization_config=None, is_causal=True, per_layer_config={})
    config.insist(attention_chunk_size=None, num_kv_shared_layers=0, transformers_weights=None)


def refuse_windows(config: Config, context: int) -> None:
    """For an architecture without sliding windows, where transformers would still cut its cache to the window."""
    if config.size("sliding_window", context) < context:
        raise config.fault("sliding_window is set, and this architecture has no window. If it is a leftover, remove it")
    if set(config.items("layer_types", str, ())) - {FULL}:
        raise config.unsupported("layer_types")
