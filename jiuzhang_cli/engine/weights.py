"""Where weights come from, and the cache that keeps them between runs."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple, Protocol

from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import Plan, PlanError, Pond, Spec


class Weights(Protocol):
    """The stored weights of one part of a model. It keeps nothing: a buffer's memory goes when its taker drops it."""

    domain: str

    def spec(self, name: str) -> Spec: ...

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer: ...

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> object:
        """Bring the stored bytes into memory for as long as the result is held. Another thread may call this."""


class Residency(NamedTuple):
    """Which weights stay in memory. Unless `resident`, one part's do at a time, less those that are `streamed`."""

    way: Literal["resident", "staged", "streamed"] = "resident"
    streamed: Mapping[str, Collection[str]] = MappingProxyType({})  # the weights' names, by domain
    together: Collection[str] = ()  # the domains that take turns in one loop, and so are held as one part


def as_stored(plan: Plan, weights: Weights) -> Plan:
    """Copy the plan with each weight in the type and format that it is stored in."""
    specs = {}
    for pond in plan.having("weight"):
        if pond.domain != weights.domain:
            raise PlanError(f"Weight {pond.name} of domain {pond.domain} cannot be bound from {weights.domain}.")
        spec = weights.spec(pond.name)
        if spec == pond.spec:
            continue
        # A packed weight has a shape of its own, which the level rules check.
        if spec.shape != pond.shape and not spec.is_packed:
            raise PlanError(f"Weight {pond.name} is {list(spec.shape)}, not {list(pond.shape)}.")
        specs[pond.name] = spec
    return plan.with_specs(specs)


def stored_pieces(pond: Pond, piece: Piece) -> list[tuple[str, Piece]]:
    """List what a piece of a weight is made from. A joined weight is cut only into the parts that it joins."""
    if pond.parts and piece != WHOLE:
        return [(pond.parts[piece.number], WHOLE)]
    return [(name, piece) for name in pond.stored_names]


class HeldPart(NamedTuple):
    source: Weights
    buffers: dict[Pond, Buffer]


class WeightCache:
    """The weights of one model that stay between runs and requests."""

    def __init__(self, device: Device, dry: bool) -> None:
        self.device = device
        self.dry = dry
        self.residency = Residency()
        self.parts: dict[str, HeldPart] = {}  # by domain

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for part in self.parts.values() for buffer in part.buffers.values())

    def clear(self) -> None:
        self.parts.clear()
        self.device.release()

    def arrange(self, residency: Residency, plans: Iterable[Plan]) -> None:
        """Prepare for a request, whose budget has no room for weights that its plans do not read."""
        self.residency = residency
        if not self.parts:
            return
        wanted = {(plan.domain, pond.name) for plan in plans for pond in plan.having("weight")}
        for domain, (_, buffers) in self.parts.items():
            streamed = self.streamed(domain)
            for pond in list(buffers):
                if (domain, pond.stored_names[0]) not in wanted or pond.name in streamed:
                    del buffers[pond]

    def streamed(self, domain: str) -> Collection[str]:
        return self.residency.streamed.get(domain, ())

    def take(self, plan: Plan, weights: Weights) -> dict[str, Buffer]:
        """Give the plan's weights, loading those not yet held. A streamed one gets a buffer with no memory."""
        ponds = plan.having("weight")
        if not ponds:
            return {}
        held = self._make_room(plan.domain, weights)
        streamed = self.streamed(plan.domain)
        buffers = {}
        for pond in ponds:
            buffer = held.get(pond)
            if buffer is None and pond.name not in streamed:
                buffer = held[pond] = self.fetch(pond, weights)
            buffers[pond.name] = buffer or Buffer(pond.spec)
        return buffers

    def _make_room(self, domain: str, weights: Weights) -> dict[Pond, Buffer]:
        """Drop what these weights replace, and give what is already held of them."""
        if domain not in self.parts or self.parts[domain].source is not weights:
            self.parts[domain] = HeldPart(weights, {})
        if self.residency.way != "resident":
            kept = self.residency.together if domain in self.residency.together else (domain,)
            self.parts = {name: part for name, part in self.parts.items() if name in kept}
        self.device.release()
        return self.parts[domain].buffers

    def fetch(self, pond: Pond, weights: Weights, piece: Piece = WHOLE) -> Buffer:
        """Bring a weight to the device, in the pond's type. Where it is stored just so, nothing is copied."""
        if self.dry:
            return Buffer(piece.spec(pond.spec))
        if self.device.is_host and not pond.parts and weights.spec(pond.name) == pond.spec:
            return weights.buffer(pond.name, piece)
        whole = self.device.allocate(piece.spec(pond.spec))
        offset = 0
        for name, stored_piece in stored_pieces(pond, piece):
            stored = weights.buffer(name, stored_piece)
            part = whole.view(Spec(stored.shape, pond.dtype), offset)
            part.write(stored)
            offset += part.nbytes
        return whole
