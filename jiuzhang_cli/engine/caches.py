"""Cache ponds outlive a run, so their levels are tracked here, slot by slot, and each run is checked against them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, PlanError, Pond, Spec, Step
from jiuzhang_cli.engine.states import STATE_KINDS, RingCache, State
from jiuzhang_cli.engine.verifier import cache_steps

# For each row of a run: its slot, and the length that the slot has after the run.
SlotsAndLengths = Sequence[Sequence[int]]


class CacheUse:
    """What a run does to some caches of one shape and kind: it appends `appended` tokens to each row, or only reads.

    `rows` names the input of slots and lengths, and `steps` has the step that uses each of the states.
    """

    def __init__(self, rows: str, appended: int, steps: Mapping[State, Step]) -> None:
        self.rows = rows
        self.appended = appended
        self.steps = list(steps.items())
        self.lengths = [state.lengths for state in steps]
        self.rings = [state for state in steps if isinstance(state, RingCache)]

    def check(self, rows: SlotsAndLengths) -> None:
        # A model's layers are nearly always equally full, and then one answers for all.
        equally_full = self.lengths.count(self.lengths[0]) == len(self.lengths)
        reaches = [(ring.window, ring.oldest) for ring in self.rings]
        equally_full &= all(reach == reaches[0] for reach in reaches)
        spans = self._spans(rows)
        for state, step in self.steps[:1] if equally_full else self.steps:
            for slot, start, end in spans:
                state.check_use(step, slot, start, end)

    def _spans(self, rows: SlotsAndLengths) -> list[tuple[int, int, int]]:
        """Each slot that is used, with its length before and after. Rows that append to one must follow on."""
        if not self.appended:
            return [(slot, length, length) for slot, length in rows]
        state, step = self.steps[0]
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}
        for slot, length in rows:
            start = length - self.appended
            if slot in ends and not (state.can_rewind and start == ends[slot]):
                raise PlanError(f"{step} would append two rows to one slot of pond {state.pond.name}, out of turn.")
            starts.setdefault(slot, start)
            ends[slot] = length
        return [(slot, starts[slot], ends[slot]) for slot in ends]

    def record(self, rows: SlotsAndLengths) -> None:
        if self.appended:
            for slot, length in rows:
                for lengths in self.lengths:
                    lengths[slot] = length
                for ring in self.rings:
                    ring.note_appended(slot, length - self.appended, length)


class Caches:
    """The state of some sequences, each in a slot. Plans that are loaded with the same `Caches` share ponds by name.

    Caches with much room to spare should be sparse. The others lie in huge pages, which are a few percent faster to
    read, but where the first token of each head and slot brings in the memory for thousands more.
    """

    def __init__(self, is_sparse: bool = False) -> None:
        self.is_sparse = is_sparse
        self.states: dict[str, State] = {}

    @property
    def can_fork(self) -> bool:
        """Whether `share` can start a slot with all that another holds."""
        return all(state.can_fork for state in self.states.values())

    @property
    def can_rewind(self) -> bool:
        """Whether a run, or `share`, can go on from fewer tokens than a slot holds."""
        return all(state.can_rewind for state in self.states.values())

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a run, or `share`, can go on from just this many of the slot's tokens. A ring forgets early ones."""
        return all(state.can_resume(slot, length) for state in self.states.values())

    @property
    def nbytes(self) -> int:
        return sum(state.buffer.nbytes for state in self.states.values())

    def buffer(self, pond: Pond, allocate: Callable[[Spec], Buffer]) -> Buffer:
        """The pond's memory, which the first plan to name it allocates."""
        if pond.name not in self.states:
            self.states[pond.name] = STATE_KINDS[pond.state_kind](pond, allocate(pond.spec))
        state = self.states[pond.name]
        if state.pond != pond:
            raise PlanError(f"Two plans give the cache pond {pond.name} different shapes or types.")
        return state.buffer

    def share(self, source: int, target: int, length: int) -> None:
        """Starts the target slot with the source's first `length` tokens."""
        for state in self.states.values():
            state.check_fork(source, length)
        for state in self.states.values():
            state.fork(source, target, length)

    def empty(self, slot: int) -> None:
        for state in self.states.values():
            state.empty(slot)

    @contextmanager
    def trying(self, slot: int, most_tokens: int = sys.maxsize) -> Iterator[None]:
        """The tokens that the block appends to the slot are taken back, even in states that cannot be rewound."""
        saved = {state: state.saved(slot, most_tokens) for state in self.states.values()}
        try:
            yield
        finally:
            for state, (length, cells) in saved.items():
                state.restore(slot, length, cells)

    def uses(self, plan: Plan, specs: Mapping[str, Spec]) -> list[CacheUse]:
        """The uses in a run that can fail. A read of rows that the same run appends to can fail only if that does."""
        groups: dict[tuple[str, int, Spec, type], dict[State, Step]] = defaultdict(dict)
        steps = cache_steps(plan)
        appended_to = {(step.write, step.reads[-1]) for step in steps if step.action == "update_cache"}
        for step in steps:
            rows = step.reads[-1]
            appended = specs[step.reads[1]].shape[1] if step.action == "update_cache" else 0
            for name in step.reads:
                if name in self.states and (appended or (name, rows) not in appended_to):
                    state = self.states[name]
                    groups[rows, appended, state.pond.spec, type(state)][state] = step
        return [CacheUse(rows, appended, steps) for (rows, appended, _, _), steps in groups.items()]


def admit(uses: Sequence[CacheUse], rows: Mapping[str, SlotsAndLengths]) -> None:
    """Checks a run's slots and lengths, and only if all are good records the lengths that it will leave."""
    for use in uses:
        use.check(rows[use.rows])
    for use in uses:
        use.record(rows[use.rows])
