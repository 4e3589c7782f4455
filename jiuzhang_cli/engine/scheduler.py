"""The one scheduler. It runs any plan, on any backend, and tells an observer of every step."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer, spec_of
from jiuzhang_cli.engine.caches import Caches, CacheUse
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.levels import survey
from jiuzhang_cli.engine.memory import lay_out, lay_out_in_blocks
from jiuzhang_cli.engine.plan import Plan, Pond, Spec, Step
from jiuzhang_cli.engine.streaming import Stream
from jiuzhang_cli.engine.verifier import verify
from jiuzhang_cli.engine.weights import WeightCache, Weights, as_stored

Launch = Callable[[], object]
# Gives the calls that run some steps on these buffers, in place. If the flag is set, exactly one call per step.
Bind = Callable[[Sequence[Step], Mapping[str, Buffer], bool], Sequence[Launch]]
# Fills a late input, which comes second, given the first pond that its step reads.
Fill = Callable[[Buffer, Buffer], None]
# A batch meets prompts of every length, and each length has a binding of its own.
MOST_BINDINGS = 48


class Backend(Protocol):
    def lower(self, plan: Plan) -> Plan:
        """Rewrite a plan into an equivalent one that this backend runs faster."""

    def spare_bytes(self, plan: Plan) -> int:
        """Count the most bytes that a step of the lowered plan takes for temporaries."""

    def binder(self, plan: Plan, specs: Mapping[str, Spec], rows: Mapping[str, np.ndarray]) -> Bind:
        """Make the function that binds steps to kernels, for a run with these specs.

        `rows` are host copies of the tables of pages, which every run refreshes.
        """


class Binding(NamedTuple):
    """A plan made ready for one set of input shapes."""

    buffers: dict[str, Buffer]
    outputs: dict[str, Buffer]
    prologue: Sequence[Launch]
    launches: Sequence[Launch]
    cache_uses: list[CacheUse]
    rows: dict[str, np.ndarray]
    number: int  # which no other binding of its scheduler has


class Stage:
    """A lowered plan with its memory. Dropping it releases the arena."""

    def __init__(self, plan: Plan, storage: dict[str, Buffer], caches: Caches, stream: Stream, model: int) -> None:
        self.model = model  # 0 for the first model on its scheduler's budget
        self.name = plan.stage  # what an observer calls its runs
        self.plan = plan
        self.storage = storage  # every pond, at its full capacity
        self.caches = caches
        self.stream = stream
        self.bindings: dict[object, Binding] = {}  # the most recently used comes last
        self.late_inputs: dict[str, Fill] = {}  # which the caller sets for each run
        # What the prologue last ran on. The inputs are held so that nothing else can take over their ids.
        self.prologue_binding: Binding | None = None
        self.prologue_inputs: list[Array] = []
        self.prologue_marks: list[object] = []


@dataclass(slots=True, repr=False, eq=False)
class Event:
    """What an observer is told of a step that has just run.

    `buffers` are the ponds themselves, so copy what you keep. A streamed weight has gone by then.
    """

    stage: Stage
    binding_number: int  # the same in runs whose ponds have the same shapes
    iteration: int  # counts the runs of stages of this name
    index: int
    step: Step
    buffers: Mapping[str, Buffer]
    level: int
    started: float
    seconds: float


class Scheduler:
    """Loads plans and runs them. A `dry` scheduler applies only the level rules: its ponds have no memory."""

    def __init__(
        self,
        backend: Backend,
        observer: Callable[[Event], None] | None = None,
        dry: bool = False,
        device: Device | None = None,
    ) -> None:
        self.backend = backend
        self.observer = observer
        self.dry = dry
        self.device = device or Device()
        self.weight_caches: dict[int, WeightCache] = defaultdict(partial(WeightCache, self.device, dry))  # by model
        self.iterations = Counter[str]()
        self._binding_numbers = count()

    def load(self, plan: Plan, weights: Weights, caches: Caches | None = None, model: int = 0) -> Stage:
        """Lower a plan and give it memory. `model` tells apart the weights of models that share this scheduler."""
        caches = caches or Caches()
        plan = verify(caches.adopted_by(self.backend.lower(verify(as_stored(plan, weights)))))
        self.device.use_threads()
        storage = self.weight_caches[model].take(plan, weights)
        stream = Stream(self.weight_caches[model], weights, plan)
        storage |= stream.on_demand()
        storage |= self._arena(plan)
        allocate = self._allocate_sparse if caches.is_sparse else self._allocate
        storage |= {pond.name: caches.buffer(pond, allocate) for pond in plan.having("cache")}
        return Stage(plan, storage, caches, stream, model)

    def _allocate(self, spec: Spec) -> Buffer:
        return Buffer(spec) if self.dry else self.device.allocate(spec)

    def _allocate_sparse(self, spec: Spec) -> Buffer:
        return Buffer(spec) if self.dry else self.device.allocate_sparse(spec)

    def _arena(self, plan: Plan) -> dict[str, Buffer]:
        """Allocate the plan's input, scratch and output ponds."""
        specs = plan.specs
        if self.device.shares_arena:
            arena = lay_out(plan)
            memory = self._allocate(Spec((arena.nbytes,), "uint8"))
            return {name: memory.view(specs[name], offset) for name, offset in arena.offsets.items()}
        buffers: dict[str, Buffer] = {}
        for block in lay_out_in_blocks(plan):
            memory = self._allocate(block.spec)
            buffers |= {name: memory.view(specs[name]) for name in block.ponds}
        return buffers

    def run(self, stage: Stage, **inputs: Array) -> Mapping[str, Buffer]:
        """Run the stage's plan once, and give its output ponds, which the stage's next run overwrites."""
        binding = self.prepare(stage, **inputs)
        for name, rows in binding.rows.items():
            given = inputs[name]
            rows[...] = given if isinstance(given, np.ndarray) else Buffer.of(given).numpy()
        stage.caches.admit(binding.cache_uses, binding.rows)
        for name, values in inputs.items():
            binding.buffers[name].write(values)
        self.device.use_threads()
        if stage.plan.prologue:
            self._run_prologue_if_changed(stage, binding, inputs)
        self._launch(stage, binding, binding.launches, stage.plan.prologue)
        self.iterations[stage.name] += 1
        return binding.outputs

    def _run_prologue_if_changed(self, stage: Stage, binding: Binding, inputs: Mapping[str, Array]) -> None:
        steady = [values for name, values in inputs.items() if stage.plan.pond[name].steady]
        marks = [_change_mark(values) for values in steady]
        if binding is stage.prologue_binding and marks == stage.prologue_marks:
            return
        stage.prologue_binding = None  # a prologue that is interrupted must run again
        self._launch(stage, binding, binding.prologue, 0)
        stage.prologue_binding = binding
        stage.prologue_inputs = steady
        stage.prologue_marks = marks

    def _launch(self, stage: Stage, binding: Binding, launches: Sequence[Launch], first_index: int) -> None:
        if self.observer is None:
            for launch in launches:
                launch()
            return
        iteration = self.iterations[stage.name]
        for index, launch in enumerate(launches, first_index):
            step = stage.plan.steps[index]
            started, seconds = (0.0, 0.0) if self.dry else self._timed(launch)
            written = stage.caches.states if step.action == "update_cache" else binding.buffers
            level = written[step.write].level
            self.observer(
                Event(stage, binding.number, iteration, index, step, binding.buffers, level, started, seconds)
            )

    def _timed(self, launch: Launch) -> tuple[float, float]:
        """Run a launch, and give the time at which it started and the seconds that it took."""
        self.device.synchronize()
        started = perf_counter()
        launch()
        self.device.synchronize()
        return started, perf_counter() - started

    def prepare(self, stage: Stage, **inputs: Array) -> Binding:
        """Check the levels and bind the kernels for inputs shaped like these, once."""
        specs = {name: spec_of(values) for name, values in inputs.items()}
        key = frozenset(specs.items())
        binding = stage.bindings.pop(key, None) or self._bind(stage, specs)
        stage.bindings[key] = binding
        if len(stage.bindings) > MOST_BINDINGS:
            del stage.bindings[next(iter(stage.bindings))]
        return binding

    def _bind(self, stage: Stage, inputs: Mapping[str, Spec]) -> Binding:
        plan = stage.plan
        specs = survey(plan, inputs)
        buffers = stage.storage.copy()
        for name, spec in specs.items():
            if spec != buffers[name].spec:
                buffers[name] = buffers[name].view(spec)
        uses = stage.caches.uses(plan, specs)
        rows = {use.table: np.zeros(specs[use.table].shape, np.int64) for use in uses}
        bind = _bind_nothing if self.dry else self.backend.binder(plan, specs, rows)
        prologue = self._launches(bind, plan.steps[: plan.prologue], buffers, stage.stream)
        launches = self._launches_with_pauses(bind, plan.steps[plan.prologue :], buffers, stage)
        outputs = {pond.name: buffers[pond.name] for pond in plan.having("output")}
        return Binding(buffers, outputs, prologue, launches, uses, rows, next(self._binding_numbers))

    def _launches_with_pauses(
        self, bind: Bind, steps: Sequence[Step], buffers: dict[str, Buffer], stage: Stage
    ) -> Sequence[Launch]:
        """Bind the steps so that each late input is filled just before the step that reads it."""
        late = {pond.name for pond in stage.plan.having("input") if pond.is_late}
        if self.dry or not late:
            return self._launches(bind, steps, buffers, stage.stream)
        pauses = [index for index, step in enumerate(steps) if not late.isdisjoint(step.reads)]
        launches = [*self._launches(bind, steps[: pauses[0]], buffers, stage.stream)]
        for start, end in pairwise([*pauses, len(steps)]):
            first, *others = self._launches(bind, steps[start:end], buffers, stage.stream)
            launches += [partial(_fill_and_launch, stage.late_inputs, steps[start], buffers, first), *others]
        return launches

    def _launches(
        self, bind: Bind, steps: Sequence[Step], buffers: dict[str, Buffer], stream: Stream
    ) -> Sequence[Launch]:
        stepwise = self.observer is not None
        if self.dry or not stream.windowed:
            return bind(steps, buffers, stepwise)

        def run_window(window: list[Step], now: list[Pond], following: list[Pond]) -> None:
            """Fetch a window's weights and run it. It is bound anew each time, so that nothing holds them after."""
            launches = bind(window, ChainMap(stream.advance(now, following), buffers), False)
            self.device.use_threads()
            for launch in launches:
                launch()

        windows = [[step] for step in steps] if stepwise else list(stream.windows(steps))
        wanted = [stream.read_by(window) for window in [*windows, []]]
        return [partial(run_window, window, wanted[index], wanted[index + 1]) for index, window in enumerate(windows)]


def _fill_and_launch(fills: Mapping[str, Fill], step: Step, buffers: Mapping[str, Buffer], launch: Launch) -> None:
    for name in fills.keys() & step.reads:
        fills[name](buffers[step.reads[0]], buffers[name])
    launch()


def _bind_nothing(steps: Sequence[Step], buffers: Mapping[str, Buffer], stepwise: bool) -> list[Launch]:
    return [lambda: None] * len(steps)


def _change_mark(values: Array) -> object:
    """Give something that differs if the values do. A GPU must not be read, so Torch's count of writes serves."""
    buffer = Buffer.of(values)
    if buffer.on_host:
        return buffer.owner.tobytes()
    if buffer.owner is None:
        return None
    tensor = buffer.owner if isinstance(values, Buffer) else values
    return id(values), tensor._version  # type: ignore[union-attr]
