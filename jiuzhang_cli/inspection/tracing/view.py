"""A trace as text."""

from collections.abc import Sequence

from jiuzhang_cli.inspection.tables import table
from jiuzhang_cli.inspection.tracing.recorder import Record
from jiuzhang_cli.inspection.tracing.summary import StageSummary, Summary, Totals
from jiuzhang_cli.units import format_bytes

BAR_WIDTH = 10
MACHINES_WIDTH = 30
RUN_FACTS = ("prompt_tokens", "generated_tokens", "tokens", "alpha_bars", "timesteps")


def bar(written: Record) -> str:
    """Any water at all shows, and only a brim-full pond looks full."""
    level, capacity = written["level"], written["capacity"]
    full = BAR_WIDTH if level == capacity else max(1, BAR_WIDTH * level // capacity)
    return f"[{'#' * full:.<{BAR_WIDTH}}] {level}/{capacity}"


def step_line(record: Record) -> str:
    (written,), reads = record["writes"], ", ".join(record["reads"])
    where = f"{record['stage']} {record['iteration']}.{record['step']}"
    line = f"{where:<16} {written['pond']} {written['shape']} {bar(written)}  = {record['machine']}({reads})"
    if stats := written.get("stats"):
        line += "".join(f"  {name} {stats[name]:.4g}" for name in ("min", "max", "mean", "rms", "non_finite"))
    return line + "\n"


def stage_text(name: str, stage: StageSummary) -> str:
    span = "1 iteration" if stage.iterations == 1 else f"iterations 0 to {stage.iterations - 1}; the first is shown"
    rows = [["  ponds", "machines", "last shape", "level/capacity", "steps"]]
    for family, fold in stage.folds.items():
        machines = " ".join(fold.machines)
        machines = (
            machines if len(machines) <= MACHINES_WIDTH else machines[: MACHINES_WIDTH - 3].rpartition(" ")[0] + " ..."
        )
        rows.append([f"  {family}", machines, str(fold.last["shape"]), bar(fold.last), str(fold.steps)])
    text = f"{name}: {span}\n{table(rows, left=4)}"
    if stage.iterations > 1:
        for output, levels in stage.outputs.items():
            level = f"level {min(levels)}" + (f" to {max(levels)}" if len(levels) > 1 else "")
            text += f"  output {output}: {level} through iterations 0 to {stage.iterations - 1}\n"
    for iteration, written in stage.cache_levels.items():
        level = f"{written['shape'][2]} positions each {bar(written)}"
        text += f"  {len(stage.caches)} caches after iteration {iteration}: {level}\n"
    return text + "\n"


def totals_table(title: str, entries: Sequence[tuple[str, Totals]], timed: bool) -> str:
    rows = [
        [
            title,
            "steps",
            "GFLOP",
            "moved",
            "peak memory" if title == "stage" else "largest pond",
            *["seconds", "GFLOP/s"] * timed,
        ]
    ]
    for name, t in entries:
        memory = t.peak_bytes if title == "stage" else t.largest_pond_bytes
        figures = [name, str(t.steps), f"{t.flops / 1e9:,.2f}", format_bytes(t.bytes), format_bytes(memory)]
        rows.append(figures + ([f"{t.seconds:.3f}", f"{t.flops / 1e9 / t.seconds:.1f}"] if timed else []))
    return table(rows, left=1) + "\n"


def summary_text(summary: Summary, folded: bool) -> str:
    facts, timed = summary.facts, not summary.facts["dry_run"]
    text = "".join(stage_text(name, stage) for name, stage in summary.stages.items()) if folded else "\n"
    text += totals_table("stage", [*((n, s.totals) for n, s in summary.stages.items()), ("all", summary.totals)], timed)
    machines = sorted(summary.machines.items(), key=lambda item: -(item[1].seconds if timed else item[1].flops))
    text += totals_table("machine", machines, timed)
    text += (
        ", ".join(f"{name.replace('_', ' ')} {facts[name]}" for name in RUN_FACTS if name in facts).capitalize() + ".\n"
    )
    text += f"Weights {format_bytes(facts['weight_bytes'])}, caches {format_bytes(facts['cache_bytes'])}, "
    text += f"peak {format_bytes(summary.totals.peak_bytes)}"
    text += (
        f"; resident memory rose by {format_bytes(facts['measured_bytes'])}.\n"
        if timed
        else ". Nothing was computed.\n"
    )
    text += "" if facts["residency"] == "resident" else f"To fit the memory, the weights are {facts['residency']}.\n"
    return text + ("The weights are random.\n" if facts["random_weights"] else "")
