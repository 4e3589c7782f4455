"""The water in a run's ponds after each step, kept in memory that does not grow with the run."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jiuzhang_cli.engine.memory import lifetimes
from jiuzhang_cli.engine.plan import DTYPE_BYTES, Plan, Step
from jiuzhang_cli.engine.scheduler import Event, Stage
from jiuzhang_cli.inspection.tracing.folding import Place, in_running_order, places
from jiuzhang_cli.inspection.tracing.log_format import Record

# A column has these figures, in bytes, and then one for each tank.
WEIGHTS, CACHES, CACHES_RESERVED, SCRATCH, SCRATCH_RESERVED, FIRST_TANK = range(6)
MOST_TANKS = 64
MOST_COLUMNS = 2048  # of a section
# How many of a plan's ponds get a tank, beside its caches. The largest do.
MOST_IN_A_LOOP = 20
MOST_OUTSIDE_IT = 4
FEWEST_STEPS_APART = 16  # a shorter plan, such as a sampler's, gets no section of its own
ENLARGED_LAYERS = 2


@dataclass
class Tank:
    """One row of the picture: a pond, or the sum of several, such as those of one name in every layer."""

    stage: str
    name: str
    is_cache: bool
    capacity: int = 0  # in bytes


@dataclass
class Section:
    """A stretch of the run. As it grows, neighbouring steps merge into their maxima, so that no peak is lost."""

    first_step: int
    detail: str  # which part of its stage it is, unless it holds later runs
    holds_later_runs: bool = False
    runs: dict[str, int] = field(default_factory=dict)  # by stage
    steps: int = 0
    steps_per_column: int = 1
    columns: list[np.ndarray] = field(default_factory=list)

    def add(self, column: np.ndarray) -> None:
        if self.steps % self.steps_per_column:
            column = np.maximum(self.columns.pop(), column)
        self.columns.append(column)
        self.steps += 1
        if self.steps == self.steps_per_column * MOST_COLUMNS:
            self.columns = list(map(np.maximum, self.columns[::2], self.columns[1::2]))
            self.steps_per_column *= 2


class Peak(NamedTuple):
    nbytes: int
    stage: str


class StageTanks:
    """Where one stage's ponds are shown."""

    def __init__(self, plan: Plan, tanks: dict[str, int]) -> None:
        self.plan = plan
        self.tanks = tanks  # by pond: its tank's place in a column
        self.binding_number = -1
        self.columns = np.empty(0)

    def scratch_column(self, event: Event) -> np.ndarray:
        """Give a new column that has the arena's ponds. Their levels follow from the shapes, so a run has one table."""
        if event.binding_number != self.binding_number:
            self.binding_number = event.binding_number
            sizes = {name: buffer.nbytes for name, buffer in event.buffers.items()}
            self.columns = _live_bytes(self.plan, sizes, self.tanks, FIRST_TANK + MOST_TANKS)
        column: np.ndarray = self.columns[event.index].copy()
        return column


def _live_bytes(plan: Plan, sizes: dict[str, int], rows: dict[str, int], count: int) -> np.ndarray:
    """Give [steps, count]: the bytes that are live in each pond's row, and in all of them at `SCRATCH`."""
    changes = np.zeros((len(plan.steps) + 2, count), np.int64)
    written_at = {step.write: index for index, step in enumerate(plan.steps)}
    for name, (_, last) in lifetimes(plan).items():
        for row in {SCRATCH, rows.get(name, SCRATCH)}:
            changes[written_at.get(name, 0), row] += sizes[name]
            changes[last + 1, row] -= sizes[name]
    return changes.cumsum(axis=0)


class Levels:
    """Listens to a run. Each stage's first run is a section, and so is each stretch of later runs."""

    def __init__(self) -> None:
        self.tanks: list[Tank] = []
        self.sections: list[Section] = []
        self.steps = 0
        self.peak = Peak(0, "")
        self._tank_places: dict[object, int] = {}
        self._stages: WeakKeyDictionary[Stage, StageTanks] = WeakKeyDictionary()
        self._run: tuple[str, int] | None = None
        self._enlarged_until: int | None = None  # the index of the first step after the enlarged layers
        self._has_enlarged = False
        self._cache_bytes: dict[object, int] = {}  # in use, by pond
        self._cache_column = np.zeros(FIRST_TANK + MOST_TANKS, np.int64)

    def __call__(self, record: Record, event: Event) -> None:
        stage = event.stage
        if stage not in self._stages:
            self._stages[stage] = StageTanks(stage.plan, self._tanks_for(stage))
        self._follow_sections(event)
        self._follow_caches(record, event)
        column = self._stages[stage].scratch_column(event) + self._cache_column
        column[WEIGHTS] = record["weight_bytes"]
        column[CACHES_RESERVED] = record["cache_bytes"]
        column[SCRATCH_RESERVED] = record["reserved_bytes"] - record["weight_bytes"] - record["cache_bytes"]
        self.sections[-1].add(column)
        self.steps += 1
        if record["reserved_bytes"] > self.peak.nbytes:
            self.peak = Peak(record["reserved_bytes"], stage.name)

    def _follow_sections(self, event: Event) -> None:
        name = event.stage.name
        if self._run != (name, event.iteration):
            self._run = (name, event.iteration)
            is_short = len(event.stage.plan.steps) < FEWEST_STEPS_APART
            if self.sections and is_short:
                return
            if event.iteration == 0:
                self._begin_first_run(event.stage.plan)
            elif not self.sections[-1].holds_later_runs:
                self.sections.append(Section(self.steps, "", holds_later_runs=True))
            runs = self.sections[-1].runs
            runs[name] = runs.get(name, 0) + 1
        elif event.index == self._enlarged_until:
            self._enlarged_until = None
            self.sections.append(Section(self.steps, "the other layers", runs={name: 1}))

    def _begin_first_run(self, plan: Plan) -> None:
        """Open a section of the plot for a stage's first run.

        A loop's first layers get an enlarged one, in which single steps can be told apart.
        """
        found = places(plan)
        layers = list(dict.fromkeys(place.layer for place in found if place.stack))
        detail = ""
        if plan.traits.in_loop and not self._has_enlarged and len(layers) > ENLARGED_LAYERS:
            self._has_enlarged = True
            self._enlarged_until = [place.layer for place in found].index(layers[ENLARGED_LAYERS])
            detail = f"the first {ENLARGED_LAYERS} layers"
        self.sections.append(Section(self.steps, detail))

    def _follow_caches(self, record: Record, event: Event) -> None:
        if not record["cache_bytes"]:
            self._cache_bytes.clear()
            self._cache_column[:] = 0
        elif event.step.action == "update_cache":
            stage = event.stage
            pond = stage.plan.pond[event.step.write]
            key = (stage.model, stage.plan.domain, pond.name)
            nbytes = event.level * DTYPE_BYTES[pond.dtype]
            for row in {CACHES, self._stages[stage].tanks.get(pond.name, CACHES)}:
                self._cache_column[row] += nbytes - self._cache_bytes.get(key, 0)
            self._cache_bytes[key] = nbytes

    def _tanks_for(self, stage: Stage) -> dict[str, int]:
        """Give tanks to a plan's caches and its largest other ponds, and say where each pond is shown."""
        plan = stage.plan
        found = places(plan)
        by_step = [_tank_name(plan, step, place) for step, place in zip(plan.steps, found, strict=True)]
        names = {step.write: name for step, name in zip(plan.steps, by_step, strict=True)}
        caches = {pond.name for pond in plan.having("cache")} & names.keys()
        rows = {name: row for row, name in enumerate(in_running_order(by_step, found), FIRST_TANK)}
        sizes = {name: spec.nbytes for name, spec in plan.specs.items()}
        pond_rows = {pond: rows[name] for pond, name in names.items()}
        capacities = _live_bytes(plan, sizes, pond_rows, FIRST_TANK + len(rows)).max(axis=0)
        largest = sorted(rows, key=lambda name: -capacities[rows[name]])
        shown = largest[: _most_tanks(plan)]
        for pond in caches:
            capacities[pond_rows[pond]] += sizes[pond]

        tanks = {}
        for pond, name in sorted(names.items(), key=lambda item: rows[item[1]]):
            key = (stage.model, plan.domain, name) if pond in caches else (stage.model, plan.domain, plan.stage, name)
            if key not in self._tank_places and (name in shown or pond in caches) and len(self.tanks) < MOST_TANKS:
                self._tank_places[key] = FIRST_TANK + len(self.tanks)
                self.tanks.append(Tank("draft" if stage.model else plan.stage, name, is_cache=pond in caches))
            if key in self._tank_places:
                tanks[pond] = self._tank_places[key]
                tank = self.tanks[tanks[pond] - FIRST_TANK]
                tank.capacity = max(tank.capacity, int(capacities[rows[name]]))
        return tanks


def _most_tanks(plan: Plan) -> int:
    if len(plan.steps) < FEWEST_STEPS_APART and not plan.traits.by_token:
        return 1
    return MOST_IN_A_LOOP if plan.traits.in_loop else MOST_OUTSIDE_IT


def _tank_name(plan: Plan, step: Step, place: Place) -> str:
    """Name the plot's row for a step: its own pond for a cache or in a loop's stack, and otherwise its group."""
    is_cache = step.action == "update_cache"
    return place.pond if is_cache or (place.stack and plan.traits.in_loop) else place.group
