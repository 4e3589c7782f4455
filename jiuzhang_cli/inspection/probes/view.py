"""The lens and the sweep as tables that fit 80 columns."""

from collections.abc import Iterator, Sequence
from math import exp, floor, log10
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from jiuzhang_cli.inspection.tables import WIDTH, wrapped
from jiuzhang_cli.text.lens import LensResult
from jiuzhang_cli.text.patching import PatchResult

LONGEST_TOKEN = 12  # in columns
LARGEST_EFFECTS = 10
MOST_DECIMALS = 6
# The lens's plot writes in each cell, so it shows only this many of the last positions.
MOST_LENS_COLUMNS = 24


class Effect(NamedTuple):
    layer: int
    column: int
    change: float


def shown(piece: str, longest: int = LONGEST_TOKEN) -> str:
    """Spell a token so that all of it can be seen: a space as a dot, and a line's end as Python writes it."""
    text = "".join("·" if each == " " else each if each.isprintable() else ascii(each)[1:-1] for each in piece)
    return (text or "''") if cell_len(text) <= longest else set_cell_size(text, longest - 1).rstrip() + "…"


def percentage(logprob: float) -> str:
    chance = 100 * exp(logprob)
    return f"{chance:.0f}%" if chance >= 9.95 else f"{chance:.1f}%"


def lens_table(result: LensResult) -> str:
    """Show each layer's likeliest tokens after the prompt's last."""
    last = [positions[-1] for positions in result.layers]
    columns = []
    if result.follow:
        logprobs, ranks = ([row[-1] for row in result.follow[key]] for key in ("logprobs", "ranks"))
        chances = _padded([shown(result.pieces[result.follow["token_id"]]), *map(percentage, logprobs)])
        places = _padded(["rank", *(f"{rank:,}" for rank in ranks)])
        columns.append([f"{chance} {place}" for chance, place in zip(chances, places, strict=True)])
    for place in range(len(last[0])):
        tokens = _padded([f"#{place + 1}", *(shown(result.pieces[row[place][0]], 9) for row in last)], left=True)
        chances = _padded(["", *(percentage(row[place][1]) for row in last)])
        columns.append([f"{token} {chance}" for token, chance in zip(tokens, chances, strict=True)])
    after = shown(result.pieces[result.tokens[-1]])
    heading = wrapped(f"What each layer would answer after token {len(result.tokens) - 1}, {after}")
    return f"{heading}\n{_by_layer(columns, gap=2)}"


def measure_of(result: PatchResult) -> str:
    answer = shown(result.pieces[result.answer])
    if result.versus is None:
        return f"log-probability of {answer}"
    return f"logit of {answer} less that of {shown(result.pieces[result.versus])}"


def changes_of(result: PatchResult) -> list[Effect]:
    rows = enumerate(result.effects)
    return [Effect(layer, column, value - result.base) for layer, row in rows for column, value in enumerate(row)]


def first_column(result: PatchResult) -> int:
    """Give the first position that is worth showing. Those before the prompts part can change nothing."""
    if result.over == "heads" or result.from_model:
        return 0
    return next(index for index, pair in enumerate(zip(result.tokens, result.from_tokens)) if pair[0] != pair[1])  # noqa: B905


def decimals_for(changes: Sequence[Effect]) -> int:
    """Count the decimals that give the largest change three digits."""
    largest = max(abs(effect.change) for effect in changes)
    return min(max(2 - floor(log10(largest)), 0), MOST_DECIMALS) if largest else 2


def patch_table(result: PatchResult) -> str:
    """Show how far each patch moves the measure, and list those that move it most."""
    changes = changes_of(result)
    decimals = decimals_for(changes)
    columns = []
    for column in range(first_column(result), max(map(len, result.effects))):
        cells = [_signed(row[column] - result.base, decimals) if column < len(row) else "" for row in result.effects]
        heading = (
            [str(column)] if result.over == "heads" else [str(column), shown(result.pieces[result.tokens[column]], 7)]
        )
        columns.append(_padded([*heading, *cells]))
    origin = "the other model's run" if result.from_model else "the other prompt"
    place = "head" if result.over == "heads" else f"token's {result.over}"
    return (
        wrapped(
            f"The {measure_of(result)} is {result.base:.{decimals}f}, and on {origin} {result.source:.{decimals}f}."
        )
        + wrapped(f"Its change when one {place} is taken from there:")
        + f"\n{_by_layer(columns, gap=1, headings=1 if result.over == 'heads' else 2)}\n"
        + _largest(result, changes, decimals)
    )


def _largest(result: PatchResult, changes: Sequence[Effect], decimals: int) -> str:
    largest = sorted(changes, key=lambda effect: -abs(effect.change))[:LARGEST_EFFECTS]
    largest = [effect for effect in largest if effect.change]
    if not largest:
        return "No patch changes it.\n"
    selector = "head" if result.over == "heads" else "token"
    places = [f"layers.{effect.layer}.{result.over}[{selector}={effect.column}]" for effect in largest]
    columns = [
        _padded(["largest", *places], left=True),
        _padded(["change", *(_signed(effect.change, decimals) for effect in largest)]),
    ]
    if gap := result.source - result.base:
        columns.append(_padded(["of the way", *(f"{effect.change / gap:.0%}" for effect in largest)]))
    return "".join("  ".join(row) + "\n" for row in zip(*columns, strict=True))


def _signed(change: float, decimals: int) -> str:
    """Leave a dot for a change that rounds to nothing, so that the others stand out."""
    return f"{change:+.{decimals}f}" if round(change, decimals) else "."


def _padded(cells: Sequence[str], left: bool = False) -> list[str]:
    """Pad a column's cells to one width on a terminal, where a Chinese character takes two places."""
    width = max(map(cell_len, cells))
    spaces = [" " * (width - cell_len(cell)) for cell in cells]
    return [cell + space if left else space + cell for cell, space in zip(cells, spaces, strict=True)]


def _by_layer(columns: Sequence[Sequence[str]], gap: int, headings: int = 1) -> str:
    """Lay columns out beside the layers' numbers, in as many blocks as the width needs."""
    layers = _padded([*[""] * (headings - 1), "layer", *map(str, range(len(columns[0]) - headings))])
    blocks = []
    for block in _blocks(columns, WIDTH - len(layers[0]), gap):
        blocks.append("".join((" " * gap).join(row).rstrip() + "\n" for row in zip(layers, *block, strict=True)))
    return "\n".join(blocks)


def _blocks(columns: Sequence[Sequence[str]], room: int, gap: int) -> Iterator[list[Sequence[str]]]:
    block: list[Sequence[str]] = []
    for column in columns:
        if sum(gap + cell_len(each[0]) for each in (*block, column)) > room:
            yield block
            block = []
        block.append(column)
    yield block
