"""A diffusion model's noise levels, and the timesteps that a run visits."""

from dataclasses import dataclass, replace
from typing import Literal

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
        """From noisy to clean. With a `spare`, they are spaced as if one more followed. `whole` rounds them."""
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
    """What `torch.linspace` gives, to the last bit: it rounds its step to float32, and counts from the nearer end."""
    first = np.float32(start)
    last = np.float32(end)
    step = float((last - first) / np.float32(max(count - 1, 1)))
    indexes = np.arange(count)
    from_first = float(first) + step * indexes
    from_last = float(last) - step * indexes[::-1]
    return np.where(indexes < count // 2, from_first, from_last).astype(np.float32)
