"""Reading the table of pages that `engine/states.py` describes."""

from typing import NamedTuple

from jiuzhang_cli.backends.cpu.compiled.arguments import Address
from jiuzhang_cli.backends.cpu.compiled.language import inlined
from jiuzhang_cli.backends.cpu.compiled.scalars import read_int
from jiuzhang_cli.engine.states import PAGE_TOKENS


class Row(NamedTuple):
    pages: Address
    page_count: int
    start: int  # the position of its first token
    tokens: int
    first_token: int  # the index of that token in the run


@inlined
def read_row(rows: Address, columns: int, number: int) -> Row:
    first_token = start = tokens = 0
    for end in range(columns, (number + 2) * columns, columns):
        first_token += tokens
        start = read_int(rows, end - 2)
        tokens = read_int(rows, end - 1) - start
    return Row(rows + 8 * number * columns, columns - 2, start, tokens, first_token)


@inlined
def page_of(row: Row, position: int) -> int:
    page: int = read_int(row.pages, position // PAGE_TOKENS % row.page_count)
    return page


@inlined
def state_after(row: Row, token: int) -> int:
    """Give the page that has a recurrent state once it has taken in one of the row's tokens, or none for -1."""
    page: int = read_int(row.pages, 0 if token < 0 else max(row.page_count - row.tokens + token, 1))
    return page
