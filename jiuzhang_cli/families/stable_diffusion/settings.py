"""Filling in what a request leaves open, from a Stable Diffusion checkpoint's configs."""

from dataclasses import dataclass
from typing import NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.canvas import chosen_size, size_on_grid
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.diffusion_config import choose_sampler
from jiuzhang_cli.images.schedules.diffusion_samplers import PREDICTIONS
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, negative_prompt
from jiuzhang_cli.units import Size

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
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=self._size(request, prediction_type),
            steps=request.steps or defaults.steps,
            guidance=guidance,
            sampler=choose_sampler(self.scheduler, request.sampler),
        )

    def _size(self, request: ImageRequest, prediction_type: str) -> Size:
        """Take the request's size, or else that of `init`, or else that of `control_image`, or else the model's own."""
        if request.control_picture and request.init is None and request.given_size is None:
            return size_on_grid(request.control_picture.size, self.grid, "control_image")
        return chosen_size(request, self.grid, self._trained_size(prediction_type))

    def _trained_size(self, prediction_type: str) -> Size:
        if self.scheduler.config.get("larger_if_v_prediction", bool, False) and prediction_type == "v_prediction":
            return SD2_V_SIZE
        return self.sample_size


def skipped_steps(strength: float, steps: int) -> int:
    """Count the first steps that do not run. The strength is the share of those that do, rounded down."""
    taken = int(steps * strength)
    if not taken:
        raise UsageError(f"`strength={strength:g}` leaves none of the {steps} steps to run. Raise one of them.")
    return steps - taken
