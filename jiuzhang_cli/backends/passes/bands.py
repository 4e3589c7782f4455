"""Cutting a chain of large pictures into bands of rows, so that its inner ponds are never whole.

A band carries a halo of extra rows. The zeros that convolutions pad at a cut spoil only those, and they are dropped.
A band's ponds have `.slab_N` in their names.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil, lcm

from jiuzhang_cli.engine.levels import apply_rule
from jiuzhang_cli.engine.machine import MACHINES
from jiuzhang_cli.engine.plan import Plan, Pond, Spec, Step
from jiuzhang_cli.engine.scheduler import Backend

HEIGHT_AXIS = 1


class BandingBackend:
    """A backend that cuts plans into bands before another lowers them. `largest_ponds` has the size, by domain."""

    def __init__(self, backend: Backend, largest_ponds: Mapping[str, int] | None = None) -> None:
        self.backend = backend
        self.largest_ponds = largest_ponds or {}
        self.binder = backend.binder
        self.spare_bytes = backend.spare_bytes

    def lower(self, plan: Plan) -> Plan:
        size = self.largest_ponds.get(plan.domain)
        return self.backend.lower(in_bands(plan, size) if size else plan)


def in_bands(plan: Plan, largest_pond: int) -> Plan:
    """Cut pictures into bands where the machines allow it, so no pond is much above `largest_pond` bytes."""
    ponds = dict(plan.pond)
    steps = []
    for chain in _chains(plan, largest_pond):
        largest = max(plan.specs[step.write].nbytes for step in chain)
        if largest > largest_pond and _can_cut(plan, chain):
            steps += _BandedChain(plan, chain, ponds).cut(ceil(largest / largest_pond))
        else:
            steps += chain
    return plan.with_steps(steps, ponds.values())


def _chains(plan: Plan, largest_pond: int) -> Iterator[list[Step]]:
    """Split the steps wherever one small pond is all that later ones need."""
    last_read = {name: index for index, step in enumerate(plan.steps) for name in step.reads}
    chain = []
    needed_until = 0
    for index, step in enumerate(plan.steps):
        chain.append(step)
        if needed_until <= index and plan.specs[step.write].nbytes <= largest_pond:
            yield chain
            chain = []
        needed_until = max(needed_until, last_read.get(step.write, len(plan.steps)))
    if chain:
        yield chain


def _halo(plan: Plan, step: Step) -> int | None:
    reads = [plan.specs[name] for name in step.reads]
    return MACHINES[step.machine].halo(plan.specs[step.write], *reads, **step.options)


def _can_cut(plan: Plan, chain: Sequence[Step]) -> bool:
    """Say whether the chain leads from one picture to another, by machines that can work on a band."""
    pictures = {chain[0].reads[0], *(step.write for step in chain)}
    if any(len(plan.specs[name].shape) != 4 for name in pictures):
        return False
    if any(plan.pond[step.write].role != "scratch" for step in chain[:-1]):
        return False
    other_reads = {name for step in chain for name in step.reads} - pictures
    if any(plan.pond[name].role != "weight" for name in other_reads):
        return False
    return all(_halo(plan, step) is not None for step in chain)


class _BandedChain:
    """Writes a chain's steps once for each band, and adds their ponds to `ponds`.

    The pictures differ in height, so places are counted in rows of the chain's source.
    """

    def __init__(self, plan: Plan, chain: Sequence[Step], ponds: dict[str, Pond]) -> None:
        from fractions import Fraction  # imported late, as every run imports this file

        self.plan = plan
        self.chain = chain
        self.ponds = ponds
        self.steps: list[Step] = []
        self.source = chain[0].reads[0]
        self.target = chain[-1].write
        self.height = plan.specs[self.source].shape[HEIGHT_AXIS]
        pictures = [self.source, *(step.write for step in chain)]
        # How many rows each picture has for one of the source's.
        self.scale = {name: Fraction(plan.specs[name].shape[HEIGHT_AXIS], self.height) for name in pictures}
        # A cut must fall between rows in every picture.
        self.unit = lcm(*(ratio.denominator for ratio in self.scale.values()))

    def cut(self, count: int) -> list[Step]:
        rows = self.unit * ceil(self.height / count / self.unit)
        halo = self._chain_halo()
        firsts = range(0, self.height, rows)
        pieces = [self._band(index, first, min(first + rows, self.height), halo) for index, first in enumerate(firsts)]
        return [*self.steps, Step("concat", "concat", tuple(pieces), self.target, (("axis", HEIGHT_AXIS),))]

    def _chain_halo(self) -> int:
        """Count how far from a cut the target's rows are spoiled."""
        spoiled = {self.source: 0 * self.scale[self.source]}  # in rows of the source, as fractions
        for step in self.chain:
            inherited = max(spoiled[name] for name in step.reads if name in spoiled)
            own = (_halo(self.plan, step) or 0) / self.scale.get(step.reads[0], self.scale[step.write])
            whole_rows = ceil((inherited + own) * self.scale[step.write])
            spoiled[step.write] = whole_rows / self.scale[step.write]
        return self.unit * ceil(spoiled[self.target] / self.unit)

    def _band(self, index: int, first: int, end: int, halo: int) -> str:
        """Add the steps that make the target from source rows [first, end), and return the pond that holds it."""
        top = max(first - halo, 0)
        bottom = min(end + halo, self.height)
        names = {step.write: f"{step.write}.slab_{index}" for step in self.chain}
        names[self.source] = f"{self.target}.slab_{index}.source"
        self._take_rows(self.source, names[self.source], top, bottom)
        for step in self.chain:
            attributes = step.options
            if "height" in attributes:
                attributes["height"] = int((bottom - top) * self.scale[step.write])
            self._add(step.renamed(names)._replace(attributes=tuple(attributes.items())))
        kept = f"{names[self.target]}.kept"
        scale = self.scale[self.target]
        self._take_rows(names[self.target], kept, int((first - top) * scale), int((end - top) * scale))
        return kept

    def _take_rows(self, source: str, target: str, start: int, end: int) -> None:
        self._add(Step("copy", "take", (source,), target, (("axis", HEIGHT_AXIS), ("start", start), ("end", end))))

    def _add(self, step: Step) -> None:
        written = apply_rule(step, tuple(self.ponds[name].spec for name in step.reads))
        self.ponds[step.write] = Pond(step.write, "scratch", Spec(written.shape))
        self.steps.append(step)
