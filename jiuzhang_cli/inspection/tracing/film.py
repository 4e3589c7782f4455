"""A picture's estimate after each denoising step, as a sheet of frames or as an animation."""

import io
from math import ceil
from pathlib import Path

import numpy as np
from PIL import Image

from jiuzhang_cli.files import PLOT_SUFFIXES, write_whole
from jiuzhang_cli.images.result import DenoisingStep
from jiuzhang_cli.inspection.figures import literal_text, save_figure
from jiuzhang_cli.multimodal.pixels import on_white

MOST_FRAMES = 64
LARGEST_FRAME_PIXELS = 512
MOST_COLUMNS = 8
FRAME_INCHES = 1.5
CAPTION_INCHES = 0.4
FRAME_MILLISECONDS = 250
LAST_FRAME_MILLISECONDS = 2000


class Film:
    """Keeps the estimates as latents, and decodes them only after the run, so that the trace shows the run alone."""

    def __init__(self) -> None:
        self.steps: list[DenoisingStep] = []

    def __call__(self, step: DenoisingStep) -> None:
        """Keep the step for the film. If there are too many, keep evenly spaced ones that end on the last."""
        if (step.steps - 1 - step.index) % ceil(step.steps / MOST_FRAMES) == 0:
            self.steps.append(step)

    def save(self, path: Path, title: str) -> None:
        frames = [_frame(step) for step in self.steps]
        if path.suffix.lower() in PLOT_SUFFIXES:
            self._save_sheet(frames, path, title)
            return
        durations = [FRAME_MILLISECONDS] * (len(frames) - 1) + [LAST_FRAME_MILLISECONDS]
        content = io.BytesIO()
        frames[0].save(content, path.suffix[1:], save_all=True, append_images=frames[1:], duration=durations, loop=0)
        write_whole(path, content.getvalue())

    def _save_sheet(self, frames: list[Image.Image], path: Path, title: str) -> None:
        from matplotlib.figure import Figure

        rows = ceil(len(frames) / MOST_COLUMNS)
        columns = max(ceil(len(frames) / rows), 4)
        height = FRAME_INCHES * min(frames[0].height / frames[0].width, 2) + CAPTION_INCHES
        figure = Figure(figsize=(columns * FRAME_INCHES, rows * height + CAPTION_INCHES), layout="constrained")
        panels = list(figure.subplots(rows, columns, squeeze=False).flat)
        for axes in panels:
            axes.set_axis_off()
        for axes, step, frame in zip(panels, self.steps, frames, strict=False):
            axes.imshow(frame)
            axes.set_title(_caption(step, self.steps[-1]), fontsize=9)
        figure.suptitle(f"{title}: the estimate after each denoising step", fontsize=11, **literal_text())
        save_figure(figure, path, dpi=130)


def _caption(step: DenoisingStep, last: DenoisingStep) -> str:
    """Name the step, and say how far its estimate has still to go, which like frames do not show."""
    distance = np.linalg.norm(step.estimate - last.estimate) / (np.linalg.norm(last.estimate) or 1)
    progress = "the last" if step is last else f"{distance:.0%} from the last"
    return f"step {step.index}, t = {step.timestep:.0f}\n{progress}"


def _frame(step: DenoisingStep) -> Image.Image:
    frame = on_white(step.picture())
    frame.thumbnail((LARGEST_FRAME_PIXELS, LARGEST_FRAME_PIXELS))
    return frame
