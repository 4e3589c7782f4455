"""Attention within each of the texts that lie end to end in a run."""

from jiuzhang_cli.backends.cpu.compiled.arguments import PackedAttention
from jiuzhang_cli.backends.cpu.compiled.language import inlined
from jiuzhang_cli.backends.cpu.compiled.scalars import read_int
from jiuzhang_cli.backends.cpu.compiled.wide_attention import attend_block


@inlined
def text_around(a: PackedAttention, token: int) -> tuple[int, int]:
    """Find where the token's text starts and ends."""
    start = token
    while start > 0 and read_int(a.positions, start) != 0:
        start -= 1
    end = token + 1
    while end < a.tokens and read_int(a.positions, end) != 0:
        end += 1
    return start, end


def attend(start: int, end: int, a: PackedAttention, scratch: int) -> None:
    """Attend within each text. An item is one head of the blocks of queries that begin among some tokens.

    A block lies within one text.
    """
    width = a.heads * a.head_width
    key_width = width // a.group
    for item in range(start, end):
        head = item % a.heads
        token = item // a.heads * a.item_tokens
        last = min(token + a.item_tokens, a.tokens)
        while token < last:
            text_start, text_end = text_around(a, token)
            history = text_start * key_width + head // a.group * a.head_width
            for first in range(token + (text_start - token) % a.query_block, min(last, text_end), a.query_block):
                queries = min(a.query_block, text_end - first)
                keys = (first + queries if a.causal else text_end) - text_start
                reach = first - text_start if a.causal else keys
                attend_block(a, scratch, first * width + head * a.head_width, queries, history, keys, key_width, reach)
            token = text_end
