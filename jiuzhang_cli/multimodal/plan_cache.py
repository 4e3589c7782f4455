"""Building each plan once."""

from collections.abc import Callable, Hashable
from typing import TypeVarTuple

from jiuzhang_cli.engine.plan import Plan

Sizes = TypeVarTuple("Sizes")

# Enough for a request with the most references, each of another size.
MOST_PLANS = 32


class PlanCache:
    """Gives the same plan object for the same sizes, by which the runner knows a stage that it has kept."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last

    def get(self, build: Callable[[*Sizes], Plan], *sizes: *Sizes) -> Plan:
        """Return `build(*sizes)`, which is called only if no recent plan has these sizes."""
        key = (build, sizes)
        plan = self._plans.pop(key, None) or build(*sizes)
        self._plans[key] = plan
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan
