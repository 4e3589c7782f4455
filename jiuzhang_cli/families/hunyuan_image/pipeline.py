"""A HunyuanImage checkpoint: its decoder may reason in text, then denoises, and a VAE decodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.families.hunyuan_image import backbone
from jiuzhang_cli.families.hunyuan_image.backbone import Backbone
from jiuzhang_cli.families.hunyuan_image.denoiser import CachedPrefix
from jiuzhang_cli.families.hunyuan_image.jobs import HunyuanImageJob, JobBuilder
from jiuzhang_cli.families.hunyuan_image.template import SYSTEM_FILE, Template
from jiuzhang_cli.families.hunyuan_image.vae import Vae
from jiuzhang_cli.images.canvas import INIT_OPTIONS
from jiuzhang_cli.images.denoising import Denoiser
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.multimodal.noise import Noise, rounded_to_bfloat16
from jiuzhang_cli.multimodal.runner import Runner


class HunyuanImage:
    accepts: ClassVar[frozenset[str]] = INIT_OPTIONS.union(
        {"prompt", "size", "size=auto", "steps", "guidance", "sampler", "image", "system", "reason", "temperature"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT,)
    occasional_files: ClassVar[Sequence[str]] = (SYSTEM_FILE,)
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", system="", reason="none")
    memory_advice: ClassVar[str] = "Give fewer references, or `reason=none`."

    def __init__(self, source: Source) -> None:
        config = source.config("config.json")
        self.backbone = Backbone.read(config)
        self.vae = Vae.read(config)
        tokenizer = load_tokenizer(source) if has_tokenizer(source) else None
        self.template = Template(source, config, self.backbone, tokenizer)
        self._jobs = JobBuilder(config, self.template, self.vae)

    def job(self, request: ImageRequest) -> HunyuanImageJob:
        return self._jobs.largest(request)

    def parts(self, job: HunyuanImageJob) -> Sequence[Part]:
        groups = [backbone.LAYERS, backbone.LATENTS_IN, backbone.LATENTS_OUT]
        if len(self.backbone.leading_tokens) > 1:
            groups.append(backbone.DISTILLED)
        plans = [job.branches.prefix_plan, job.branches.step_plan, job.sampler.plan]
        decoder = Part(TEXT, plans, backbone.all_but(*groups))
        encode_plans = [*job.init_plans, *(job.references.vae_part.plans if job.references else [])]
        unread = backbone.all_but(backbone.VAE_ENCODER, backbone.VAE_DECODER)
        vae = Part(TEXT, [job.decode_plan], unread).with_optional(encode_plans, backbone.VAE_ENCODER)
        return [job.references.vision_part, decoder, vae] if job.references else [decoder, vae]

    def attention_layout(self, job: HunyuanImageJob) -> Layout:
        """Describe the sequence.

        Each token that stands for a number is named, as it lies outside its picture's block.
        """
        *references, target = job.sequence.blocks
        names = {block.start - 1: "timestep" for block in references}
        names |= dict(enumerate(self.backbone.leading_tokens, len(job.branches.prefixes[0])))
        segments = sorted([*job.sequence.blocks, *(Segment(index, index + 1) for index in names)])
        return replace(Layout.of(filled(segments, len(job.sequence)), target.image_id), names=names)

    def first_latents(self, runner: Runner, job: HunyuanImageJob, noise: Noise) -> np.ndarray:
        """Draw the noise as the publisher's code does: after each reference's posterior, and in bfloat16."""
        for shape in job.references.latent_shapes if job.references else ():
            noise.draw(shape)
        return rounded_to_bfloat16(noise.draw())

    def condition(self, runner: Runner, job: HunyuanImageJob) -> Denoiser:
        return CachedPrefix(runner, job.branches, job.sampler.timesteps, job.settings.guidance)

    def decode(self, runner: Runner, job: HunyuanImageJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents)["image"]
