"""A trace as text."""

from collections.abc import Callable, Sequence
from textwrap import shorten
from typing import Any
from weakref import WeakKeyDictionary

from jiuzhang_cli.engine.plan import Plan, Step
from jiuzhang_cli.engine.scheduler import Event, Stage
from jiuzhang_cli.inspection.hardware.estimate import estimate_text
from jiuzhang_cli.inspection.tables import shortened, table, wrapped
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.recorder import filled_array
from jiuzhang_cli.inspection.tracing.statistics import statistics
from jiuzhang_cli.inspection.tracing.summary import StageSummary, Summary, Totals
from jiuzhang_cli.units import format_bytes

BAR_WIDTH = 10
MACHINES_WIDTH = 30
COUNTED_FACTS = ("prompt_tokens", "generated_tokens", "tokens", "alpha_bars", "timesteps")
SHOWN_STATISTICS = ("min", "max", "mean", "rms")
FIGURE_WIDTH = len("-1.234e+05")
# A step's line shortens a name, down to this, to keep so many columns after it.
SHORTEST_NAME = 24
ALWAYS_WANTED_COLUMNS = 2
# A cache's shape is [slots, heads, positions, head width].
POSITIONS_AXIS = 2


class StepPrinter:
    """Listens to a run, and hands `show` a line for each step that `is_shown`."""

    def __init__(self, is_shown: Callable[[Step], bool], show: Callable[[str], None], width: int, stats: bool) -> None:
        self.is_shown = is_shown
        self.stats = stats
        self.show = show
        self.width = width
        self._lines: WeakKeyDictionary[Stage, StepLines] = WeakKeyDictionary()

    def __call__(self, record: Record, event: Event) -> None:
        if not self.is_shown(event.step):
            return
        stage = event.stage
        if stage not in self._lines:
            steps = list(filter(self.is_shown, stage.plan.steps))
            self._lines[stage] = StepLines(stage.plan, steps, self.stats, self.width)
        stats = statistics(filled_array(event, event.step.write)) if self.stats else {}
        self.show(self._lines[stage].line(record, stats))


class StepLines:
    """Gives each step of one plan a line, with as many columns as fit the width. Only a name is ever shortened."""

    def __init__(self, plan: Plan, steps: Sequence[Step], has_stats: bool, width: int) -> None:
        """Size the columns for the largest ponds that `steps`, the ones to be shown, can write."""
        ponds = [plan.pond[step.write] for step in steps]
        level_width = 2 * max(len(str(pond.capacity)) for pond in ponds) + 1
        # A cache's pages are shown as one, which can add digits to its positions.
        shape_width = max(len(str(list(pond.shape))) + 2 * (pond.role == "cache") for pond in ponds)
        wanted = {"shape": shape_width, "level": level_width, "machine": max(len(step.machine) for step in steps)}
        if has_stats:
            figures = {name: len(name) + 1 + FIGURE_WIDTH for name in SHOWN_STATISTICS}
            wanted = {"shape": shape_width, "rms": figures["rms"]} | wanted | figures
        wanted |= {"bar": BAR_WIDTH + 2}

        self.width = width
        self.widths = {"where": max(len(plan.stage), len("prefill")) + len(f" 00.{len(plan.steps)}")}
        room = width - self.widths["where"] - 1
        longest_name = max(len(pond.name) for pond in ponds)
        for count, (column, needed) in enumerate(wanted.items()):
            name_width = min(longest_name, SHORTEST_NAME) if count < ALWAYS_WANTED_COLUMNS else longest_name
            if room - needed - 1 < name_width:
                break
            self.widths[column] = needed
            room -= needed + 1
        self.widths["pond"] = max(min(room, longest_name + 4), 8)

    def line(self, record: Record, stats: Record) -> str:
        (written,) = record["writes"]
        cells = {
            "where": f"{record['stage']} {record['iteration']}.{record['step']}",
            "pond": written["pond"],
            "shape": str(written["shape"]),
            "bar": _bar(written),
            "level": _level(written),
            **{name: f"{name} {stats[name]:.4g}" for name in SHOWN_STATISTICS if name in self.widths},
            "machine": record["machine"],
        }
        # In a long run, the name gives way to a count of iterations that has outgrown its column.
        widths = self.widths | {"pond": self.widths["pond"] - max(len(cells["where"]) - self.widths["where"], 0)}
        cells["pond"] = shortened(cells["pond"], widths["pond"])
        line = " ".join(text.ljust(widths[name]) for name, text in cells.items() if name in widths).rstrip()
        with_reads = f"{line}({', '.join(record['reads'])})"
        return (with_reads if "machine" in self.widths and len(with_reads) <= self.width else line) + "\n"


def summary_text(summary: Summary, with_steps: bool, width: int) -> str:
    """Lay out a run's summary. Without its steps it starts with a blank line, to set it off from printed steps."""
    steps = _stage_texts(summary, width) if with_steps else [""]
    is_timed = not summary.facts["dry_run"]
    sections = [*steps, _stages_table(summary, is_timed), _machines_table(summary, is_timed), _closing_text(summary)]
    if summary.estimate:
        runs = {name: stage.iterations for name, stage in summary.stages.items()}
        sections.append(estimate_text(summary.estimate, runs, summary.facts["residency"], summary.totals.peak_bytes))
    return "\n".join(sections)


def _bar(written: Record) -> str:
    """Draw a pond's level. Any level at all shows, and only a full pond looks full."""
    marks = max(1, BAR_WIDTH * written["level"] // written["capacity"])
    return f"[{'#' * marks:.<{BAR_WIDTH}}]"


def _level(written: Record) -> str:
    return f"{written['level']}/{written['capacity']}"


def _stage_texts(summary: Summary, width: int) -> list[str]:
    """Lay out each stage's steps. Machines and bars are shown only if every stage's table has room for them."""
    tables = [_wide_table(stage) for stage in summary.stages.values()]
    if any(len(line) > width for line in "".join(tables).splitlines()):
        tables = [_narrow_table(stage, width) for stage in summary.stages.values()]
    return list(map(_stage_text, summary.stages, summary.stages.values(), tables))


def _wide_table(stage: StageSummary) -> str:
    rows = [["  ponds", "machines", "shape", "level/capacity", "steps"]]
    for group in stage.groups:
        machines = shorten(" ".join(group.machines), MACHINES_WIDTH, placeholder=" ...")
        level = f"{_bar(group.written)} {_level(group.written)}"
        rows.append([f"  {group.name}", machines, str(group.written["shape"]), level, str(group.steps)])
    return table(rows, left=4)


def _narrow_table(stage: StageSummary, width: int) -> str:
    """Lay out a stage for a narrow terminal. A stack of layers is named once, over its sublayers."""
    rows = [["  ponds", "shape", "level/capacity", "steps"]]
    last_stack = ""
    for group in stage.groups:
        if group.stack and group.stack != last_stack:
            rows.append([f"  {group.stack}", "", "", ""])
        last_stack = group.stack
        name = f"    {group.name.removeprefix(group.stack + '.')}" if group.stack else f"  {group.name}"
        rows.append([name, str(group.written["shape"]), _level(group.written), str(group.steps)])
    return table(rows, left=2, width=width)


def _stage_text(name: str, stage: StageSummary, groups: str) -> str:
    iterations = f"iterations 0 to {stage.iterations - 1}"
    if stage.iterations == 1:
        text = f"{name}: 1 iteration\n{groups}"
    else:
        text = f"{name}: {iterations}; the first is shown\n{groups}"
        for pond, levels in stage.output_levels.items():
            span = f"{min(levels)} to {max(levels)}" if len(levels) > 1 else min(levels)
            text += wrapped(f"  output {pond}: level {span} through {iterations}")
    for iteration, written in stage.last_cache_written.items():
        level = f"{written['shape'][POSITIONS_AXIS]} positions each, level {written['level']}/{written['capacity']}"
        text += f"  {len(stage.caches)} caches after iteration {iteration}: {level}\n"
    if stage.recurrent_states:
        text += f"  {len(stage.recurrent_states)} recurrent states, of fixed size\n"
    return text


def _stages_table(summary: Summary, is_timed: bool) -> str:
    stages = {name: stage.totals for name, stage in summary.stages.items()} | {"all": summary.totals}
    rows = [_totals_row(name, totals, totals.peak_bytes, is_timed) for name, totals in stages.items()]
    return table([_headings("stage", "peak memory", is_timed), *rows], left=1)


def _machines_table(summary: Summary, is_timed: bool) -> str:
    def cost(name: str) -> float:
        totals = summary.machines[name]
        return totals.seconds if is_timed else totals.flops

    rows = [_headings("machine", "largest pond", is_timed)]
    for name in sorted(summary.machines, key=cost, reverse=True):
        totals = summary.machines[name]
        rows.append(_totals_row(name, totals, totals.largest_pond_bytes, is_timed))
    return table(rows, left=1)


def _headings(title: str, memory: str, is_timed: bool) -> list[str]:
    headings = [title, "steps", "GFLOP", "moved", memory]
    return [*headings, "seconds", "GFLOP/s"] if is_timed else headings


def _totals_row(name: str, totals: Totals, memory_bytes: int, is_timed: bool) -> list[str]:
    gigaflops = totals.flops / 1e9
    row = [name, str(totals.steps), f"{gigaflops:,.2f}", format_bytes(totals.bytes), format_bytes(memory_bytes)]
    if is_timed:
        row += [f"{totals.seconds:.3f}", f"{gigaflops / totals.seconds:.1f}"]
    return row


def _closing_text(summary: Summary) -> str:
    facts = summary.facts
    counts = [f"{name.replace('_', ' ')} {facts[name]}" for name in COUNTED_FACTS if name in facts]
    lines = [", ".join(counts).capitalize() + ".", _memory_line(facts, summary.totals.peak_bytes)]
    if facts["residency"] != "resident":
        lines.append(f"To fit the memory, the weights are {facts['residency']}.")
    if facts["random_weights"]:
        lines.append("The weights are random.")
    return "".join(map(wrapped, lines))


def _memory_line(facts: dict[str, Any], peak_bytes: int) -> str:
    weights = format_bytes(facts["weight_bytes"])
    caches = format_bytes(facts["cache_bytes"])
    predicted = f"Weights {weights}, caches {caches}, peak {format_bytes(peak_bytes)}"
    if facts["dry_run"]:
        return f"{predicted}. Nothing was computed."
    return f"{predicted}; resident memory rose by {format_bytes(facts['measured_bytes'])}."
