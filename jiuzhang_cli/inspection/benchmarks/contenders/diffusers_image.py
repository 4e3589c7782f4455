"""diffusers, on the same folder and in the same arithmetic."""

import json
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from jiuzhang_cli.errors import Note
from jiuzhang_cli.families.registry import PIPELINES, resolve
from jiuzhang_cli.images.oracle import Oracle, drop_stored_schedule
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.inspection.benchmarks.agreement import keep_picture
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import IMAGE_PROMPT, WARM_UP_STEPS, Workload
from jiuzhang_cli.runtime.devices import find_device


class Diffusers(Contender):
    label = "diffusers"

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.device = find_device(workload.options.device, workload.threads)
        self.device.use_threads()
        folder = Path(workload.folder)
        pipeline_class = json.loads((folder / "model_index.json").read_bytes())["_class_name"]
        oracle: Oracle = resolve(PIPELINES[pipeline_class].oracle)()
        self.pipeline = oracle.load(folder, getattr(torch, workload.arithmetic))
        if workload.steps:
            drop_stored_schedule(self.pipeline)
        self.arguments = oracle.arguments(self.pipeline, workload.image_request(), _settings(workload))
        self.pipeline.to(self.device.name)

        self.denoiser_times: list[float] = []  # when each call started and ended
        denoiser = getattr(self.pipeline, "unet", None) or self.pipeline.transformer
        denoiser.register_forward_pre_hook(self._note_time)
        denoiser.register_forward_hook(self._note_time)

    def warm_up(self) -> None:
        self._draw(WARM_UP_STEPS)

    def measure(self) -> Figures:
        self.denoiser_times.clear()
        start = perf_counter()
        picture = self._draw(self.workload.peer_steps)
        end = perf_counter()
        keep_picture(self.workload, self.label, np.array(picture))
        first_step_start, *_, last_step_end = self.denoiser_times
        seconds = {
            "picture": end - start,
            "prefix and denoise": last_step_end - first_step_start,
            "vae": end - last_step_end,
        }
        return {name: [1000 * taken] for name, taken in seconds.items()}

    def whole_command(self) -> None:
        self._draw(self.workload.peer_steps).save(Path(self.workload.scratch, "diffusers.png"))

    def _note_time(self, *hook_arguments: object) -> None:
        self.device.synchronize()
        self.denoiser_times.append(perf_counter())

    def _draw(self, steps: int) -> Any:
        arguments = self.arguments | {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
        return self.pipeline(**arguments).images[0]


def _settings(workload: Workload) -> Settings:
    """Return what our own contender drew with."""
    assert workload.size
    negative = "" if workload.guidance > 1 else None
    return Settings(
        prompt=IMAGE_PROMPT,
        negative=negative,
        size=workload.size,
        steps=workload.peer_steps,
        guidance=workload.guidance,
        sampler="",
    )
