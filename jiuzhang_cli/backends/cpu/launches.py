"""From bound steps to the calls that run them. Each unbroken run of ops becomes one program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from jiuzhang_cli.backends.cpu.cache import Routine, load
from jiuzhang_cli.backends.cpu.kernels.kernel import Work
from jiuzhang_cli.backends.cpu.program import Op, Program
from jiuzhang_cli.backends.cpu.team import Team
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.scheduler import Launch

Span = tuple[int, int]  # the addresses at which some memory starts and ends


class BoundStep(NamedTuple):
    work: Work
    out: Buffer
    reads: Sequence[Buffer]  # those that some step may write, so not the weights
    owners: object  # the rest of the memory that its ops point to


def span(buffer: Buffer) -> Span:
    return buffer.address, buffer.address + len(buffer.owner)


def overlap(these: Sequence[Span], those: Sequence[Span]) -> bool:
    for start, end in these:
        for other_start, other_end in those:
            if start < other_end and other_start < end:
                return True
    return False


def with_waits(steps: Sequence[BoundStep]) -> Iterator[tuple[Any, bool]]:
    """Yield all the work in order, each piece with whether it must wait for those before it.

    Neighbouring steps that share no memory, such as the q, k and v products, need no wait between them.
    A step of several pieces always waits, because they meet in the workspace.
    """
    read: list[Span] = []  # since the last wait
    written: list[Span] = []
    for step in steps:
        writes = [span(step.out)]
        reads = [span(buffer) for buffer in step.reads]
        must_wait = len(step.work) > 1 or overlap(reads + writes, written) or overlap(writes, read)
        if must_wait:
            read.clear()
            written.clear()
        read += reads
        written += writes
        for piece in step.work:
            yield piece, must_wait


def merged(steps: Sequence[BoundStep], team: Team, addresses: Mapping[Routine, int]) -> list[Launch]:
    launches: list[Launch] = []
    for are_ops, run in groupby(with_waits(steps), key=lambda entry: isinstance(entry[0], Op)):
        if are_ops:
            launches.append(Program(run, team, addresses, owners=steps))
        else:
            launches += [launch for launch, _ in run]
    return launches


def run_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()


def launches_of(steps: Sequence[BoundStep], team: Team, note: Callable[[str], None], stepwise: bool) -> list[Launch]:
    """Turn bound steps into as few calls as possible or, if `stepwise`, into exactly one for each step."""
    routines = [piece.routine for step in steps for piece in step.work if isinstance(piece, Op)]
    addresses = load([*routines, *team.routines], team.threads, note) if routines else {}
    if stepwise:
        return [partial(run_all, merged([step], team, addresses)) for step in steps]
    return merged(steps, team, addresses)
