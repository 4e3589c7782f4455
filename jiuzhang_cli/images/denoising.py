"""The one denoising loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import Runner, check_finite

# Takes a step's index, the latents after it, and its estimate of the clean ones.
Watcher = Callable[[int, np.ndarray, np.ndarray], None]

# A plan from `latents` and `time` to a `velocity`, and its other inputs.
Branch = tuple[Plan, Mapping[str, Buffer]]


class Denoiser(Protocol):
    """A network that has been given its prompts."""

    def predict(self, latents: Array, timestep: float) -> Buffer:
        """Predict the noise or the velocity, with a row for each guidance branch."""


class Sampler(Protocol):
    """How the latents move at each step.

    Its plan reads `latents`, with two branches `guidance` too, and whatever `inputs` gives. It writes `next_latents`.
    """

    @property
    def plan(self) -> Plan: ...

    @property
    def timesteps(self) -> Sequence[float]:
        """List the timestep of each step that runs."""

    @property
    def first_noise_scale(self) -> float:
        """Return what pure noise is multiplied by, to start from it."""

    def mixture(self, step: int) -> tuple[float, float]:
        """Return the weights of clean latents and of noise before a step. After the last step they are 1 and 0."""

    def inputs(self, step: int, prediction: Buffer, earlier: Mapping[str, Buffer], noise: Noise) -> Mapping[str, Array]:
        """Return the plan's other inputs. `earlier` has its outputs from the step before, if there was one."""

    def estimate(self, step: int, latents: np.ndarray, outputs: Mapping[str, Buffer]) -> np.ndarray:
        """Give the clean latents that a step aimed at, from the `latents` that it started on and its `outputs`."""


class Start(NamedTuple):
    """Where one picture's denoising begins."""

    latents: np.ndarray
    # For a masked sampler: the `mask`, and the `original` and `original_noise` that it puts back after each step.
    kept: Mapping[str, np.ndarray] = {}


def denoise(
    runner: Runner,
    denoiser: Denoiser,
    sampler: Sampler,
    settings: Settings,
    start: Start,
    noise: Noise,
    on_step: Callable[[], None],
    watcher: Watcher | None = None,
) -> Buffer:
    """Run the sampler's steps, and return the clean latents."""
    latents: Array = start.latents
    guidance = {} if settings.negative is None else {"guidance": np.array([settings.guidance], np.float32)}
    outputs: Mapping[str, Buffer] = {}
    for step, timestep in enumerate(sampler.timesteps):
        before = _copied(latents) if watcher else np.empty(0)
        prediction = denoiser.predict(latents, timestep)
        inputs = sampler.inputs(step, prediction, outputs, noise)
        if start.kept:
            inputs = {**inputs, **start.kept, "original_weights": np.array(sampler.mixture(step + 1), np.float32)}
        outputs = runner.run(sampler.plan, latents=latents, **inputs, **guidance)
        latents = outputs["next_latents"]
        # Reading a GPU would stall it. There the check after the loop serves, as a NaN reaches every later step.
        if latents.on_host:
            check_finite(latents, "denoise")
        if watcher:
            del prediction, inputs  # they would hold the denoiser's memory while the watcher decodes
            watcher(step, _copied(latents), sampler.estimate(step, before, outputs))
        on_step()
    clean = outputs["next_latents"]
    check_finite(clean, "denoise")
    return clean


def _copied(values: Array) -> np.ndarray:
    return np.array(Buffer.of(values).numpy())


class BranchesInTurn:
    """A denoiser whose guidance branches run one after the other."""

    def __init__(self, runner: Runner, branches: Sequence[Branch]) -> None:
        self.runner = runner
        self.branches = branches
        first_plan, _ = branches[0]
        _, tokens, channels = first_plan.pond["velocity"].shape
        self.velocities = runner.zeros((len(branches), tokens, channels))

    def time(self, timestep: float) -> np.ndarray:
        return np.array([[timestep]], np.float32)

    def predict(self, latents: Array, timestep: float) -> Buffer:
        for row, (plan, inputs) in enumerate(self.branches):
            velocity = self.runner.run(plan, latents=latents, time=self.time(timestep), **inputs)["velocity"]
            # Branches may share a plan, so each result is copied out before the next run.
            place = Spec(velocity.shape)
            self.velocities.view(place, row * place.nbytes).write(velocity)
        return self.velocities
