"""The ponds that `dump` and `ponds` pick: checked before the run, kept from being fused away, and saved."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jiuzhang_cli.declared import suggestion
from jiuzhang_cli.engine.changes import fits_glob, keep, names_in
from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import write_whole
from jiuzhang_cli.inspection.tracing.folding import module_of
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.options import PondGlobs, matches
from jiuzhang_cli.inspection.tracing.recorder import filled_tensor
from jiuzhang_cli.units import format_bytes

if TYPE_CHECKING:
    from torch import Tensor


class Picks:
    def __init__(self, dump: tuple[str, ...], printed: tuple[str, ...]) -> None:
        self.dump = PondGlobs("dump", dump)
        self.printed = PondGlobs("ponds", printed)
        self.kept: set[str] = set()  # the ponds that are outputs only because they were asked for
        self._passed_over: set[str] = set()

    def kept_in(self, plan: Plan) -> Plan:
        """Keep the ponds to dump. Printing changes a plan only to give a step to a landmark that it names."""
        names = names_in(plan)
        self._passed_over.update(self._only_derived(plan, names))
        own_names = [step.write for step in plan.steps]
        landmark_globs = [glob for glob in self.printed.globs if not _matches_any(glob, own_names)]
        wanted = [name for name in names if self.is_dumped(name)]
        wanted += [name for name in plan.landmark if any(matches(glob, name) for glob in landmark_globs)]
        self.kept.update(set(wanted) - {pond.name for pond in plan.having("output")})
        return keep(plan, wanted)

    def is_dumped(self, pond: str) -> bool:
        return pond not in self._passed_over and self.dump.match(pond)

    def is_printed(self, step: Step) -> bool:
        """Tell whether `ponds` picks this step, or any that it was fused from."""
        return any(map(self.printed.match, (step.write, *step.replaces)))

    def refuse_unmatched(self, plans: Sequence[Plan], lower: Callable[[Plan], Plan]) -> None:
        """Refuse a glob that matches nothing in these plans, as they are written or as the backend will run them."""
        names = [name for plan in plans for name in (*plan.landmark, *(step.write for step in plan.steps))]
        for globs in (self.dump, self.printed):
            for glob in globs.globs:
                lowered = (step.write for plan in plans for step in lower(plan).steps)
                if not (_matches_any(glob, names) or any(matches(glob, name) for name in lowered)):
                    parts = glob.count(".") + 1
                    endings = list({".".join(name.split(".")[-parts:]) for name in names})
                    advice = suggestion(glob, endings, closeness=0.8) or " `dry_run` with `verbose` lists them."
                    raise UsageError(f"`{globs.keyword}` {glob} matches no pond.{advice}")

    def _only_derived(self, plan: Plan, names: list[str]) -> list[str]:
        """List the ponds that a glob reaches only because they are named after the one that it names.

        So `mlp.down_proj` is that product, and not also `mlp.down_proj.add`, the residual sum.
        """
        existing = set(names)

        def is_meant(glob: str, name: str) -> bool:
            module = module_of(plan, name)
            names_its_module = module in existing and fits_glob(f".{module}", f"*.{glob}")
            return fits_glob(f".{name}", f"*.{glob}") or (matches(glob, name) and not names_its_module)

        matched = [name for name in names if self.dump.match(name)]
        return [name for name in matched if not any(is_meant(glob, name) for glob in self.dump.globs)]


def _matches_any(glob: str, names: list[str]) -> bool:
    return any(matches(glob, name) for name in names)


MOST_DUMP_BYTES = 2 << 30


class Dump:
    def __init__(self, is_wanted: Callable[[str], bool], path: Path) -> None:
        self.is_wanted = is_wanted
        self.path = path
        self.tensors: dict[str, Tensor] = {}
        self.nbytes = 0

    def __call__(self, record: Record, event: Event) -> None:
        pond = event.step.write
        if not self.is_wanted(pond):
            return
        values = filled_tensor(event, pond)
        self.nbytes += values.nbytes
        if self.nbytes > MOST_DUMP_BYTES:
            raise UsageError(f"`dump` matches more than {format_bytes(MOST_DUMP_BYTES)}. Narrow it.")
        key = f"{record['stage']}/{record['iteration']}/{pond}"
        self.tensors[key] = values.to("cpu", copy=True).contiguous()

    def save(self) -> None:
        """Write the file, unless no pond has matched."""
        if self.tensors:
            from safetensors.torch import save

            write_whole(self.path, save(self.tensors))
