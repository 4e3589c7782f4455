"""From a job and a seed to pixels: condition, denoise, decode."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.denoising import Denoiser, Start, Watcher, denoise
from jiuzhang_cli.images.family import ImageFamily, Job
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import to_bytes
from jiuzhang_cli.multimodal.runner import Runner, check_finite
from jiuzhang_cli.runtime.session import Session, Timings


class Pipeline:
    """Runs one family's jobs. Pictures of the same request, one after another, encode its prompts once."""

    def __init__(self, family: ImageFamily[Any], source: Source, session: Session) -> None:
        self.family = family
        self.runner = Runner(source, session)
        self._job: Job | None = None  # the one that the weights are arranged for
        self._denoiser: Denoiser | None = None
        self._is_denoising = False

    def load(self, job: Job, timings: Timings, once: bool) -> None:
        """Check the job's memory, and open its weights. With `once`, no stage is kept after use."""
        self.runner.timings = timings
        if self._job is not None and _is_same_work(job, self._job):
            return
        self.forget_job()  # what it encoded must go before the next job's memory is taken
        session = self.runner.session
        if not session.dry:
            import_module("torch")  # the noise needs it. Here its import is no part of any stage's time or memory.
        may_keep = not once and session.scheduler.observer is None  # a trace shows what one request needs
        with timings.of("load"):
            self.runner.arrange(self._parts(job), job.adapt, self.family.memory_advice, may_keep)
        self._job = job

    def _parts(self, job: Job) -> Sequence[Part]:
        """Give the job's parts with its edits in their plans, and have the runner carry those out."""
        self.runner.editor = None
        parts = self.family.parts(job)
        if not (job.request.edit or job.keep):
            return parts
        from jiuzhang_cli.multimodal.editing import Loop, PictureEditor

        loop = Loop(job.sampler.plan, len(job.sampler.timesteps), len(job.settings.branch_prompts))
        self.runner.editor = PictureEditor(parts, job.request.edit, job.keep, loop)
        return self.runner.editor.parts

    def pixels(self, seed: int, on_step: Callable[[], None], watcher: Watcher | None = None) -> np.ndarray:
        """Draw one picture of the loaded job, as bytes shaped [height, width, channels]."""
        job = self._job
        runner = self.runner
        assert job is not None
        self._refuse_while_denoising()
        if runner.editor:
            runner.editor.begin_picture()
        noise = Noise(seed, job.latent_shape, runner.session.dry)
        start = self._start(job, noise)
        if self._denoiser is None:
            self._denoiser = self.family.condition(runner, job)
        self._is_denoising = True
        try:
            with runner.phase("denoise"):
                latents = denoise(runner, self._denoiser, job.sampler, job.settings, start, noise, on_step, watcher)
        finally:
            self._is_denoising = False
        pixels = self.decoded(latents)
        if runner.editor:
            runner.editor.end_picture()
        return pixels

    def _start(self, job: Job, noise: Noise) -> Start:
        draw_noise = partial(self.family.first_latents, self.runner, job, noise)
        if job.canvas is None:
            return Start(draw_noise() * job.sampler.first_noise_scale)
        with self.runner.phase("vae_encode"):
            return job.canvas.begin(self.runner, job.sampler, noise, draw_noise)

    def decoded(self, latents: Buffer) -> np.ndarray:
        """Give the pixels of some latents of the loaded job."""
        assert self._job is not None
        with self.runner.phase("vae"):
            image = self.family.decode(self.runner, self._job, latents)
            check_finite(image, "VAE")
            return to_bytes(image)

    def _refuse_while_denoising(self) -> None:
        if self._is_denoising:
            raise UsageError("`on_step` cannot start other work on the model that is drawing. Do that afterwards.")

    def forget_job(self) -> None:
        self._refuse_while_denoising()
        self._job = None
        self._denoiser = None

    def release(self) -> None:
        self.forget_job()
        self.runner.release()


def _is_same_work(job: Job, other: Job) -> bool:
    if job.keep or other.keep:
        return job is other
    return job is other or (job.request == other.request and job.adapt == other.adapt and job.seed == other.seed)
