"""Matrices that are packed as they are loaded: quantised for the `quant` option, or put into the CPU's tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from jiuzhang_cli.engine.buffers import WHOLE, Buffer, Piece
from jiuzhang_cli.engine.machine import MACHINES, selections
from jiuzhang_cli.engine.plan import Plan, Pond, Spec
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.machines.packing import TILE_ROWS, packed_spec, tiled_spec

# A router or other small matrix saves nothing worth its error.
FEWEST_ROWS = 128
# A system may map a file megabytes at a time, so a small weight that stayed mapped would keep its packed neighbours in.
LARGEST_COPIED = 1 << 16


def packed_specs(plans: Iterable[Plan], format_name: str) -> dict[str, Spec]:
    """Give the spec of each weight that can be packed: one that is large enough, and that all its readers accept so.

    Embeddings and the matrix that makes an output stay at q8, since four bits there cost more than in all the rest.
    """
    matrices: dict[str, Pond] = {}
    kept_plain: set[str] = set()
    kept_at_q8: set[str] = set()
    for plan in plans:
        matrices |= {pond.name: pond for pond in plan.having("weight") if pond.shape[0] >= FEWEST_ROWS}
        kept_plain.update(_plain_for_experts(plan, format_name))
        for step in plan.steps:
            machine = MACHINES[step.machine]
            if not machine.takes_quantised:
                kept_plain.update(step.reads)
            elif machine.kind == "lookup" or plan.pond[step.write].role == "output":
                kept_at_q8.update(step.reads)
    specs = {}
    for name, pond in matrices.items():
        spec = packed_spec(pond.spec, "q8" if name in kept_at_q8 else format_name)
        if spec and name not in kept_plain:
            specs[name] = spec
    return specs


def _plain_for_experts(plan: Plan, format_name: str) -> Iterator[str]:
    """Name the weights of a mixture that must stay unpacked.

    Those are routers, where a small error picks another expert, and stacks whose experts would not start on a block.
    """
    reads_of = {step.write: step.reads for step in plan.steps}
    for step, selection in selections(plan):
        yield from reads_of.get(step.reads[1], ())
        if selection.stacked > 1:
            one = Piece(0, selection.stacked)
            stacks = step.reads[selection.first_read :]
            yield from (name for name in stacks if not packed_spec(one.spec(plan.specs[name]), format_name))


def tiled_specs(plans: Sequence[Plan], weights: Weights) -> dict[str, Spec]:
    """Give the spec in tiles of each matrix that is stored quantised, and whose rows, or experts' rows, fill tiles.

    A table that is only looked up in stays in its file, so the rows that nothing asks for take no memory.
    """
    names = {pond.name for plan in plans for pond in plan.having("weight")}
    specs = {name: spec for name in names if (spec := tiled_spec(weights.spec(name)))}
    if not specs:
        return {}
    multiplied: set[str] = set()
    for plan in plans:
        multiplied.update(*[step.reads for step in plan.steps if MACHINES[step.machine].kind != "lookup"])
        for step, selection in selections(plan):
            stacks = step.reads[selection.first_read :]
            multiplied -= {name for name in stacks if plan.specs[name].shape[0] % (selection.stacked * TILE_ROWS)}
    return {name: spec for name, spec in specs.items() if name in multiplied}


class QuantisedWeights:
    """Another set of weights, of which those in `specs` are packed to those specs as they are asked for."""

    def __init__(self, base: Weights, pack: Callable[[Buffer, Spec], Buffer]) -> None:
        self.base = base
        self.domain = base.domain
        self.pack = pack
        self.specs: dict[str, Spec] = {}

    def spec(self, name: str) -> Spec:
        return self.specs.get(name) or self.base.spec(name)

    def buffer(self, name: str, piece: Piece = WHOLE) -> Buffer:
        stored = self.base.buffer(name, piece)
        if name in self.specs:
            return self.pack(stored, piece.spec(self.specs[name]))
        return Buffer(stored.spec, stored.owner.copy()) if stored.nbytes <= LARGEST_COPIED else stored

    def read_ahead(self, name: str, piece: Piece = WHOLE) -> object:
        return self.base.read_ahead(name, piece)
