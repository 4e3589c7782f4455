"""Every diffusion sampler as a table of updates, each of them linear.

At noise level sigma, the latents are (clean + sigma * noise) / sqrt(1 + sigma^2). An update estimates the clean latents
from the model's prediction. It then mixes the latents, that estimate, the one before and fresh noise. Some
samplers carry a second such mix from each step to the next.
"""

from collections.abc import Callable
from math import hypot, sqrt
from typing import NamedTuple

from jiuzhang_cli.images.schedules.diffusion import Interval, Schedule

# The spread of clean latents that consistency models assume.
LCM_SIGMA_DATA = 0.5


class Mix(NamedTuple):
    """The weights of a sum. They apply to the latents without their divisor, clean + sigma * noise."""

    latents: float = 0.0
    estimate: float = 0.0
    earlier_estimate: float = 0.0
    noise: float = 0.0
    carried: float = 0.0

    def plus(self, other: "Mix", times: float = 1.0) -> "Mix":
        return Mix(*(own + times * added for own, added in zip(self, other, strict=True)))


class Update(NamedTuple):
    interval: Interval
    mix: Mix  # gives the next latents
    carry: Mix | None = None  # gives what the next step takes as `carried`

    def estimate_weights(self, prediction_type: str) -> list[float]:
        """Return the weights on the latents and on the model's prediction that give the estimate."""
        sigma = self.interval.sigma
        divisor = hypot(1, sigma)
        if prediction_type == "epsilon":
            return [divisor, -sigma]
        return [1 / divisor, -sigma / divisor]

    def update_weights(self) -> list[float]:
        """Return the mix's weights, from and to the latents as they are stored."""
        return [weight / hypot(1, self.interval.next_sigma) for weight in self._on_stored_latents(self.mix)]

    def carry_weights(self) -> list[float]:
        return list(self._on_stored_latents(self.carry or Mix()))

    def _on_stored_latents(self, mix: Mix) -> Mix:
        return mix._replace(latents=mix.latents * hypot(1, self.interval.sigma))


# A first-order step.
Move = Callable[[Interval], Mix]


def straight(interval: Interval) -> Mix:
    """Move in a straight line towards the estimate."""
    kept = interval.next_sigma / interval.sigma
    return Mix(latents=kept, estimate=1 - kept)


def ancestral(interval: Interval) -> Mix:
    """Go past the next noise level, and make up the difference with fresh noise."""
    kept = (interval.next_sigma / interval.sigma) ** 2
    return Mix(latents=kept, estimate=1 - kept, noise=interval.next_sigma * sqrt(1 - kept))


def first_order(move: Move, intervals: list[Interval], schedule: Schedule) -> list[Update]:
    return [Update(interval, move(interval)) for interval in intervals]


def multistep(move: Move, intervals: list[Interval], schedule: Schedule) -> list[Update]:
    """Extrapolate the estimate in log sigma, on every step but the first and the last (DPM-Solver++ 2M)."""
    updates = first_order(move, intervals, schedule)
    for index in range(1, len(intervals) - 1):
        interval, mix, _ = updates[index]
        reach = mix.estimate * interval.length / intervals[index - 1].length / 2
        updates[index] = Update(interval, mix.plus(Mix(estimate=reach, earlier_estimate=-reach)))
    return updates


def singlestep(move: Move, intervals: list[Interval], schedule: Schedule) -> list[Update]:
    """Start every second step but the last again from before the first, with both estimates (DPM-Solver++ 2S)."""
    updates = [Update(interval, move(interval), carry=Mix(latents=1)) for interval in intervals]
    for index in range(1, len(intervals) - 1):
        if (schedule.skipped + index) % 2:
            both = intervals[index]._replace(sigma=intervals[index - 1].sigma)
            mix = move(both)
            reach = mix.estimate * both.length / intervals[index - 1].length / 2
            again = Mix(estimate=reach, earlier_estimate=mix.estimate - reach, noise=mix.noise, carried=mix.latents)
            updates[index] = Update(intervals[index], again)
    return updates


def unipc(intervals: list[Interval], schedule: Schedule) -> list[Update]:
    """Predict as DPM-Solver++ 2M does, and correct each prediction once its estimate is known.

    All of the correction but that estimate's share is known a step earlier, and is what is carried.
    """
    updates = []
    corrected = Mix(latents=1)
    for index, (interval, mix, _) in enumerate(multistep(straight, intervals, schedule)):
        predicted = mix._replace(latents=0).plus(corrected, times=mix.latents)
        if index == len(intervals) - 1:
            updates.append(Update(interval, predicted))
            break
        plain = straight(interval)
        on_earlier, on_next = _corrector_shares(intervals[index - 1], interval) if index else (0.0, 0.5)
        estimates = Mix(estimate=1 - on_earlier - on_next, earlier_estimate=on_earlier)
        carry = Mix().plus(corrected, times=plain.latents).plus(estimates, times=plain.estimate)
        updates.append(Update(interval, predicted, carry))
        corrected = Mix(estimate=plain.estimate * on_next, carried=1)
    return updates


def lcm(intervals: list[Interval], schedule: Schedule) -> list[Update]:
    """Jump to the estimate, and add all of the next level's noise anew."""
    timestep_scaling = schedule.config.positive("timestep_scaling", 10.0)
    updates = []
    for interval in intervals:
        scaled = interval.timestep * timestep_scaling
        kept = LCM_SIGMA_DATA**2 / (scaled**2 + LCM_SIGMA_DATA**2) / hypot(1, interval.sigma)
        estimate = scaled / hypot(scaled, LCM_SIGMA_DATA)
        updates.append(Update(interval, Mix(latents=kept, estimate=estimate, noise=interval.next_sigma)))
    return updates


def _corrector_shares(earlier: Interval, interval: Interval) -> tuple[float, float]:
    """Compute the shares of the estimates before and after a step's own, in UniPC's second-order corrector."""
    length = interval.length
    moved = straight(interval).estimate
    first_moment = 1 / moved - 1 / length
    second_moment = 1 / moved - 2 * first_moment / length
    earlier_place = -earlier.length / length  # with this step running from 0 to 1
    on_slope = (first_moment - second_moment) / (1 - earlier_place)
    return on_slope / earlier_place, first_moment - on_slope
