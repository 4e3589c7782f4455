"""One traced run. The tracer is its session's observer, and hands each step to whatever the options ask for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.backends.cpu.cache import loaded_bytes
from jiuzhang_cli.embeddings.model import Encoding
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.inspection.hardware.estimate import Estimator
from jiuzhang_cli.inspection.tracing.graph import Graph
from jiuzhang_cli.inspection.tracing.levels import Levels
from jiuzhang_cli.inspection.tracing.log_writing import LogWriter
from jiuzhang_cli.inspection.tracing.options import TraceOptions
from jiuzhang_cli.inspection.tracing.picking import Dump, Picks
from jiuzhang_cli.inspection.tracing.plot import save_levels_plot
from jiuzhang_cli.inspection.tracing.recorder import Listener, Recorder
from jiuzhang_cli.inspection.tracing.summary import Summary
from jiuzhang_cli.inspection.tracing.timeline import open_timeline
from jiuzhang_cli.inspection.tracing.view import StepPrinter
from jiuzhang_cli.model import Model
from jiuzhang_cli.system import machine_conditions
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.model import MEMORY_ADVICE
from jiuzhang_cli.text.sizing import SMALLEST_SIZES, lone_sizes

if TYPE_CHECKING:
    from jiuzhang_cli.images.drawing import Drawing
    from jiuzhang_cli.inspection.attention_maps.observer import AttentionObserver
    from jiuzhang_cli.inspection.divergence.against import Against
    from jiuzhang_cli.inspection.tracing.film import Film


class Tracer:
    """Traces one request.

    Give `observe` to a model as its observer. Call `attach`, `begin` and `follow`, run one request, and `finish`.

    Files are opened at the first step, so a run that is refused leaves earlier ones alone. `files` closes them.
    """

    model: Model
    conditions: dict[str, Any]

    def __init__(self, options: TraceOptions, show: Callable[[str], None], width: int, files: ExitStack) -> None:
        """Prepare a trace. `show` takes the line of each step that is to be printed, at most `width` long."""
        self.options = options
        self.show = show
        self.files = files
        self.width = width
        self.picks = Picks(options.dump, options.printed_ponds)
        self.summary = Summary()
        self.levels = Levels()
        self.graph = Graph()
        self.film: Film | None = None
        self.dump = Dump(self.picks.is_dumped, options.dump_path)
        self.is_finished = False
        self.log: LogWriter | None = None
        self.recorder: Recorder | None = None
        self.attention: AttentionObserver | None = None
        self.estimator = None if options.hardware is None else Estimator(options.hardware)
        self.against: Against | None = None
        if options.dump or options.attention:
            import_module("torch")  # before the model is opened, so that its memory budget counts the library

    def attach(self, model: Model) -> None:
        """Take the model before any of its plans is sized, so that the ponds that are asked for can be kept."""
        self.model = model
        if self.options.dump or self.options.printed_ponds:
            model.session.rewrite_plans(self.picks.kept_in)

    def begin(self, seed: int) -> None:
        model = self.model
        self.conditions = {
            "backend": model.options.backend,
            "threads": model.session.device.threads,
            "quant": model.options.quant,
            "random_weights": model.options.random_weights,
            "device": model.session.device.description,
            "dtype": model.options.dtype,
            "seed": seed,
            "dry_run": self.options.dry_run,
            "stats": self.options.stats,
        }

    def follow(self, work: "Answer | Drawing | Encoding") -> None:
        """Check the options against what the run is about to make, and ready their observers. Call `begin` first."""
        self.conditions["uses_seed"] = _uses_seed(work)
        if isinstance(work, Answer):
            self._keep_to_one_sequence(work)
        if self.options.dump or self.options.printed_ponds:
            self.picks.refuse_unmatched(self._plans(work), self.model.session.backend.lower)
        if self.options.film:
            self._start_film(work)
        if self.against:
            self.against.follow(work)
        if self.options.attention:
            if isinstance(work, Encoding):
                raise UsageError("`attention` follows gen-text and gen-image. For an encoder, `dump` its q and k.")
            from jiuzhang_cli.inspection.attention_maps.observer import AttentionObserver, subject_of

            subject = subject_of(self.model, work, self.options.heads)
            self.attention = AttentionObserver(subject, self.options.attention, self.options.ponds)

    def observe(self, event: Event) -> None:
        if self.is_finished:  # what runs now, such as a film's decoding, is no part of the trace
            if self.against:
                self.against.observe_repeat(event)
            return
        if self.recorder is None:
            self.recorder = self._start_recording(event.started)
        try:
            self.recorder(event)
        except RunError:
            self.dump.save()  # the ponds up to a NaN are the ones most worth having
            raise

    def finish(self, facts: dict[str, int], results: Sequence[Any]) -> Summary:
        """Complete the files. `facts` join the summary, and `results` are the token ids or the pictures."""
        self.summary.facts = {"model": self.model.name, **self.conditions, **facts, **self._memory_facts()}
        if self.log:
            self.log.mark_end([] if self.options.dry_run else results)
        self.is_finished = True
        self.dump.save()
        if self.options.graph:
            self.graph.save(self.options.graph, self._title())
        if self.film and self.options.film:
            self.film.save(self.options.film, self._title())
        if self.against:
            self.against.compare(results)
        if self.options.plot and self.against:
            self.against.save_plot(self.options.plot, self._title())
        elif self.options.plot:
            save_levels_plot(self.levels, self.options.plot, self._title())
        if self.attention:
            self.attention.save(self._title(), results)
        if self.estimator:
            weights = self.model.session.weights
            self.summary.estimate = self.estimator.estimate(
                self.model.session.options, weights.budget.total, not weights.shortfall
            )
        self.files.close()
        return self.summary

    def _plans(self, work: "Answer | Drawing | Encoding") -> list[Plan]:
        """List the plans that the work will run, as their models write them."""
        if isinstance(work, Encoding):
            return [self.model.encoder.architecture.plan(len(work.texts[0].ids))]
        if isinstance(work, Answer):
            text = self.model.text
            pictures = work.pictures.plans if work.pictures else None
            if pictures or text.loras:  # these add steps, which only the whole list of parts has
                return [plan for part in text.parts(lone_sizes(work), pictures, MEMORY_ADVICE) for plan in part.plans]
            return [text.architecture.plan(lone_sizes(work))]
        if work.reasoning_tokens:
            return [*work.plans, self.model.text.architecture.plan(SMALLEST_SIZES)]
        return work.plans

    def _start_film(self, work: "Answer | Drawing | Encoding") -> None:
        from jiuzhang_cli.inspection.tracing.film import Film

        if isinstance(work, Answer | Encoding):
            raise UsageError("`film` shows a picture being drawn, so it goes with gen-image.")
        if len(work.seeds) > 1:
            raise UsageError("`film` follows one picture, so it cannot go with `count`.")
        self.film = work.watcher = Film()

    def _keep_to_one_sequence(self, answer: Answer) -> None:
        """Switch lookahead off and refuse long choices, where the trace needs one plain sequence.

        Guessed tokens and losing choices are fed and then taken back. No reference or heat map has a place for them.
        Nor does a log that is to be compared, as a GPU or a 16-bit run guesses none. The answer stays the same.
        """
        options = self.options
        if options.against or options.attention or (options.stats and options.log):
            answer.looks_ahead = False
        if (options.against or options.attention) and answer.choices and answer.choices.longest > 1:
            name = "against" if options.against else "attention"
            raise UsageError(
                f"`{name}` follows one sequence, and each `choice` of several tokens is a branch of it. Drop one."
            )

    def _start_recording(self, start: float) -> Recorder:
        logs = [self.against.log] if self.against else []
        if self.options.log:
            log = LogWriter(self.options.log, self.model.name, machine_conditions([]) | self.conditions)
            self.log = self.files.enter_context(closing(log))
            logs.append(log)
        return Recorder(self._open_listeners(start), self.options.stats, self.picks.kept, logs)

    def _open_listeners(self, start: float) -> list[Listener]:
        options = self.options
        listeners: list[Listener] = [self.summary]
        if options.timeline:
            listeners.append(self.files.enter_context(open_timeline(options.timeline, start)))
        if options.plot and not options.against:
            listeners.append(self.levels)
        if options.graph:
            listeners.append(self.graph)
        if options.dump:
            listeners.append(self.dump)
        if options.prints_steps:
            is_shown = (lambda step: True) if options.verbose else self.picks.is_printed
            listeners.append(StepPrinter(is_shown, self.show, self.width, options.stats))
        return listeners + [listener for listener in (self.attention, self.estimator, self.against) if listener]

    def _memory_facts(self) -> dict[str, Any]:
        assert self.recorder
        return {
            "weight_bytes": self.recorder.weight_bytes,
            "cache_bytes": self.recorder.most_cache_bytes,
            "residency": self.model.session.weights.cache.residency.way,
            "measured_bytes": None if self.options.dry_run else self._measured_bytes(),
        }

    def _measured_bytes(self) -> int:
        """Measure how far memory rose from just before the weights were opened, leaving out the kernels' code."""
        session = self.model.session
        code_bytes = loaded_bytes() if session.device.is_host else 0
        return max(session.device.peak_bytes() - session.weights.resting_bytes - code_bytes, 0)

    def _title(self) -> str:
        title = Path(self.model.name).name
        if self.options.dry_run:
            title += " (dry run)"
        if self.model.options.random_weights:
            title += " (random weights)"
        return title


def _uses_seed(work: "Answer | Drawing | Encoding") -> bool:
    if isinstance(work, Answer):
        return bool(work.sampler.settings.temperature or work.pictures)
    return not isinstance(work, Encoding)
