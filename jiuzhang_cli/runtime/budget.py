"""Fitting a request into the memory there is: the fastest way that does, worked out from its plans alone."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from jiuzhang_cli.backends.passes.bands import BandingBackend
from jiuzhang_cli.engine.caches import borrowed_caches
from jiuzhang_cli.engine.machine import selectable
from jiuzhang_cli.engine.memory import arena_bytes, shared_bytes
from jiuzhang_cli.engine.plan import Plan, Pond, Spec
from jiuzhang_cli.engine.scheduler import Backend
from jiuzhang_cli.engine.streaming import streaming_bytes
from jiuzhang_cli.engine.weights import Residency

# Norms and biases are never worth streaming.
SMALLEST_STREAMED = 1 << 16
# Of the room that streaming leaves, this share keeps weights. The rest is a margin that costs almost no time.
KEPT_SHARE = 0.9
# A picture's largest pond is halved at most this often. Past that, a band is mostly halo.
MOST_HALVINGS = 5
# Thinner bands are taken only if they need less than this share of the memory.
WORTHWHILE_SHARE = 0.95


class PartPlans(NamedTuple):
    """The plans of one part of a model, with each weight in the type that it will have."""

    plans: Sequence[Plan]
    # The stored form of any weight that is not simply mapped, but made: packed, merged, turned or drawn at random.
    made_from: Mapping[str, Spec]
    can_release: bool  # whether dropping a stored weight gives its memory back
    on_host: bool  # there, weights that are read ahead count too
    shares_arena: bool = True  # as the device says

    @property
    def domain(self) -> str:
        return self.plans[0].domain

    @property
    def in_loop(self) -> bool:
        """Say whether a generation loop runs it, in turn with any other such part."""
        return any(plan.traits.in_loop for plan in self.plans)


class Placement(NamedTuple):
    """A way to hold a request in memory, and the most that it needs."""

    nbytes: int
    residency: Residency = Residency()
    largest_ponds: Mapping[str, int] = MappingProxyType({})  # by domain, where pictures are cut into bands


class Headroom(NamedTuple):
    """The bytes that are left beside a part, which are negative if it does not fit, and its caches once lowered."""

    resident: int
    streamed: int  # with as few of its weights in memory as can be
    caches: list[Pond]


class PartMemory(NamedTuple):
    """The bytes that one part needs while it runs."""

    weights: dict[str, int]
    working: int  # arenas and temporaries
    caches: int
    streaming: int = 0  # the windows of weights, if any are streamed
    selectable: frozenset[str] = frozenset()  # the weights that a run may not need, such as experts

    @property
    def all_weights(self) -> int:
        return sum(self.weights.values())

    @property
    def least(self) -> int:
        """Count the bytes needed, less the caches, when every weight is streamed that can be."""
        never_streamed = sum(nbytes for nbytes in self.weights.values() if nbytes < SMALLEST_STREAMED)
        return self.working + min(self.all_weights, never_streamed + self.streaming)

    def streamed(self, room: int) -> frozenset[str]:
        """Choose the weights to stream, so that the rest fit the room.

        Those that every run needs are kept first, and of those the largest, which spreads the reading over the layers.
        """
        if self.working + self.all_weights <= room:
            return frozenset()
        spare = KEPT_SHARE * (room - self.least)
        names = []
        for name in sorted(self.weights, key=lambda name: (name in self.selectable, -self.weights[name])):
            nbytes = self.weights[name]
            if nbytes < SMALLEST_STREAMED:
                continue
            if nbytes > spare:
                names.append(name)
            else:
                spare -= nbytes
        return frozenset(names)

    def peak(self, streamed: frozenset[str]) -> int:
        kept = sum(nbytes for name, nbytes in self.weights.items() if name not in streamed)
        return self.working + kept + (self.streaming if streamed else 0)


def choose_placement(parts: Sequence[PartPlans], backend: Backend, room: int, is_exact: bool = False) -> Placement:
    """Choose the fastest way to hold the parts that fits the room, or else the way that needs least.

    Parts come in the order that they run. Unless it `is_exact`, the count of bytes may be generous where there is room
    to spare.
    """
    # Lowering takes time, and at most doubles the weights, so a run with room to spare is not lowered twice.
    rough = _resident(parts, [_measure(part, part.plans, backend) for part in parts])
    if 2 * rough.nbytes <= room and not is_exact:
        return rough
    memories = [_measure_lowered(part, backend) for part in parts]
    resident = _resident(parts, memories)
    return resident if resident.nbytes <= room else _one_at_a_time(parts, memories, backend, room)


def headroom_beside(part: PartPlans, backend: Backend, room: int) -> Headroom:
    plans = [backend.lower(plan) for plan in part.plans]
    memory = _measure_plans(part, plans, backend)
    least = _one_at_a_time([part], [memory], backend, room=0)
    caches = {pond.name: pond for plan in plans for pond in plan.having("cache")}
    return Headroom(room - _resident([part], [memory]).nbytes, room - least.nbytes, list(caches.values()))


def _measure(part: PartPlans, plans: Sequence[Plan], backend: Backend) -> PartMemory:
    """Measure what the part needs to run these plans with all its weights at hand."""
    held = [_held_bytes(plan, part.shares_arena) for plan in plans]
    held_by_loop = sum(nbytes for plan, nbytes in zip(plans, held, strict=True) if plan.traits.in_loop)
    running = max(
        (held_by_loop if plan.traits.in_loop else nbytes) + backend.spare_bytes(plan)
        for plan, nbytes in zip(plans, held, strict=True)
    )
    # Weights are made one at a time, each from its stored form.
    making = max((spec.nbytes for spec in part.made_from.values()), default=0)
    specs = {pond.name: pond.spec for plan in plans for pond in plan.having("weight")}
    weights = {name: spec.nbytes for name, spec in specs.items()}
    borrowed = sum(pond.spec.nbytes for pond in borrowed_caches(*plans))
    return PartMemory(weights, making + running, shared_bytes(plans, "cache") - borrowed)


def _measure_lowered(part: PartPlans, backend: Backend) -> PartMemory:
    """Measure what the part needs once the backend has lowered its plans, streaming included."""
    return _measure_plans(part, [backend.lower(plan) for plan in part.plans], backend)


def _measure_plans(part: PartPlans, plans: Sequence[Plan], backend: Backend) -> PartMemory:
    memory = _measure(part, plans, backend)
    sizes = dict(memory.weights)
    for name, stored in part.made_from.items():
        sizes[name] = max(stored.nbytes, sizes.get(name, 0))
    streaming = max(streaming_bytes(plan, sizes, part.on_host) for plan in plans)
    return memory._replace(streaming=streaming, selectable=frozenset().union(*map(selectable, plans)))


def _held_bytes(plan: Plan, shares_arena: bool) -> int:
    """Count what a loaded plan holds: its arena, and its caller's copies, one of each input and two of each output."""
    inputs = sum(pond.spec.nbytes for pond in plan.having("input"))
    outputs = sum(pond.spec.nbytes for pond in plan.having("output"))
    return arena_bytes(plan, shares_arena) + inputs + 2 * outputs


def _pinned_sources(parts: Sequence[PartPlans]) -> int:
    """Count the bytes of stored weights that stay in memory beside what is made from them."""
    return sum(spec.nbytes for part in parts if not part.can_release for spec in part.made_from.values())


def _resident(parts: Sequence[PartPlans], memories: Sequence[PartMemory]) -> Placement:
    """Place every part's weights and caches in memory throughout. Only one part works at a time."""
    lasting = sum(memory.all_weights + memory.caches for memory in memories)
    loop = sum(memory.working for part, memory in zip(parts, memories, strict=True) if part.in_loop)
    return Placement(_pinned_sources(parts) + lasting + max(loop, *(memory.working for memory in memories)))


def _one_at_a_time(
    parts: Sequence[PartPlans], memories: Sequence[PartMemory], backend: Backend, room: int
) -> Placement:
    """Place one part's weights at a time, and stream them or cut its pictures into bands as far as is needed."""
    lasting = _pinned_sources(parts)  # the bytes that stay from one part to the next
    lasting += sum(memory.all_weights for part, memory in zip(parts, memories, strict=True) if not part.can_release)
    streamed = {}
    largest_ponds = {}
    peak = 0
    # The loop's parts are held together. Each leaves room for what the earlier took, and for the least of the later.
    in_loop = {index: memories[index].least for index, part in enumerate(parts) if part.in_loop}
    for index, (part, whole) in enumerate(zip(parts, memories, strict=True)):
        lasting += whole.caches
        others = {other: nbytes for other, nbytes in in_loop.items() if part.in_loop and other != index}
        own_room = room - lasting - sum(others.values())
        memory, largest_pond = _in_thickest_bands(part, whole, backend, own_room)
        if largest_pond:
            largest_ponds[part.domain] = largest_pond
        streamed[part.domain] = memory.streamed(max(own_room, memory.least))
        taken = memory.peak(streamed[part.domain])
        if part.in_loop:
            in_loop[index] = taken
        peak = max(peak, lasting + taken + sum(nbytes for other, nbytes in others.items() if other < index))
    together = {part.domain for part in parts if part.in_loop}
    residency = Residency("streamed" if any(streamed.values()) else "staged", streamed, together)
    return Placement(peak, residency, largest_ponds)


def _in_thickest_bands(
    part: PartPlans, whole: PartMemory, backend: Backend, room: int
) -> tuple[PartMemory, int | None]:
    """Find the thickest bands that fit. Give the part's needs with them, and their size, or None if it stays whole."""

    def without_lasting(memory: PartMemory) -> PartMemory:
        """Leave out weights that cannot be released, which have been counted already."""
        return memory if part.can_release else memory._replace(weights={}, streaming=0)

    best = without_lasting(whole)
    best_size = None
    for size in _band_sizes(part):
        if best.least <= room:
            break
        banded = without_lasting(_measure_lowered(part, BandingBackend(backend, {part.domain: size})))
        if banded.least < WORTHWHILE_SHARE * best.least:
            best = banded
            best_size = size
    return best, best_size


def _band_sizes(part: PartPlans) -> list[int]:
    """List the limits to try on the bytes of a picture's pond: half of the largest, a quarter, and so on."""
    pictures = [pond for plan in part.plans for pond in plan.having("scratch") if len(pond.shape) == 4]
    largest = max((pond.spec.nbytes for pond in pictures), default=0)
    sizes = [largest // 2**halvings for halvings in range(1, MOST_HALVINGS + 1)]
    return [size for size in sizes if size]
