"""Flow matching: its scheduler config, its noise levels and its Euler sampler."""

from collections.abc import Mapping, Sequence
from math import exp

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan, Shape
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.canvas import Canvas
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerClass, SchedulerRules
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.samplers import euler_plan
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import PlanCache

TRAINING_TIMESTEPS = 1000
# Past this, every noise level is 1 in float32 anyway.
LARGEST_EXPONENT = 50
# Below this, float32 loses the first noise level.
SMALLEST_SHIFT = 1e-3

VARIANT_SWITCHES = ("stochastic_sampling", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
FLOW_RULES = SchedulerRules(
    classes={"FlowMatchEulerDiscreteScheduler": SchedulerClass("euler", dict.fromkeys(VARIANT_SWITCHES, (False,)))},
    honoured=(
        *("shift", "shift_terminal", "use_dynamic_shifting", "time_shift_type"),
        *("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len"),
    ),
    harmless=(),
    neutral={"num_train_timesteps": TRAINING_TIMESTEPS, "invert_sigmas": False},
)


class FlowSampler:
    """Feeds noise levels to `models.samplers.euler_plan`."""

    first_noise_scale = 1.0

    def __init__(self, plan: Plan, sigmas: Sequence[float]) -> None:
        """Take `sigmas`: the level before each step, and the one after the last."""
        self.plan = plan
        self._sigmas = np.array(sigmas, np.float32)
        self.timesteps: list[float] = (TRAINING_TIMESTEPS * self._sigmas[:-1]).tolist()

    def mixture(self, step: int) -> tuple[float, float]:
        sigma = float(self._sigmas[step])
        return 1 - sigma, sigma

    def inputs(self, step: int, prediction: Buffer, earlier: Mapping[str, Buffer], noise: Noise) -> Mapping[str, Array]:
        return {"velocity": prediction, "sigmas": self._sigmas[step : step + 2]}

    def estimate(self, step: int, latents: np.ndarray, outputs: Mapping[str, Buffer]) -> np.ndarray:
        """Follow the step's line on to a noise level of zero."""
        start, end = self._sigmas[step : step + 2].tolist()
        reached = outputs["next_latents"].numpy()
        further = end / (start - end) if start != end else 0.0
        return np.asarray(reached + further * (reached - latents))


def flow_sampler(
    plans: PlanCache, domain: str, shape: Shape, branches: int, sigmas: Sequence[float], canvas: Canvas | None
) -> FlowSampler:
    """Make a job's sampler. With a canvas it starts part of the way down `sigmas`, and keeps what a mask leaves."""
    plan = plans.get(euler_plan, domain, shape, branches, bool(canvas and canvas.mask))
    if canvas is None:
        return FlowSampler(plan, sigmas)
    steps = len(sigmas) - 1
    skipped = skipped_steps(canvas.strength, steps)
    if sigmas[skipped] >= 1 and canvas.strength < 1 and not canvas.mask:
        raise UsageError(
            f"`init` cannot take effect: `strength={canvas.strength:g}` with `steps={steps}` skips no step, "
            "and so starts from pure noise. Lower the strength, or raise the steps."
        )
    return FlowSampler(plan, sigmas[skipped:])


def skipped_steps(strength: float, steps: int) -> int:
    """Count the first steps that do not run. diffusers rounds those that do up here, and down for a UNet."""
    return min(int(steps - steps * strength), steps - 1)


def even_sigmas(steps: int) -> list[float]:
    """List the noise level before each step, from 1 down, before any shift."""
    return list(np.linspace(1, 1 / steps, steps))


def flow_sigmas(config: Config, unshifted: Sequence[float], tokens: int, mu: float | None = None) -> list[float]:
    """Shift the noise levels as the config says for a picture of this many tokens, and add a final 0.

    A family that works out its own dynamic shift gives that as `mu`.
    """
    sigmas = shifted_sigmas(np.array(unshifted), _shift(config, tokens, mu))
    terminal = config.get("shift_terminal", float, 0.0)
    if not 0 <= terminal < 1:
        raise config.fault(f"shift_terminal is {terminal:g}, and the last noise level must be from 0 to below 1")
    # A single step starts at 1 and has nothing to stretch. diffusers divides 0 by 0 there.
    if terminal and sigmas[-1] < 1:
        sigmas = 1 - (1 - sigmas) * (1 - terminal) / (1 - sigmas[-1])
    return [*sigmas.tolist(), 0.0]


def shifted_sigmas(unshifted: np.ndarray, shift: float) -> np.ndarray:
    """Shift the noise levels, in float32 as the references do. Above 1, more of the steps are spent at high noise."""
    sigmas = unshifted.astype(np.float32)
    shifted: np.ndarray = shift * sigmas / (1 + (shift - 1) * sigmas)
    return shifted


def read_shift(config: Config, key: str, default: float) -> float:
    return _usable_shift(config, key, config.positive(key, default))


def _shift(config: Config, tokens: int, mu: float | None) -> float:
    if not config.get("use_dynamic_shifting", bool, False):
        return read_shift(config, "shift", 1.0)
    if mu is None:
        mu = _configured_mu(config, tokens)
    kind = config.get("time_shift_type", str, "exponential")
    if kind not in ("exponential", "linear"):
        raise config.unsupported("time_shift_type")
    shift = exp(min(mu, LARGEST_EXPONENT)) if kind == "exponential" else mu
    return _usable_shift(config, f"time_shift_type = {kind}, with base_shift and max_shift,", shift)


def _usable_shift(config: Config, cause: str, shift: float) -> float:
    if not SMALLEST_SHIFT <= shift <= exp(LARGEST_EXPONENT):
        raise config.fault(f"{cause} gives a shift of {shift:g}, which leaves no usable noise levels")
    return shift


def _configured_mu(config: Config, tokens: int) -> float:
    """Read mu off the config's straight line in the token count, which goes on past both of its ends."""
    base_tokens = config.size("base_image_seq_len", 256)
    max_tokens = config.size("max_image_seq_len", 4096)
    if base_tokens >= max_tokens:
        raise config.fault("max_image_seq_len must be above base_image_seq_len")
    base_shift = config.get("base_shift", float, 0.5)
    max_shift = config.get("max_shift", float, 1.15)
    return base_shift + (max_shift - base_shift) * (tokens - base_tokens) / (max_tokens - base_tokens)
