"""The memory in which the pieces of one step meet. Steps run in turn, so they all use the same."""

from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.memory import aligned, aligned_zeros
from jiuzhang_cli.engine.plan import Spec

# Memory costs nothing until it is touched, and a workspace that regrows strands the old one with the steps bound to it.
RESERVED_BYTES = 64 << 20


def new_bytes(count: int) -> Buffer:
    return Buffer(Spec((count,), "uint8"), aligned_zeros(count))


class Workspace:
    def __init__(self) -> None:
        self.memory = new_bytes(0)

    def at_least(self, nbytes: int) -> Buffer:
        if len(self.memory.owner) < nbytes:
            self.memory = new_bytes(max(2 * nbytes, RESERVED_BYTES))
        return self.memory


class Regions:
    """Named regions of the workspace, end to end. A kernel's budget and its addresses both come from here."""

    def __init__(self, **specs: Spec) -> None:
        self.specs = specs
        self.offsets = {}
        self.nbytes = 0
        for name, spec in specs.items():
            self.offsets[name] = self.nbytes
            self.nbytes += aligned(spec.nbytes)

    def addresses(self, workspace: Buffer) -> dict[str, int]:
        return {name: workspace.address + offset for name, offset in self.offsets.items()}

    def buffer(self, workspace: Buffer, name: str) -> Buffer:
        return workspace.view(self.specs[name], self.offsets[name])
