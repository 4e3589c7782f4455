"""--quant: a plan's matrices become quantised ponds, which are packed as they are loaded."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from jiuzhang_cli.checkpoints.weights import RandomWeights, StoredWeights
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.machines.packing import packed_spec

TAKE_QUANTISED = {"linear", "embedding", "mixture_of_experts"}
# A router or other small matrix saves nothing worth its error.
FEWEST_ROWS = 128


def quantised(plan: Plan, scheme: str) -> Plan:
    """Embeddings and the matrix that makes an output stay at q8: four bits there cost more than in all the rest."""
    schemes: dict[str, set[str | None]] = {}
    for step in plan.steps:
        is_end = step.machine == "embedding" or plan.pond[step.write].role == "output"
        for name in step.reads:
            schemes.setdefault(name, set()).add(
                ("q8" if is_end else scheme) if step.machine in TAKE_QUANTISED else None
            )
    ponds = []
    for pond in plan.ponds:
        suits = pond.role == "weight" and pond.shape[0] >= FEWEST_ROWS and None not in schemes[pond.name]
        spec = packed_spec(pond.spec, "q8" if "q8" in schemes[pond.name] else scheme) if suits else None
        ponds.append(replace(pond, shape=spec.shape, dtype=spec.dtype) if spec else pond)
    return replace(plan, ponds=tuple(ponds))


class QuantisedWeights:
    def __init__(self, base: StoredWeights | RandomWeights, plan: Plan, pack: Callable[[Tensor, Spec], Tensor]) -> None:
        self.base, self.domain, self.pack = base, base.domain, pack
        self.specs = {pond.name: pond.spec for pond in plan.having("weight") if pond.dtype == "uint8"}
        self.packed: dict[str, Tensor] = {}

    def spec(self, name: str) -> Spec:
        return self.specs.get(name) or self.base.spec(name)

    def tensor(self, name: str, dtype: str) -> Tensor:
        if name not in self.specs:
            return self.base.tensor(name, dtype)
        if name not in self.packed:
            self.packed[name] = self.pack(self.base.borrow(name), self.specs[name])
        return self.packed[name]
