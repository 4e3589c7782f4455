"""The diffusion samplers by name, and running one."""

from collections.abc import Callable, Mapping
from functools import partial
from math import hypot
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.images.schedules import diffusion
from jiuzhang_cli.images.schedules import diffusion_updates as updates
from jiuzhang_cli.images.schedules.diffusion import Interval, Intervals, Schedule
from jiuzhang_cli.images.schedules.diffusion_updates import Update, ancestral, straight
from jiuzhang_cli.multimodal.noise import Noise

KARRAS = "-karras"  # may end any sampler's name
PREDICTIONS = ("epsilon", "v_prediction")


class Method(NamedTuple):
    """A sampler: the noise levels that it visits, and how it moves between them."""

    intervals: Intervals
    updates: Callable[[list[Interval], Schedule], list[Update]]
    carries: bool = False


METHODS = {
    "ddim": Method(diffusion.ddim, partial(updates.first_order, straight)),
    "euler": Method(diffusion.euler, partial(updates.first_order, straight)),
    "euler-a": Method(diffusion.euler, partial(updates.first_order, ancestral)),
    "dpmpp-2m": Method(diffusion.multistep, partial(updates.multistep, straight)),
    "dpmpp-2m-sde": Method(diffusion.multistep, partial(updates.multistep, ancestral)),
    "dpmpp-2s": Method(diffusion.singlestep, partial(updates.singlestep, straight), carries=True),
    "dpmpp-sde": Method(diffusion.singlestep, partial(updates.singlestep, ancestral), carries=True),
    "unipc": Method(diffusion.multistep, updates.unipc, carries=True),
    "lcm": Method(diffusion.lcm, updates.lcm),
}
SAMPLERS = METHODS | {
    name + KARRAS: method._replace(intervals=partial(diffusion.karras, method.intervals))
    for name, method in METHODS.items()
}


def follows_spacing(name: str) -> bool:
    """Say whether the sampler's steps depend on the config's `timestep_spacing`."""
    usual = METHODS[name.removesuffix(KARRAS)].intervals
    if usual is diffusion.multistep:
        return not name.endswith(KARRAS)
    return usual in (diffusion.ddim, diffusion.euler)


def updates_of(name: str, schedule: Schedule) -> list[Update]:
    return SAMPLERS[name].updates(SAMPLERS[name].intervals(schedule), schedule)


class DiffusionSampler:
    """Feeds a table of updates to `models.samplers.linear_step_plan`."""

    def __init__(self, plan: Plan, name: str, schedule: Schedule, prediction_type: str) -> None:
        self.plan = plan
        self.updates = updates_of(name, schedule)
        self.timesteps = [update.interval.timestep for update in self.updates]
        first_sigma = self.updates[0].interval.sigma
        # Euler's samplers start from sigma * noise, where the others start from latents of unit variance.
        starts_undivided = name.startswith("euler") and schedule.spacing("linspace") != "leading"
        self.first_noise_scale = first_sigma / hypot(1, first_sigma) if starts_undivided else 1.0
        self._prediction_type = prediction_type
        self._zeros = np.zeros(plan.pond["latents"].shape, np.float32)

    def mixture(self, step: int) -> tuple[float, float]:
        sigma = self.updates[step].interval.sigma if step < len(self.updates) else 0.0
        return 1 / hypot(1, sigma), sigma / hypot(1, sigma)

    def inputs(self, step: int, prediction: Buffer, earlier: Mapping[str, Buffer], noise: Noise) -> Mapping[str, Array]:
        update = self.updates[step]
        (terms,) = self.plan.pond["update_weights"].shape
        inputs: dict[str, Array] = {
            "prediction": prediction,
            "earlier_estimate": earlier.get("estimate", self._zeros),
            "noise": noise.draw() if update.mix.noise else self._zeros,
            "estimate_weights": np.array(update.estimate_weights(self._prediction_type), np.float32),
            "update_weights": np.array(update.update_weights()[:terms], np.float32),
        }
        if "carried" in self.plan.pond:
            inputs["carried"] = earlier.get("carry", self._zeros)
            inputs["carry_weights"] = np.array(update.carry_weights(), np.float32)
        return inputs

    def estimate(self, step: int, latents: np.ndarray, outputs: Mapping[str, Buffer]) -> np.ndarray:
        return np.array(outputs["estimate"].numpy())
