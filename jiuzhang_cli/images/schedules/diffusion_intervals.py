"""The noise levels that each kind of sampler visits, as diffusers' schedulers choose them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.schedules.diffusion import Schedule

KARRAS_RHO = 7


class Interval(NamedTuple):
    """One step: its timestep, and the noise before and after it."""

    timestep: float
    sigma: float
    next_sigma: float

    @property
    def length(self) -> float:
        """Of any step but the last, in log sigma."""
        return log(self.sigma / self.next_sigma)


Intervals = Callable[[Schedule], list[Interval]]


def ddim(schedule: Schedule) -> list[Interval]:
    """Each step goes down by one stride, whichever timestep comes next."""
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
    """The noise levels are chosen first, closer together as they fall, and each gets the timestep that matches it.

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
    """From each noise level to the next, and from the last to none."""
    return list(map(Interval, timesteps, sigmas, [*sigmas[1:], 0.0]))


def _through_timesteps(schedule: Schedule, timesteps: Sequence[float]) -> list[Interval]:
    return _through_sigmas(timesteps, [schedule.sigma(timestep) for timestep in timesteps])
