"""A FLUX.2 klein checkpoint: Qwen3 encodes the prompt, a VAE the references, and a transformer denoises."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np
from PIL import Image

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, TRANSFORMER, VAE
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.klein.files import FILES
from jiuzhang_cli.families.klein.sequence import attention_layout, fitted, is_kv_variant, rotary_positions, shrunk_size
from jiuzhang_cli.families.klein.text_encoder import TOKENS, TextEncoder
from jiuzhang_cli.families.klein.transformer import Transformer
from jiuzhang_cli.families.klein.vae import FoldedVae
from jiuzhang_cli.images.attachments import FILE_OPTIONS, OwnFiles, as_one_sequence, check_count, reference_latents
from jiuzhang_cli.images.canvas import INIT_OPTIONS, Canvas, chosen_size, leading_size, size_on_grid
from jiuzhang_cli.images.chat_prompts import prompt_tokenizer
from jiuzhang_cli.images.denoising import BranchesInTurn, Denoiser
from jiuzhang_cli.images.family import Job, check_components, component_class
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.flow import FLOW_RULES, even_sigmas, flow_sampler, flow_sigmas
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, negative_prompt, refuse_all_samplers_but_euler
from jiuzhang_cli.models.autoencoder import Vae
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite
from jiuzhang_cli.units import Size

DEFAULT_SIDE = 1024
DISTILLED_STEPS = 4
BASE_STEPS = 50
BASE_GUIDANCE = 4.0
MOST_REFERENCES = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class KleinJob(Job):
    prompts: Sequence[list[int]]  # one for each guidance branch
    encoder_plans: Sequence[Plan]  # one for each prompt
    references: Sequence[Image.Image]
    grids: Sequence[Grid]  # one for each reference, after that of a picture to inpaint
    encode_plans: Sequence[Plan]  # one for each reference
    denoise_plan: Plan
    decode_plan: Plan


class Klein:
    accepts: ClassVar[frozenset[str]] = FILE_OPTIONS.union(
        INIT_OPTIONS, {"prompt", "size", "steps", "guidance", "negative", "sampler", "image", "image_size"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, TRANSFORMER, VAE)
    occasional_files: ClassVar[Sequence[str]] = ()
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", sampler="euler")
    memory_advice: ClassVar[str] = "Choose a smaller `size` or `image_size`, or fewer references."

    def __init__(self, source: Source) -> None:
        self.source = source
        index = source.config("model_index.json")
        check_components(
            index,
            transformer=("Flux2Transformer2DModel",),
            vae=("AutoencoderKLFlux2",),
            text_encoder=("Qwen3ForCausalLM",),
        )
        self.is_distilled = index.get("is_distilled", bool, False)
        self.encoder = TextEncoder.read(source.config("text_encoder/config.json"))
        self.transformer = Transformer.read(source.config("transformer/config.json"))
        self.vae = FoldedVae.read(source.config("vae/config.json"))
        transformer = self.transformer
        if self.encoder.feature_width != transformer.feature_width or self.vae.channels != transformer.channels:
            raise ModelError(f"{source.name}: the transformer's widths do not fit its text encoder and VAE.")
        self.scheduler = SchedulerConfig(source, component_class(index, "scheduler"), FLOW_RULES)
        self.tokenizer = prompt_tokenizer(source, self.encoder.decoder.vocabulary, TOKENS, thinks=False)
        self._plans = PlanCache()
        self._files = OwnFiles(FILES)

    def job(self, request: ImageRequest) -> KleinJob:
        check_count(request.references, MOST_REFERENCES)
        if (request.references or request.mask is not None) and is_kv_variant(self.source):
            raise ModelError(
                f"{self.source.name} is klein's KV variant, whose way of reading an `image` or a `mask` "
                "is not supported. Edit with the plain klein 9B."
            )
        vae = self.vae.with_widths_of(self._files.vae_shapes(request))
        scale = vae.scale
        references = [fitted(picture, request.image_size or DEFAULT_SIDE, scale) for picture in request.references]
        settings = self._settings(request, references)
        canvas = Canvas.of(request, settings.size, lambda *sides: self._plans.get(FoldedVae.encode_plan, vae, *sides))
        grids = [(picture.height // scale, picture.width // scale) for picture in references]
        prompts = [self.tokenizer.ids(text) for text in settings.branch_prompts]
        width, height = (side // scale for side in settings.size)
        tokens = height * width
        if request.mask is not None:  # as in diffusers, the picture to inpaint is also the first reference
            grids.insert(0, (height, width))
        sigmas = flow_sigmas(
            self.scheduler.config, even_sigmas(settings.steps), tokens, fitted_mu(tokens, settings.steps)
        )
        denoise_plan = self._plans.get(self.transformer.plan, TOKENS, tokens, sum(map(prod, grids)))
        return KleinJob(
            request=request,
            settings=settings,
            sampler=flow_sampler(self._plans, "transformer", (tokens, vae.channels), len(prompts), sigmas, canvas),
            canvas=canvas,
            latent_shape=(height, width, self.vae.channels),
            adapt=self._files.loras.adapter(request.lora, [denoise_plan]),
            prompt_keys=self.tokenizer.keys(prompts[0]),
            missing_files=self.tokenizer.missing_files,
            prompts=prompts,
            encoder_plans=[self._plans.get(self.encoder.plan, len(ids)) for ids in prompts],
            references=references,
            grids=grids,
            encode_plans=[self._plans.get(FoldedVae.encode_plan, vae, each.height, each.width) for each in references],
            denoise_plan=denoise_plan,
            decode_plan=self._plans.get(FoldedVae.decode_plan, vae, height, width),
        )

    def parts(self, job: KleinJob) -> Sequence[Part]:
        encode_plans = [*job.init_plans, *job.encode_plans]
        parts = [
            Part(TEXT_ENCODER, job.encoder_plans, self.encoder.unread),
            Part(TRANSFORMER, [job.denoise_plan, job.sampler.plan], Transformer.unread),
            Part(VAE, [job.decode_plan], FoldedVae.unread).with_optional(encode_plans, Vae.encoder_weights),
        ]
        return self._files.placed(job.request, parts)

    def attention_layout(self, job: KleinJob) -> Layout:
        return attention_layout(len(job.prompts[0]), job.latent_shape[:2], job.grids)

    def first_latents(self, runner: Runner, job: KleinJob, noise: Noise) -> np.ndarray:
        return noise.draw().reshape(1, -1, self.vae.channels)

    def condition(self, runner: Runner, job: KleinJob) -> Denoiser:
        shared = {"positions": runner.copy(rotary_positions(job.latent_shape[:2], job.grids))}
        pictures = [runner.copy(job.canvas.original)] if job.canvas and job.canvas.mask else []
        if job.references:
            with runner.phase("vae_encode"):
                pictures.append(reference_latents(runner, job.references, job.encode_plans))
        if pictures:
            shared["references"] = as_one_sequence(runner, pictures)
        branches = []
        positions = np.arange(TOKENS, dtype=np.int64).reshape(1, TOKENS, 1)
        with runner.phase("text_encoder"):
            for ids, plan in zip(job.prompts, job.encoder_plans, strict=True):
                padded = np.array([ids + [self.tokenizer.padding] * (TOKENS - len(ids))], np.int64)
                encoded = runner.results(plan, ids=padded, positions=positions)
                check_finite(encoded["features"], "text encoder")
                branches.append((job.denoise_plan, shared | encoded))
        return BranchesInTurn(runner, branches)

    def decode(self, runner: Runner, job: KleinJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents.view(Spec((1, *job.latent_shape))))["image"]

    def _settings(self, request: ImageRequest, references: Sequence[Image.Image]) -> Settings:
        refuse_all_samplers_but_euler(request, self.source.name)
        guidance = self._guidance(request)
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=self._size(request, references),
            steps=request.steps or (DISTILLED_STEPS if self.is_distilled else BASE_STEPS),
            guidance=guidance,
            sampler=request.sampler or self.scheduler.default_sampler(),
        )

    def _size(self, request: ImageRequest, references: Sequence[Image.Image]) -> Size:
        if leading := leading_size(request):
            return size_on_grid(shrunk_size(leading, DEFAULT_SIDE), self.vae.scale)
        return chosen_size(request, self.vae.scale, references[-1].size if references else (DEFAULT_SIDE, DEFAULT_SIDE))

    def _guidance(self, request: ImageRequest) -> float:
        if not self.is_distilled:
            return BASE_GUIDANCE if request.guidance is None else request.guidance
        if request.negative is not None or request.guidance not in (None, 1):
            name = "guidance" if request.negative is None else "negative"
            raise UsageError(f"`{name}` cannot take effect: {self.source.name} is distilled, not a base model.")
        return 1.0


def fitted_mu(tokens: int, steps: int) -> float:
    """Compute the logarithm of the shift, from the publisher's two lines in the token count."""
    at_10_steps = 8.73809524e-05 * tokens + 1.89833333
    at_200_steps = 0.00016927 * tokens + 0.45666666
    if tokens > 4300:
        return at_200_steps
    return at_10_steps + (at_200_steps - at_10_steps) * (steps - 10) / 190
