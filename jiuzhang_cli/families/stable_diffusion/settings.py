"""Filling in what a request leaves open, from a Stable Diffusion checkpoint's configs."""

from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.diffusion_config import choose_sampler
from jiuzhang_cli.images.schedules.diffusion_samplers import PREDICTIONS
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, check_grid, exact_text, negative_prompt
from jiuzhang_cli.units import LARGEST_SIDE, Size

DEFAULT_STRENGTH = 0.8
# A single file does not record its size. SD 2's v-prediction models were trained at this one.
SD2_V_SIZE = (768, 768)


class Defaults(NamedTuple):
    steps: int
    guidance: float
    clip_skip: int


@dataclass(frozen=True)
class SettingsChooser:
    name: str  # the model's
    scheduler: SchedulerConfig
    grid: int  # which a picture's sides must be multiples of
    sample_size: Size  # in pixels, as the UNet's config states it

    def prediction_type(self, request: ImageRequest) -> str:
        config = self.scheduler.config
        if request.prediction_type:
            return request.prediction_type
        prediction_type = config.get("prediction_type", str, "epsilon")
        if prediction_type == "unknown":
            raise UsageError(
                f"{self.name} is an SD 2 file that does not record what it predicts. "
                "Pass `prediction_type=v_prediction` (the 768 models) or epsilon (the 512 base models)."
            )
        if prediction_type not in PREDICTIONS:
            raise config.unsupported("prediction_type")
        return prediction_type

    def settings(self, request: ImageRequest, prediction_type: str, defaults: Defaults) -> Settings:
        guidance = defaults.guidance if request.guidance is None else request.guidance
        extras = {}
        if request.init is not None:
            extras["Denoising strength"] = exact_text(strength_of(request))
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=self._size(request, prediction_type),
            steps=request.steps or defaults.steps,
            guidance=guidance,
            sampler=choose_sampler(self.scheduler, request.sampler),
            extras=extras,
        )

    def _size(self, request: ImageRequest, prediction_type: str) -> Size:
        """An inpainted picture may keep a size that is off the grid, since only what is redrawn has to be scaled."""
        init = request.init_picture
        if init is not None and request.mask is not None and request.given_size in (None, init.size):
            _check_init_size(init.size, self.grid)
            return init.size
        if init is not None and request.given_size is None:
            return size_on_grid(init.size, self.grid)
        size = request.given_size or self._trained_size(prediction_type)
        check_grid(size, self.grid)
        return size

    def _trained_size(self, prediction_type: str) -> Size:
        if self.scheduler.config.get("sd2_single_file", bool, False) and prediction_type == "v_prediction":
            return SD2_V_SIZE
        return self.sample_size


def strength_of(request: ImageRequest) -> float:
    """The share of the steps that run."""
    is_variation = request.init is not None and request.mask is None
    return request.strength or (DEFAULT_STRENGTH if is_variation else 1.0)


def skipped_steps(request: ImageRequest, settings: Settings) -> int:
    strength = strength_of(request)
    taken = int(settings.steps * strength)
    if not taken:
        raise UsageError(
            f"`strength={strength:g}` leaves none of the {settings.steps} steps to run. Raise one of them."
        )
    return settings.steps - taken


def size_on_grid(size: Size, grid: int) -> Size:
    """Each side rounded down to a multiple of `grid`."""
    _check_init_size(size, grid)
    width, height = size
    return width // grid * grid, height // grid * grid


def _check_init_size(size: Size, grid: int) -> None:
    width, height = size
    if min(width, height) < grid or max(width, height) > LARGEST_SIDE:
        raise UsageError(
            f"The `init` picture is {width}x{height}. Give a `size` with sides from {grid} to {LARGEST_SIDE}."
        )
