"""A session is where one model's plans run: a device, a backend, a scheduler and the weights that it holds."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from time import perf_counter

from jiuzhang_cli.backends.passes.bands import BandingBackend
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Backend, Event, Scheduler, Stage
from jiuzhang_cli.engine.weights import Weights
from jiuzhang_cli.errors import Note, UsageError, ignore_note
from jiuzhang_cli.isolation import START_AFRESH, configure_torch, isolated
from jiuzhang_cli.runtime.devices import find_device
from jiuzhang_cli.runtime.loading import Budget, WeightLoader
from jiuzhang_cli.runtime.options import Options

Observer = Callable[[Event], None]


class Session:
    """Where one model's plans run: a device, a backend, a scheduler and the weights that it holds.

    Sessions share nothing, so two models can run at once. One that is opened `beside` another on the same device shares
    its memory budget.

    The `observer` is told of every step. A `dry` session applies only the level rules, and needs no weights.
    `processes` is how many processes like this one divide the machine's free memory. A `device` takes the place of the
    one that the options choose.
    """

    def __init__(
        self,
        options: Options,
        note: Note = ignore_note,
        observer: Observer | None = None,
        dry: bool = False,
        processes: int = 1,
        device: Device | None = None,
        beside: "Session | None" = None,
    ) -> None:
        self.options = options
        self.note = note
        self.dry = dry
        self._process = os.getpid()  # the last one to use this session
        with isolated():  # a GPU checks itself by running plans
            self.device = device or find_device(options.device, options.threads, note)
        if options.is_16_bit and not self.device.supports(options.dtype):
            raise UsageError(f"{self.device.description} has no {options.dtype} arithmetic. Choose another `dtype`.")
        # The type that each domain computes in. The loader fills it in, as it depends on how the weights are stored.
        self.arithmetic: dict[str, str] = {}
        self.backend = BandingBackend(self._chosen_backend())
        self.scheduler = Scheduler(self.backend, observer, dry, self.device)
        is_beside = beside is not None and beside.device.name == self.device.name
        budget = beside.weights.budget if beside and is_beside else Budget(options, self.device, dry, processes)
        self.weights: WeightLoader = WeightLoader(options, self.backend, self.scheduler, self.arithmetic, note, budget)

    def for_another_model(self, options: Options) -> "Session":
        """Open a session on the same scheduler and budget. Of the `options`, only those about weights take effect."""
        other = copy(self)
        other.options = options
        other.weights = WeightLoader(
            options,
            self.backend,
            self.scheduler,
            self.arithmetic,
            self.note,
            self.weights.budget,
            is_owed_a_share=False,
        )
        return other

    def rewrite_plans(self, rewrite: Callable[[Plan], Plan]) -> None:
        """Pass each of this model's plans through `rewrite` before it is sized or loaded. Call this before any is."""
        self.weights.rewrite = rewrite

    def load(self, plan: Plan, weights: Weights, caches: Caches) -> Stage:
        return self.scheduler.load(self.weights.rewrite(plan), weights, caches, self.weights.model)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Run the block under this session's Torch settings, and then give the caller its own back.

        Enter it before taking any lock, so that a forked process which cannot run raises and does not hang.
        """
        with isolated():
            if self._process != os.getpid():
                self._refuse_what_a_fork_loses()
                self._process = os.getpid()
            configure_torch(self.device.name, self.device.threads)
            yield

    def _refuse_what_a_fork_loses(self) -> None:
        if not self.device.is_host:
            raise UsageError(f"A model on a GPU cannot be used after a fork. {START_AFRESH}")
        if self.weights.cache.residency.way == "streamed":  # the thread that reads ahead is gone
            raise UsageError("A model that streams its weights cannot be used after a fork. Load it in this process.")

    def _chosen_backend(self) -> Backend:
        """Make the backend that the options ask for, importing no other."""
        if self.options.backend == "reference":
            from jiuzhang_cli.backends.reference.backend import ReferenceBackend

            return ReferenceBackend()
        if self.device.is_host and not self.options.is_16_bit:
            from jiuzhang_cli.backends.cpu.backend import CpuBackend

            return CpuBackend(self.device.threads, self.note)
        from jiuzhang_cli.backends.gpu.backend import GpuBackend

        return GpuBackend(self.arithmetic, self.device.fuses_attention)


class Timings(dict[str, float]):
    """Seconds by stage, each up to the moment when the device has finished it."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.device.synchronize()
        self[stage] = self.get(stage, 0.0) + perf_counter() - start
