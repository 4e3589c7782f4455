"""A request that is ready to draw."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.engine.memory import shared_bytes
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.images import parameters
from jiuzhang_cli.images.family import Job
from jiuzhang_cli.images.pipeline import Pipeline
from jiuzhang_cli.images.result import DenoisingStep, ImageResult
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.multimodal.prompts import Writer
from jiuzhang_cli.multimodal.runner import plans_of
from jiuzhang_cli.runtime.session import Timings


class Drawing:
    """A request that is ready to draw.

    Making one checks the request's memory and opens the weights. It then draws each of its `seeds` when asked.
    """

    def __init__(
        self, name: str, pipeline: Pipeline, job: Job, seeds: range, once: bool, write: Writer, records: bool
    ) -> None:
        """Check the job's memory and open its weights. `records` says whether each picture holds its settings."""
        session = pipeline.runner.session
        self.name = name
        self.seeds = seeds
        self.request = job.request
        self.settings = job.recorded_settings
        self.drawn_size = job.settings.size  # which a masked picture is scaled back from
        self.prompt_keys = job.prompt_keys
        self.warnings = [*job.settings.warnings, *_near_copy_warnings(job, seeds)]
        # `timesteps` counts the steps that really run, which are fewer when starting from a picture.
        self.facts = {**job.facts, "timesteps": len(job.sampler.timesteps)}
        self.reasoning_tokens = job.reasoning_tokens
        self.timings = Timings(session.device)
        self.watcher: Callable[[DenoisingStep], object] | None = None  # is given each step's estimate
        # What to hold while a step is decoded, which may be long after the picture was drawn.
        self.turn: Callable[[], AbstractContextManager[object]] = nullcontext
        self._session = session
        self._pipeline = pipeline
        self._job = job
        self._for_seed = job.for_seed
        self._drawn_with: dict[int, Settings] = {}  # by seed
        self._reasoned_seed: int | None = None  # the one that `_job` is for
        self._once = once
        self._write = write
        self._records = records
        pipeline.load(job, self.timings, once)

    def reason(self, seed: int, on_token: Callable[[], None] = lambda: None) -> None:
        """Let the model write whatever it does before this seed's picture, which may add to the `warnings`.

        `picture` does this itself if need be. `on_token` is called after each of about `reasoning_tokens` at most.
        """
        if self._for_seed is None or seed == self._reasoned_seed:
            return
        self._pipeline.release()  # the text side needs the memory, and arranges the weights its own way
        with self._session.in_use(), self.timings.of("reasoning"):
            self._job = replace(self._for_seed(seed, self._write, on_token), keep=self._job.keep)
        self._reasoned_seed = seed
        self._drawn_with[seed] = self._job.recorded_settings
        self.prompt_keys = self._job.prompt_keys
        self.warnings += [warning for warning in self._job.settings.warnings if warning not in self.warnings]

    def picture(self, seed: int, on_step: Callable[[], None] = lambda: None) -> Image.Image:
        """Draw this seed's picture. `on_step` is called after each of the `facts["timesteps"]` denoising steps."""
        self.reason(seed)
        with self._session.in_use():
            self._pipeline.load(self._job, self.timings, self._once)  # another request may have come between
            watcher = partial(self._tell_watcher, seed) if self.watcher else None
            picture = _finished(self._job, self._pipeline.pixels(seed, on_step, watcher))
        if self._records:
            options = self._session.options
            settings = self._job.recorded_settings
            picture.info["parameters"] = parameters.describe(self.request, settings, options, self.name, seed)
        return picture

    def _tell_watcher(self, seed: int, index: int, latents: np.ndarray, estimate: np.ndarray) -> None:
        assert self.watcher
        job = self._job
        timesteps = job.sampler.timesteps
        arrays = latents.reshape(job.latent_shape), estimate.reshape(job.latent_shape)
        decode = partial(self._decoded, job)
        self.watcher(DenoisingStep(seed, index, len(timesteps), float(timesteps[index]), *arrays, decode))

    def _decoded(self, job: Job, latents: np.ndarray) -> Image.Image:
        with self.turn(), self._session.in_use():
            self._pipeline.load(job, self.timings, self._once)
            return _finished(job, self._pipeline.decoded(self._pipeline.runner.copy(latents[None])))

    @property
    def plans(self) -> list[Plan]:
        return plans_of(self._pipeline.family.parts(self._job))

    @property
    def layout(self) -> Layout | None:
        """Describe the sequence that the denoiser attends over, or return None if its attention is not block-causal."""
        return self._pipeline.family.attention_layout(self._job)

    def attention_layout(self) -> tuple[Layout, int]:
        """Return the layout of the denoiser's attention, and the bytes of cache that its prefix fills."""
        layout = self.layout
        if layout is None:
            raise ModelError(f"{self.name} has no block-causal mask: in a UNet, every pixel sees every other.")
        return layout, shared_bytes(self.plans, "cache")

    def result(self, pictures: Sequence[Image.Image] = ()) -> ImageResult:
        each = [self._drawn_with.get(seed, self.settings) for seed in self.seeds]
        editor = self._pipeline.runner.editor
        return ImageResult(
            model=self.name,
            images=list(pictures),
            seeds=list(self.seeds),
            sizes=[settings.size for settings in each],
            reasonings=[settings.reasoning for settings in each],
            steps=self.settings.steps,
            sampler=self.settings.sampler,
            timings=dict(self.timings),
            warnings=self.warnings,
            random_weights=self._session.options.random_weights,
            edits=list(map(str, self.request.edit)) or None,
            ponds=editor.ponds() if editor and self._job.keep else None,
        )


def _finished(job: Job, pixels: np.ndarray) -> Image.Image:
    picture = Image.fromarray(pixels)
    return job.canvas.finished(picture) if job.canvas else picture


def _near_copy_warnings(job: Job, seeds: range) -> list[str]:
    advice = "Editing with the same seed and size gives an over-sharpened near-copy: choose another `seed`."
    warnings = []
    for reference in job.request.references:
        origin = parameters.origin_of(reference)
        if origin and origin.size == job.settings.size and origin.seed in seeds:
            name = reference.info.get("name", "A reference")
            warnings.append(f"{name} was made with seed {origin.seed} at this size. {advice}")
    return warnings
