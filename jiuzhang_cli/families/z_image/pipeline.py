"""A Z-Image checkpoint: Qwen3 encodes the prompt, a transformer denoises, and a KL autoencoder decodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, TRANSFORMER, VAE
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.z_image.files import FILES
from jiuzhang_cli.families.z_image.plans import PATCH, TextEncoder, Transformer, padded
from jiuzhang_cli.images.attachments import FILE_OPTIONS, OwnFiles
from jiuzhang_cli.images.canvas import INIT_OPTIONS, Canvas, chosen_size
from jiuzhang_cli.images.chat_prompts import prompt_tokenizer
from jiuzhang_cli.images.denoising import Branch, BranchesInTurn, Denoiser
from jiuzhang_cli.images.family import Job, check_components, component_class
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.flow import FLOW_RULES, even_sigmas, flow_sampler, flow_sigmas
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, negative_prompt, refuse_all_samplers_but_euler
from jiuzhang_cli.models.autoencoder import Vae
from jiuzhang_cli.models.picture_layers import Grid
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite

MOST_PROMPT_TOKENS = 512
# A checkpoint does not say whether it is distilled, so every one gets the defaults of Turbo.
DEFAULT_SIDE = 1024
DEFAULT_STEPS = 8
DEFAULT_GUIDANCE = 1.0


class Prompt(NamedTuple):
    """One guidance branch's tokens, and the plans for their padded length."""

    ids: list[int]
    encoder_plan: Plan
    prefix_plan: Plan
    step_plan: Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class ZImageJob(Job):
    prompts: Sequence[Prompt]
    grid: Grid
    decode_plan: Plan


class ZImage:
    accepts: ClassVar[frozenset[str]] = FILE_OPTIONS.union(
        INIT_OPTIONS, {"prompt", "size", "steps", "guidance", "negative", "sampler"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, TRANSFORMER, VAE)
    occasional_files: ClassVar[Sequence[str]] = ()
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", sampler="euler")
    memory_advice: ClassVar[str] = "Choose a smaller `size`."

    def __init__(self, source: Source) -> None:
        self.source = source
        index = source.config("model_index.json")
        check_components(
            index,
            transformer=("ZImageTransformer2DModel",),
            vae=("AutoencoderKL",),
            text_encoder=("Qwen3Model", "Qwen3ForCausalLM"),
        )
        self.encoder = TextEncoder.read(source.config("text_encoder/config.json"))
        self.transformer = Transformer.read(source.config("transformer/config.json"))
        self.vae = Vae.read_shifted(source.config("vae/config.json"))
        transformer = self.transformer
        if self.encoder.decoder.width != transformer.feature_width or self.vae.channels != transformer.channels:
            raise ModelError(f"{source.name}: the transformer's widths do not fit its text encoder and VAE.")
        self.scheduler = SchedulerConfig(source, component_class(index, "scheduler"), FLOW_RULES)
        self.tokenizer = prompt_tokenizer(source, self.encoder.decoder.vocabulary, MOST_PROMPT_TOKENS, thinks=True)
        self._plans = PlanCache()
        self._files = OwnFiles(FILES)

    def job(self, request: ImageRequest) -> ZImageJob:
        settings = self._settings(request)
        width, height = (side // self.vae.scale for side in settings.size)
        grid = (height // PATCH, width // PATCH)
        prompts = [self._prompt(text, grid) for text in settings.branch_prompts]
        sigmas = flow_sigmas(self.scheduler.config, even_sigmas(settings.steps), prod(grid))
        canvas = Canvas.of(request, settings.size, partial(self._init_plan, is_masked=request.mask is not None))
        shape = (height * width, self.vae.channels)
        return ZImageJob(
            request=request,
            settings=settings,
            sampler=flow_sampler(self._plans, "transformer", shape, len(prompts), sigmas, canvas),
            canvas=canvas,
            latent_shape=(height, width, self.vae.channels),
            adapt=self._files.loras.adapter(request.lora, _transformer_plans(prompts)),
            prompt_keys=self.tokenizer.keys(prompts[0].ids, start=padded(prod(grid))),
            missing_files=self.tokenizer.missing_files,
            prompts=prompts,
            grid=grid,
            decode_plan=self._plans.get(self.vae.decode_plan, height, width),
        )

    def parts(self, job: ZImageJob) -> Sequence[Part]:
        encoder_plans = [prompt.encoder_plan for prompt in job.prompts]
        parts = [
            Part(TEXT_ENCODER, encoder_plans, self.encoder.unread, rename=_in_causal_model),
            Part(TRANSFORMER, [*_transformer_plans(job.prompts), job.sampler.plan], Transformer.unread),
            Part(VAE, [job.decode_plan], ()).with_optional(job.init_plans, Vae.encoder_weights),
        ]
        return self._files.placed(job.request, parts)

    def attention_layout(self, job: ZImageJob) -> Layout:
        """Lay out the main blocks' sequence. No padding is masked, so that is text under another name."""
        picture = Segment(0, prod(job.grid), 0)
        text = Segment(padded(picture.end), padded(picture.end) + len(job.prompts[0].ids))
        names = {segment.end: "filler" for segment in (picture, text) if segment.end < padded(segment.end)}
        return Layout.joint(filled([picture, text], padded(text.end)), 0, names)

    def first_latents(self, runner: Runner, job: ZImageJob, noise: Noise) -> np.ndarray:
        return noise.draw().reshape(1, -1, self.vae.channels)

    def condition(self, runner: Runner, job: ZImageJob) -> Denoiser:
        with runner.phase("text_encoder"):
            features = [_encoded(runner, prompt) for prompt in job.prompts]
        with runner.phase("prefix"):
            branches = [_branch(runner, *pair, job.grid) for pair in zip(job.prompts, features, strict=True)]
        return BranchesInTurn(runner, branches)

    def decode(self, runner: Runner, job: ZImageJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents.view(Spec((1, *job.latent_shape))))["image"]

    def _init_plan(self, height: int, width: int, is_masked: bool) -> Plan:
        return self._plans.get(self.vae.encode_plan, height, width, is_masked)

    def _settings(self, request: ImageRequest) -> Settings:
        refuse_all_samplers_but_euler(request, self.source.name)
        guidance = DEFAULT_GUIDANCE if request.guidance is None else request.guidance
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=chosen_size(request, PATCH * self.vae.scale, (DEFAULT_SIDE, DEFAULT_SIDE)),
            steps=request.steps or DEFAULT_STEPS,
            guidance=guidance,
            sampler=request.sampler or self.scheduler.default_sampler(),
        )

    def _prompt(self, text: str, grid: Grid) -> Prompt:
        ids = self.tokenizer.ids(text)
        tokens = padded(len(ids))
        return Prompt(
            ids=ids,
            encoder_plan=self._plans.get(self.encoder.plan, tokens),
            prefix_plan=self._plans.get(self.transformer.prefix_plan, tokens),
            step_plan=self._plans.get(self.transformer.step_plan, tokens, grid),
        )


def _transformer_plans(prompts: Sequence[Prompt]) -> list[Plan]:
    return [prompt.prefix_plan for prompt in prompts] + [prompt.step_plan for prompt in prompts]


def _in_causal_model(name: str) -> str:
    """Add the prefix that an encoder lacks if it was saved without its head."""
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def _encoded(runner: Runner, prompt: Prompt) -> Buffer:
    ids = np.array([prompt.ids], np.int64)
    positions = np.arange(ids.size, dtype=np.int64).reshape(1, -1, 1)
    features = runner.copy(runner.run(prompt.encoder_plan, ids=ids, positions=positions)["features"])
    check_finite(features, "text encoder")
    return features


def _branch(runner: Runner, prompt: Prompt, features: Buffer, grid: Grid) -> Branch:
    """Refine a prompt's features, and give them with its denoising step."""
    text_tokens = padded(len(prompt.ids))
    positions = _positions(grid, text_tokens)
    refined = runner.results(prompt.prefix_plan, features=features, positions=positions[:, -text_tokens:])
    return prompt.step_plan, {**refined, "positions": runner.copy(positions)}


def _positions(grid: Grid, text_tokens: int) -> np.ndarray:
    """Place each token of the sequence, as [1, tokens, axes].

    On the first axis the padded prompt counts from 1, and the picture comes after it. The picture's padding is at 0.
    """
    rows, columns = grid
    places = list(product([text_tokens + 1], range(rows), range(columns)))
    places += [(0, 0, 0)] * (padded(len(places)) - len(places))
    places += [(1 + index, 0, 0) for index in range(text_tokens)]
    return np.array([places], np.int64)
