"""Cache ponds outlive a run, so their levels are tracked here, slot by slot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from jiuzhang_cli.engine.memory import allocate
from jiuzhang_cli.engine.plan import Plan, PlanError, Pond, Spec, Step


@dataclass(frozen=True)
class CacheUse:
    """A step's use of a cache: `appended` positions per row, or none if it only reads."""

    step: Step
    pond: Pond
    rows: str
    appended: int


def cache_uses(plan: Plan, specs: Mapping[str, Spec]) -> list[CacheUse]:
    """The uses that can fail. A read of the rows that this same run appended to cannot."""
    uses: dict[tuple[str, str, bool], CacheUse] = {}
    for step in plan.steps:
        for pond in (plan.pond[name] for name in step.reads if plan.pond[name].role == "cache"):
            rows, appends = step.reads[-1], step.action == "update_cache"
            if (pond.name, rows, True) not in uses:
                appended = specs[step.reads[1]].shape[1] if appends else 0
                uses[pond.name, rows, appends] = CacheUse(step, pond, rows, appended)
    return list(uses.values())


class Caches:
    """The caches of one request. Plans that are loaded with the same `Caches` share ponds by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.lengths: dict[str, list[int]] = {}

    def tensor(self, pond: Pond, device: str) -> Tensor:
        if pond.name not in self.tensors:
            self.tensors[pond.name] = (
                allocate(pond.spec.nbytes, device).view(getattr(torch, pond.dtype)).view(pond.shape)
            )
            self.lengths[pond.name] = [0] * pond.shape[0]
        if self.tensors[pond.name].shape != pond.shape:
            raise PlanError(f"Two plans give the cache pond {pond.name} different shapes.")
        return self.tensors[pond.name]

    def level(self, name: str) -> int:
        _, heads, _, head_width = self.tensors[name].shape
        return sum(self.lengths[name]) * heads * head_width

    def share(self, source: int, target: int, length: int) -> None:
        """Starts one slot with another's first positions."""
        for name, tensor in self.tensors.items():
            if length > self.lengths[name][source]:
                raise PlanError(f"Slot {source} of pond {name} is dry before position {length}.")
            tensor[target, :, :length] = tensor[source, :, :length]
            self.lengths[name][target] = length

    def empty(self, slot: int) -> None:
        """With zeros, because a masked NaN would still reach the slot's next row."""
        for name, tensor in self.tensors.items():
            tensor[slot, :, : self.lengths[name][slot]] = 0
            self.lengths[name][slot] = 0

    def admit(self, uses: Sequence[CacheUse], rows: Mapping[str, list[list[int]]]) -> None:
        """Check a run's (slot, length) pairs, then record the lengths that it will leave."""
        for use in uses:
            self._check(use, rows[use.rows])
        for use in uses:
            if use.appended:
                for slot, length in rows[use.rows]:
                    self.lengths[use.pond.name][slot] = length

    def _check(self, use: CacheUse, rows: list[list[int]]) -> None:
        name, (slots, _, positions, _) = use.pond.name, use.pond.shape
        if use.appended and len(rows) > 1 and len({slot for slot, _ in rows}) < len(rows):
            raise PlanError(f"{use.step} would append two rows to one slot of pond {name}.")
        for slot, length in rows:
            if not 0 <= slot < slots or length > positions:
                raise PlanError(
                    f"{use.step} needs {length} positions in slot {slot} of pond {name}, "
                    f"past its capacity of {slots} slots of {positions}."
                )
            held = self.lengths[name][slot]
            if length < 1 or not 0 <= length - use.appended <= held:
                raise PlanError(f"{use.step} reads pond {name} where it is dry: slot {slot} holds {held} positions.")
