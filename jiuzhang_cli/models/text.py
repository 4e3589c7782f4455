"""What the text engine needs of an architecture, and the inputs that all their plans take."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from jiuzhang_cli.engine.builder import Builder, Scope, Value, call
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.states import PAGE_TOKENS, page_span
from jiuzhang_cli.families.registry import ASSISTANTS, TEXT_ARCHITECTURES, family_of_type, resolve
from jiuzhang_cli.models.config import FULL, Config
from jiuzhang_cli.models.layers import DECODER, Table
from jiuzhang_cli.models.storage import Storage

WANTED_PREFIX = "wanted_"
# The input that says of each token whether its sequence is past the architecture's `longest_short_text`.
IS_LONG = "is_long"
# The name of the runs that read an answer's text again once it has become long.
REREAD = "reread"
# A run can keep a recurrent state after each of this many of a row's last tokens.
MOST_KEPT_STATES = 8


class Sizes(NamedTuple):
    """The most that one run of a plan can take, and that its caches can hold. A row is one sequence of the run."""

    tokens: int  # new ones, in all the rows together
    positions: int  # in one sequence
    rows: int = 1
    logit_tokens: int = 1  # the tokens whose logits are wanted
    pages: int | None = None  # in a cache that keeps every token. The default is what one sequence can need.
    windows: int | None = 1  # how many whole windows a sliding window's cache holds. With None it keeps every token.
    states: int = 1  # how many of each recurrent state can be held
    is_spliced: bool = False  # whether the tokens are a picture's. Only an architecture that takes pictures is asked.
    has_head: bool = False  # whether a head drafts for it. Only an architecture that `TakesHead` is asked.


class TextArchitecture(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def storage(self) -> Storage: ...

    def for_tensors(self, names: Collection[str]) -> "TextArchitecture":
        """Return the architecture that computes what transformers does with a checkpoint of these tensors."""

    def plan(self, sizes: Sizes) -> Plan:
        """Build the plan, which starts with `text_plan` and has the output `logits`."""


def text_architecture(config: Config) -> TextArchitecture:
    if (kind := config.get("model_type", str)) in ASSISTANTS:
        advice = f"Give it as the `draft` of its {family_of_type(kind).title} model"
        raise config.fault(f"this is an assistant, which only guesses ahead. {advice}")
    architecture: TextArchitecture = read_architecture(config, TEXT_ARCHITECTURES)
    return architecture


def read_architecture(config: Config, readers: Mapping[str, str]) -> Any:
    """Read a config with the function that `readers` names for its model_type."""
    kind = config.get("model_type", str)
    if kind not in readers:
        raise config.fault(f"the architecture {kind!r} is not supported. Supported: {', '.join(readers)}")
    return resolve(readers[kind])(config)


def longest_short_text(architecture: TextArchitecture) -> int:
    """Give the most tokens that a text can have before all its positions change their frequencies, as in LongRoPE."""
    long_rope = getattr(architecture, "long_rope", None)
    return long_rope.after if long_rope else architecture.context


class CacheRows(NamedTuple):
    """Declares the table of pages for each kind of cache, when a layer first asks for it."""

    plan: Builder
    sizes: Sizes
    prefix: str = ""  # of the tables' names

    def keys(self, window: int | None = None) -> Table:
        """Give the table for keys and values. Those behind a `window` drop their old pages where that saves any.

        They keep one more token for a head, which looks that much further back.
        """
        sizes = self.sizes
        whole = len(page_span(0, sizes.positions, PAGE_TOKENS))
        if window and sizes.windows:
            in_reach = len(page_span(0, window - 1 + sizes.tokens, PAGE_TOKENS)) + 1  # both ends may cut a page
            if in_reach < whole:
                rows = self._rows(f"window_{window}_rows", in_reach)
                return Table(rows, sizes.windows * in_reach, PAGE_TOKENS, window + sizes.has_head)
        return Table(self._rows("rows", whole), sizes.pages or whole, PAGE_TOKENS)

    def states(self) -> Table:
        """Give the table for recurrent states. One more page holds the zeros that they start from."""
        kept = min(self.sizes.states, MOST_KEPT_STATES)
        return Table(self._rows("state_rows", 1 + kept), 1 + self.sizes.states, page_tokens=1)

    def for_wanted_tokens(self) -> "CacheRows":
        """Give the tables for layers that run only on the tokens whose logits are wanted, which end each row."""
        return self._replace(prefix=WANTED_PREFIX)

    def _rows(self, name: str, pages: int) -> Value:
        return self.plan.input(self.prefix + name, "rows", pages + 2, dtype="int64")


class TextInputs(NamedTuple):
    ids: Value  # of all the rows, end to end
    positions: Value
    wanted: Value  # the indexes of the tokens whose logits are wanted
    cache_rows: CacheRows


def text_plan(sizes: Sizes, dtype: str, position_axes: int | None = None) -> tuple[Builder, TextInputs]:
    """Make a builder with its inputs declared. With `position_axes`, a position is that many numbers, as for RoPE."""
    plan = Builder(
        "text", "text", dtype, traits=DECODER, tokens=sizes.tokens, rows=sizes.rows, wanted=sizes.logit_tokens
    )
    ids = plan.input("ids", 1, "tokens", dtype="int64")
    last_axis = () if position_axes is None else (position_axes,)
    positions = plan.input("positions", 1, "tokens", *last_axis, dtype="int64")
    wanted = plan.input("wanted", "wanted", dtype="int64")
    return plan, TextInputs(ids, positions, wanted, CacheRows(plan, sizes))


def spliced(w: Scope, x: Value) -> Value:
    """Put a picture's embeddings in place of its placeholders' in `x`.

    It declares two inputs: `spliced` is zero at any text, and `is_text` is 1 there and 0 elsewhere.
    """
    rows, tokens, width = x.shape
    kept = x * x.builder.input("is_text", rows, tokens, 1)
    return call("add", kept, x.builder.input("spliced", rows, tokens, width), at=w.with_pictures)


def wanted_tokens(w: Scope, x: Value, inputs: TextInputs) -> Value:
    return call("take_tokens", x, inputs.wanted, at=w.last_token)


def refuse_shared_switches(config: Config) -> None:
    """Refuse what transformers applies to every architecture, and no plan here implements."""
    config.insist(quantization_config=None, is_causal=True, per_layer_config={})
    config.insist(attention_chunk_size=None, num_kv_shared_layers=0, transformers_weights=None)


def refuse_windows(config: Config, context: int) -> None:
    """Refuse a sliding window in an architecture that has none. transformers would still cut its cache to it."""
    if config.size("sliding_window", context) < context:
        raise config.fault("sliding_window is set, and this architecture has no window. If it is a leftover, remove it")
    if set(config.items("layer_types", str, ())) - {FULL}:
        raise config.unsupported("layer_types")
