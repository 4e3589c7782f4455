"""Attention on the compiled routines."""

from collections.abc import Sequence
from math import prod

from jiuzhang_cli.backends.cpu.cache import Routine
from jiuzhang_cli.backends.cpu.compiled.arguments import Attention
from jiuzhang_cli.backends.cpu.compiled.sizes import (
    HEAD_BLOCK,
    PANEL,
    QUERY_PANELS_BYTES,
    WIDEST_HEAD,
    ceil_divide,
    query_panel_bytes,
)
from jiuzhang_cli.backends.cpu.kernels.kernel import Kernel, Operands, Work, are_float32, format_of, is_cache_type
from jiuzhang_cli.backends.cpu.kernels.products import is_torch_narrow
from jiuzhang_cli.backends.cpu.program import HEAVY, Op
from jiuzhang_cli.engine.buffers import Buffer

NARROW = "narrow_attention.attend"
WIDE = "wide_attention.attend"

# Narrow attention's work grows with the cache, which a binding cannot know. This much is always shared finely.
NARROW_WORK = 1 << 24
# Without a mask, Torch's own kernel is at full speed on heads wider than this.
WIDEST_UNMASKED_HEAD = 160
# Later queries see more keys, so causal attention is shared out in smaller blocks than would fit.
CAUSAL_QUERY_BLOCK = 8 * PANEL
ITEMS_FOR_EACH_THREAD = 4


def most_queries(head_width: int) -> int:
    """That a work item of the wide routine has room for. Each item copies all its keys, so more is cheaper."""
    return PANEL * (QUERY_PANELS_BYTES // query_panel_bytes(head_width))


class CachedAttention(Kernel):
    machines = ("cached_attention",)

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        q, keys, _, _ = operands.reads
        self.rows, self.queries, width = q.shape
        _, self.key_heads, self.positions, self.head_width = keys.shape
        self.format = format_of(keys)
        self.heads = width // self.head_width
        self.group = self.heads // self.key_heads
        self.query_block = min(CAUSAL_QUERY_BLOCK, most_queries(self.head_width))

    def accepts(self) -> bool:
        q, keys, values, _ = self.operands.reads
        return are_float32(q) and keys.dtype == values.dtype and is_cache_type(keys)

    def arguments(self, out: Buffer, reads: Sequence[Buffer]) -> Attention:
        q, keys, values, slots = reads
        return Attention(
            format=self.format,
            out=out.address,
            q=q.address,
            keys=keys.address,
            values=values.address,
            slots=slots.address,
            queries=self.queries,
            positions=self.positions,
            heads=self.heads,
            group=self.group,
            head_width=self.head_width,
            query_block=self.query_block,
            window=min(self.options.get("window") or self.positions, self.positions),
        )


class NarrowCachedAttention(CachedAttention):
    """Takes each new token by itself."""

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        items = self.rows * self.queries * self.key_heads * ceil_divide(self.group, HEAD_BLOCK)
        return [Op(Routine(NARROW, self.format), self.arguments(out, reads), items, NARROW_WORK)]


class WideCachedAttention(CachedAttention):
    def accepts(self) -> bool:
        return super().accepts() and self.operands.has_many_rows and self.head_width <= WIDEST_HEAD

    def bind(self, out: Buffer, reads: Sequence[Buffer], workspace: Buffer) -> Work:
        items = self.rows * self.heads * ceil_divide(self.queries, self.query_block)
        return [Op(Routine(WIDE, self.format), self.arguments(out, reads), items, HEAVY)]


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
        arguments = Attention(
            format=format_of(keys.spec),
            out=out.address,
            q=q.address,
            keys=keys.address,
            values=values.address,
            slots=0,
            queries=queries,
            positions=positions,
            heads=q.shape[-1] // head_width,
            group=1,
            head_width=head_width,
            query_block=PANEL * ceil_divide(queries, PANEL * blocks),
            window=positions,
        )
        items = all_heads * ceil_divide(queries, arguments.query_block)
        return [Op(Routine(WIDE, arguments.format), arguments, items, HEAVY)]
