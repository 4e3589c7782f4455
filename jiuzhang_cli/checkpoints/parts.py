"""A model's parts, such as a text encoder and a VAE. Each has weight files of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.engine.plan import Plan, Spec, Traits
from jiuzhang_cli.machines.packing import matrix_size, stored_spec

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.formats.stored import Tensors


@dataclass(frozen=True)
class Part:
    """One set of weight files, and every plan that reads them."""

    stem: str  # the path of its file within the model, less the extension
    plans: Sequence[Plan]
    unread: Sequence[str]  # patterns for the tensors that it may ship and no plan reads
    rename: Callable[[str], str] = str  # from a name in the files to the plans' name
    transposed: Sequence[str] = ()  # patterns for the matrices that are stored as [in, out]
    source: Source | None = None  # where its weights are, if a request replaces the model's own
    added: "Tensors" = field(default_factory=dict)  # more weights, such as a LoRA's, by the plans' names
    unadapted: Sequence[Plan] = ()  # the plans as they were before those were added
    packed: Mapping[str, str] = field(default_factory=dict)  # by pattern, the block type that the config says they have
    arrange: "Callable[[Tensors], Tensors] | None" = None  # makes the plans' tensors from those in the files

    @property
    def domain(self) -> str:
        return self.plans[0].domain

    @property
    def traits(self) -> Traits:
        """Give the first plan's traits. Those that speak of the weights hold for all the plans."""
        return self.plans[0].traits

    def is_transposed(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.transposed)

    def stated_spec(self, name: str, planned: Spec) -> Spec:
        """Give the spec that a weight has in the files, going by the config."""
        block_type = next((kind for pattern, kind in self.packed.items() if fnmatchcase(name, pattern)), None)
        return stored_spec(*matrix_size(planned), block_type) if block_type else planned

    def with_optional(self, plans: Sequence[Plan], tensors: Sequence[str]) -> "Part":
        """Add plans that only some requests need. With no such plans, their `tensors` count as unread."""
        if plans:
            return replace(self, plans=[*self.plans, *plans])
        return replace(self, unread=[*self.unread, *tensors])
