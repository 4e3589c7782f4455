"""Attention on the compiled routines."""

from collections.abc import Sequence
from math import prod

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled import arguments
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    MOST_LINES,
    PANEL,
    QUERY_PANELS_BYTES,
    WIDEST_HEAD,
    ceil_divide,
    query_panel_bytes,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Work, are_float32, format_of, is_cache_type
from jiuzhang_cli.backends.cpu.kernels.products import is_torch_narrow
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import TURNED, Spec
from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.machines.attention import sinks_and_rows

# Without a mask, Torch's own kernel is at full speed on heads wider than this.
WIDEST_UNMASKED_HEAD = 160
ITEMS_FOR_EACH_THREAD = 4
# A work item of packed attention starts its queries among this many tokens.
PACKED_ITEM_TOKENS = 256
# The queries and outputs of a work item of paged attention have up to this many floats each, to stay in the cache.
MOST_LINE_FLOATS = 24 << 10
# A thread's scratch has room for this many, which one token's may need.
WIDEST_GROUP = 96 << 10


def most_queries(head_width: int) -> int:
    """Count the queries that a work item of the wide routine has room for. Each item copies all its keys."""
    return PANEL * (QUERY_PANELS_BYTES // query_panel_bytes(head_width))


def is_paged(cache: Spec) -> bool:
    return is_cache_type(cache) and cache.shape[2] == PAGE_TOKENS


class UpdateCache(Kernel):
    machines = ("update_cache",)

    def accepts(self) -> bool:
        cache, new, _ = self.operands.reads
        return are_float32(new) and is_paged(cache)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        _, new, rows = reads
        _, heads, _, head_width = out.shape
        is_turned = out.spec.format == TURNED
        update = arguments.UpdateCache(
            format=format_of(out.spec),
            cache=out.address,
            new=new.address,
            rows=rows.address,
            columns=rows.shape[1],
            heads=heads,
            head_width=head_width,
            is_turned=is_turned,
        )
        work = new.nbytes * (16 if is_turned else 1)  # a turned value is written by itself
        return [Op(Routine("paged_attention.update_cache", update.format), update, rows.shape[0] * heads, work)]


class PagedAttention(Kernel):
    machines = ("cached_attention",)

    def accepts(self) -> bool:
        q, keys, values, *sinks, _ = self.operands.reads
        group_width = q.shape[-1] // keys.shape[1]
        fits_scratch = group_width // keys.shape[3] <= MOST_LINES and group_width <= WIDEST_GROUP
        are_readable = is_paged(keys) and keys.format == TURNED and values == Spec(keys.shape, keys.dtype)
        return are_float32(q, *sinks) and are_readable and fits_scratch

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        q, keys, values, *last = reads
        sinks, rows = sinks_and_rows(last)
        _, key_heads, _, head_width = keys.shape
        row_count, columns = rows.shape
        group = q.shape[-1] // (key_heads * head_width)
        longest_row = prod(q.shape[:2]) - (row_count - 1)
        most_tokens = max(min(MOST_LINES, MOST_LINE_FLOATS // head_width) // group, 1)
        blocks = ceil_divide(longest_row, most_tokens)
        attention = arguments.PagedAttention(
            format=format_of(keys.spec),
            out=out.address,
            q=q.address,
            keys=keys.address,
            values=values.address,
            sinks=0 if sinks is None else sinks.address,
            rows=rows.address,
            columns=columns,
            key_heads=key_heads,
            group=group,
            head_width=head_width,
            window=min(self.options.get("window") or columns * PAGE_TOKENS, columns * PAGE_TOKENS),
            block_tokens=most_tokens,
            blocks=blocks,
        )
        return [
            Op(Routine("paged_attention.attend", attention.format), attention, row_count * blocks * key_heads, HEAVY)
        ]


class PackedAttention(Kernel):
    machines = ("packed_attention",)

    def accepts(self) -> bool:
        return self.options["head_width"] <= WIDEST_HEAD and are_float32(*self.operands.reads[:3])

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        q, keys, values, positions = reads
        head_width = self.options["head_width"]
        attention = arguments.PackedAttention(
            format=format_of(keys.spec),
            out=out.address,
            q=q.address,
            keys=keys.address,
            values=values.address,
            positions=positions.address,
            tokens=positions.level,
            heads=q.shape[-1] // head_width,
            group=q.shape[-1] // keys.shape[-1],
            head_width=head_width,
            causal=self.options["causal"],
            query_block=min(most_queries(head_width), PACKED_ITEM_TOKENS),
            item_tokens=PACKED_ITEM_TOKENS,
        )
        items = attention.heads * ceil_divide(attention.tokens, PACKED_ITEM_TOKENS)
        return [Op(Routine("wide_attention.attend_packed", attention.format), attention, items, HEAVY)]


class UnmaskedAttention(Kernel):
    machines = ("attention",)

    def accepts(self) -> bool:
        q, keys, values = self.operands.reads
        widest = WIDEST_HEAD if is_torch_narrow() else WIDEST_UNMASKED_HEAD
        if self.options["segments"] is not None or self.options["head_width"] > widest:
            return False
        return keys.shape[-1] == q.shape[-1] and are_float32(q, keys, values)

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        q, keys, values = reads
        positions = prod(keys.shape[1:-1])
        queries = prod(q.shape[1:-1])
        head_width = self.options["head_width"]
        all_heads = q.level // (queries * head_width)
        blocks_to_busy_the_threads = ceil_divide(ITEMS_FOR_EACH_THREAD * self.operands.threads, all_heads)
        blocks = max(ceil_divide(queries, most_queries(head_width)), blocks_to_busy_the_threads)
        attention = arguments.Attention(
            format=format_of(keys.spec),
            out=out.address,
            q=q.address,
            keys=keys.address,
            values=values.address,
            queries=queries,
            positions=positions,
            heads=q.shape[-1] // head_width,
            head_width=head_width,
            query_block=PANEL * ceil_divide(queries, PANEL * blocks),
        )
        items = all_heads * ceil_divide(queries, attention.query_block)
        return [Op(Routine("wide_attention.attend", attention.format), attention, items, HEAVY)]
