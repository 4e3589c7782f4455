"""A diffusion model's noise levels, and those that each kind of sampler visits, as diffusers chooses them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import log
from typing import Literal, NamedTuple

import numpy as np

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.models.config import Config

MOST_TRAINING_TIMESTEPS = 10_000
SPACINGS = ("leading", "linspace", "trailing")

Spacing = Literal["leading", "linspace", "trailing"]


@dataclass(frozen=True)
class Schedule:
    """A run of `steps` steps. One that starts from a picture has `skipped` the first of them."""

    config: Config
    sigmas: np.ndarray  # the noise level of each training timestep
    steps: int
    skipped: int
    steps_offset: int = 1  # added to timesteps whose spacing is `leading`

    @classmethod
    def read(cls, config: Config, steps: int, skipped: int) -> "Schedule":
        # Torch multiplies these up in float64, and keeps each product in float32.
        alpha_bars = np.cumprod(1 - _betas(config), dtype=np.float64).astype(np.float32).astype(np.float64)
        if not 0 < alpha_bars.min() <= alpha_bars.max() < 1:
            raise config.fault("beta_start and beta_end give no usable noise levels")
        return cls(config, np.sqrt((1 - alpha_bars) / alpha_bars), steps, skipped)

    @property
    def training_timesteps(self) -> int:
        return len(self.sigmas)

    def with_spacing(self, spacing: str) -> "Schedule":
        return replace(self, config=self.config.with_values(timestep_spacing=spacing))

    def spacing(self, default: Spacing) -> str:
        spacing = self.config.get("timestep_spacing", str, default)
        if spacing not in SPACINGS:
            raise self.config.unsupported("timestep_spacing")
        return spacing

    def timesteps(self, default_spacing: Spacing, spare: int = 0, whole: bool = True) -> list[float]:
        """List the timesteps that run, from noisy to clean.

        With a `spare`, they are spaced as if one more followed. `whole` rounds them.
        """
        count = self.training_timesteps
        places = self.steps + spare
        spacing = self.spacing(default_spacing)
        if spacing == "linspace":
            timesteps = np.linspace(0, count - 1, places)[::-1]
        elif spacing == "leading":
            timesteps = np.arange(places, dtype=float)[::-1] * (count // places) + self.steps_offset
        else:
            timesteps = np.arange(count, 0, -count / self.steps).round() - 1
        timesteps = timesteps[: self.steps]
        if whole:
            timesteps = timesteps.round()
        if timesteps[0] >= count or (np.diff(timesteps) >= 0).any():
            raise UsageError(
                f"This sampler cannot fit {self.steps} steps into the model's {count} timesteps. Use fewer."
            )
        return [float(timestep) for timestep in timesteps[self.skipped :]]

    def sigma(self, timestep: float) -> float:
        return float(np.interp(timestep, np.arange(self.training_timesteps), self.sigmas))


def _betas(config: Config) -> np.ndarray:
    start = config.positive("beta_start", 1e-4)
    end = config.positive("beta_end", 0.02)
    count = config.size("num_train_timesteps", 1000, MOST_TRAINING_TIMESTEPS)
    kind = config.get("beta_schedule", str, "linear")
    if max(start, end) >= 1:
        raise config.fault("beta_start and beta_end must be below 1")
    if kind == "linear":
        return _evenly_spaced(start, end, count)
    if kind == "scaled_linear":
        roots = _evenly_spaced(start**0.5, end**0.5, count)
        return np.asarray(roots * roots)
    raise config.unsupported("beta_schedule")


def _evenly_spaced(start: float, end: float, count: int) -> np.ndarray:
    """Compute `torch.linspace` to the last bit. It rounds its step to float32, and counts from the nearer end."""
    first = np.float32(start)
    last = np.float32(end)
    step = float((last - first) / np.float32(max(count - 1, 1)))
    indexes = np.arange(count)
    from_first = float(first) + step * indexes
    from_last = float(last) - step * indexes[::-1]
    return np.where(indexes < count // 2, from_first, from_last).astype(np.float32)


KARRAS_RHO = 7


class Interval(NamedTuple):
    """One step: its timestep, and the noise before and after it."""

    timestep: float
    sigma: float
    next_sigma: float

    @property
    def length(self) -> float:
        """Measure any step but the last, in log sigma."""
        return log(self.sigma / self.next_sigma)


Intervals = Callable[[Schedule], list[Interval]]


def ddim(schedule: Schedule) -> list[Interval]:
    """Go down by one stride at each step, whichever timestep comes next."""
    stride = schedule.training_timesteps // schedule.steps
    is_absent = "set_alpha_to_one" not in schedule.config.values  # diffusers takes that as true, and a null as false
    ends_clean = schedule.config.get("set_alpha_to_one", bool, is_absent)
    last_sigma = 0.0 if ends_clean else schedule.sigma(0)
    intervals = []
    for timestep in schedule.timesteps("leading"):
        next_sigma = schedule.sigma(timestep - stride) if timestep >= stride else last_sigma
        intervals.append(Interval(timestep, schedule.sigma(timestep), next_sigma))
    return intervals


def euler(schedule: Schedule) -> list[Interval]:
    return _through_timesteps(schedule, schedule.timesteps("linspace", whole=False))


def multistep(schedule: Schedule) -> list[Interval]:
    return _through_timesteps(schedule, schedule.timesteps("linspace", spare=1))


def singlestep(schedule: Schedule) -> list[Interval]:
    return multistep(schedule.with_spacing("linspace"))


def lcm(schedule: Schedule) -> list[Interval]:
    distilled_steps = schedule.config.size("original_inference_steps", 50, schedule.training_timesteps)
    if schedule.steps > distilled_steps:
        raise UsageError(
            f"`sampler=lcm` takes at most {distilled_steps} steps with this model, and is meant for 2 to 8."
        )
    places = distilled_steps - np.linspace(0, distilled_steps, schedule.steps, endpoint=False).astype(int)
    timesteps = places * (schedule.training_timesteps // distilled_steps) - 1.0
    return _through_timesteps(schedule, timesteps[schedule.skipped :].tolist())


def karras(usual: Intervals, schedule: Schedule) -> list[Interval]:
    """Choose the noise levels first, closer together as they fall, and give each the timestep that matches it.

    The DPM solvers and UniPC span all that the model was trained on, in whole timesteps. The others keep their `usual`
    first and last levels.
    """
    spans_all = usual in (multistep, singlestep)
    if spans_all:
        sigmas = schedule.sigmas[::-1]
    else:
        sigmas = np.array([interval.sigma for interval in usual(replace(schedule, skipped=0))])
    highest, lowest = sigmas[[0, -1]] ** (1 / KARRAS_RHO)
    sigmas = np.linspace(highest, lowest, schedule.steps)[schedule.skipped :] ** KARRAS_RHO
    timesteps = np.interp(np.log(sigmas), np.log(schedule.sigmas), np.arange(schedule.training_timesteps))
    return _through_sigmas((timesteps.round() if spans_all else timesteps).tolist(), sigmas.tolist())


def _through_sigmas(timesteps: Sequence[float], sigmas: Sequence[float]) -> list[Interval]:
    """Go from each noise level to the next, and from the last to none."""
    return list(map(Interval, timesteps, sigmas, [*sigmas[1:], 0.0]))


def _through_timesteps(schedule: Schedule, timesteps: Sequence[float]) -> list[Interval]:
    return _through_sigmas(timesteps, [schedule.sigma(timestep) for timestep in timesteps])
