"""Where to copy a slot while it reads a prompt, for a model whose state cannot be rewound.

Such a state serves a later prompt only if all that it has taken in starts that prompt. So it is copied to a spare slot
at the places where later prompts are likely to part from this one. Each copy is a bookmark.
"""

from collections.abc import Hashable, Iterable, Sequence

# A chat's next turn repeats this turn's prompt, but for a few last tokens, such as those that open the reasoning.
CHANGING_TOKENS = 8
# A bookmark costs one more pass over the weights. So it must spare a later prompt at least this many tokens,
FEWEST_SPARED = 64
# or this many if it is only a guess that there will be a next turn.
FEWEST_SPARED_IN_A_CHAT = 256


def common_length(one: Sequence[Hashable], other: Sequence[Hashable]) -> int:
    """How many tokens both start with."""
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def bookmark_places(prompt: Sequence[Hashable], earlier: Iterable[Sequence[Hashable]], known: int) -> list[int]:
    """Rising counts of the prompt's tokens, of which the first `known` are read already.

    One is where it parts from the `earlier` prompts, as after shared instructions. The other is near its end.
    """
    lasting = prompt[:-CHANGING_TOKENS]
    partings = [0]
    for other in earlier:
        common = common_length(other, lasting)
        is_continued = common >= len(other) - CHANGING_TOKENS
        if not is_continued:
            partings.append(common)
    wanted = [max(partings)] if max(partings) >= FEWEST_SPARED else []
    if len(lasting) >= FEWEST_SPARED_IN_A_CHAT:
        wanted.append(len(lasting))
    places = []
    reached = known
    for place in wanted:
        if place >= reached + FEWEST_SPARED:  # otherwise the place already reached is nearly as good, and is free
            reached = place
        if reached not in places:
            places.append(reached)
    return places
