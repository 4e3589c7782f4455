"""A Stable Diffusion checkpoint: CLIP encodes the prompt, a UNet denoises, and a VAE decodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.formats.original_layout import vae_tensors
from jiuzhang_cli.checkpoints.formats.spellings import current_vae_name
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.part_file import PartFiles
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, UNET, VAE
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.images.families.components import check_components, component_class
from jiuzhang_cli.images.families.stable_diffusion.canvas import Canvas
from jiuzhang_cli.images.families.stable_diffusion.prompts import PromptWork, TextEncoder
from jiuzhang_cli.images.family import Job, PromptKeys
from jiuzhang_cli.images.inpainting import Mask
from jiuzhang_cli.images.lora_cache import LoraCache
from jiuzhang_cli.images.noise import Noise
from jiuzhang_cli.images.plan_cache import PlanCache
from jiuzhang_cli.images.request import ImageRequest, Size
from jiuzhang_cli.images.runner import Runner
from jiuzhang_cli.images.schedules.diffusion_config import DIFFUSION_RULES, choose_sampler, read_schedule
from jiuzhang_cli.images.schedules.diffusion_samplers import PREDICTIONS, SAMPLERS, DiffusionSampler
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, check_grid, exact_text, negative_prompt
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.samplers import linear_step_plan
from jiuzhang_cli.models.stable_diffusion.clip import Clip
from jiuzhang_cli.models.stable_diffusion.unet import Unet
from jiuzhang_cli.models.stable_diffusion.vae import Vae
from jiuzhang_cli.units import LARGEST_SIDE

GRID = 8
CLIP_TOKENIZERS = ("CLIPTokenizer", "CLIPTokenizerFast")
DEFAULT_STRENGTH = 0.8
# A single file does not record its size. SD 2's v-prediction models were trained at this one.
SD2_V_SIZE = (768, 768)


class Defaults(NamedTuple):
    steps: int
    guidance: float
    clip_skip: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StableDiffusionJob(Job):
    sampler: DiffusionSampler
    prompts: Sequence[PromptWork]  # one for each text encoder
    canvas: Canvas | None
    unet_plan: Plan
    decode_plan: Plan


class UnetDenoiser:
    def __init__(self, runner: Runner, job: StableDiffusionJob, conditions: Mapping[str, Array]) -> None:
        self.runner = runner
        self.job = job
        self.conditions = conditions

    def predict(self, latents: Array, timestep: float) -> Buffer:
        time = np.full((1, 1, 1, 1), timestep, np.float32)
        masking = self.job.canvas.unet_inputs if self.job.canvas else {}
        return self.runner.run(self.job.unet_plan, latents=latents, time=time, **self.conditions, **masking)[
            "prediction"
        ]


class StableDiffusion:
    title: ClassVar[str] = "Stable Diffusion 1.x and 2.x"
    alias: ClassVar[str] = "sd15"
    kinds: ClassVar[Sequence[str]] = (
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
    )
    accepts: ClassVar[frozenset[str]] = frozenset(
        {"prompt", "size", "steps", "guidance", "negative", "sampler", "init", "strength", "lora", "prediction_type"}
        | {"mask", "vae", "clip_skip", "spacing", "prompt_syntax"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, UNET, VAE)
    occasional_files: ClassVar[Sequence[str]] = ()
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", sampler="ddim", prediction_type="epsilon")
    memory_advice: ClassVar[str] = "Choose a smaller `size`."
    defaults = Defaults(steps=30, guidance=7.5, clip_skip=1)

    def __init__(self, source: Source) -> None:
        self.name = source.name
        index = source.config("model_index.json")
        check_components(
            index,
            unet=("UNet2DConditionModel",),
            vae=("AutoencoderKL",),
            text_encoder=("CLIPTextModel",),
            tokenizer=CLIP_TOKENIZERS,
        )
        clips = self._read_clips(source, index)
        self.unet = Unet.read(source.config("unet/config.json"))
        self.vae = Vae.read(source.config("vae/config.json"))
        self.grid = max(GRID, self.vae.scale)
        self.prompt_widths = tuple(clip.width for clip in clips)
        given = (sum(self.prompt_widths), clips[-1].pooled_width, self.vae.channels)
        taken = (self.unet.context_width, self.unet.added and self.unet.added.pooled_width, self.unet.latent_channels)
        if given != taken:
            raise ModelError(f"{source.name}: the UNet's widths do not fit its text encoder and VAE.")
        self.scheduler = SchedulerConfig(source, component_class(index, "scheduler"), DIFFUSION_RULES)
        self.encoders = [TextEncoder(source, clip) for clip in clips]
        self._plans = PlanCache()
        self._loras = LoraCache()
        self._vae_files = PartFiles(vae_tensors)

    def job(self, request: ImageRequest) -> StableDiffusionJob:
        prediction_type = self._prediction_type(request)
        settings = self._settings(request, prediction_type)
        schedule = read_schedule(
            self.scheduler, settings.sampler, settings.steps, _skipped_steps(request, settings), request.spacing
        )
        schedule = replace(schedule, steps_offset=self._steps_offset(settings.sampler))
        prompts = self._prompts(request, settings)
        clip_tokenizer = self.encoders[0].tokenizer
        prompt_ids = prompts[0].ids[0].ravel().tolist()
        branches = len(settings.branch_prompts)
        mask = Mask.of(request)
        drawn_size = _size_on_grid(settings.size, self.grid)
        width, height = (side // self.vae.scale for side in drawn_size)
        latent_shape = (height, width, self.vae.channels)
        unet_plan = self._plans.get(self.unet.plan, height, width, branches, len(prompt_ids), self.prompt_widths)
        carries = SAMPLERS[settings.sampler].carries
        is_masked = mask is not None and not self.unet.inpaints
        sampler_plan = self._plans.get(linear_step_plan, "unet", latent_shape, branches, carries, is_masked)
        return StableDiffusionJob(
            request=request,
            settings=settings,
            sampler=DiffusionSampler(sampler_plan, settings.sampler, schedule, prediction_type),
            latent_shape=latent_shape,
            adapt=self._loras.adapter(request.lora, [unet_plan, *(plan for work in prompts for plan in work.plans)]),
            facts={"alpha_bars": schedule.training_timesteps},
            prompt_keys=PromptKeys(clip_tokenizer.tokenizer, dict(enumerate(prompt_ids))) if clip_tokenizer else None,
            missing_files=[file for encoder in self.encoders for file in encoder.missing_files],
            prompts=prompts,
            finish=partial(mask.applied, size=settings.size) if mask else None,
            canvas=self._canvas(request, mask, drawn_size),
            unet_plan=unet_plan,
            decode_plan=self._plans.get(self.vae.decode_plan, height, width),
        )

    def parts(self, job: StableDiffusionJob) -> Sequence[Part]:
        unet = Part(UNET, [job.unet_plan, job.sampler.plan], ())
        vae = Part(VAE, [job.decode_plan], (), current_vae_name, source=self._vae_files.get(job.request.vae))
        encode_plans = [job.canvas.plan] if job.canvas else []
        return [*(work.part for work in job.prompts), unet, vae.with_optional(encode_plans, Vae.encoder_weights)]

    def attention_layout(self, job: StableDiffusionJob) -> None:
        return None

    def first_latents(self, runner: Runner, job: StableDiffusionJob, noise: Noise) -> Array:
        if job.canvas is None:
            scaled: np.ndarray = noise.draw() * job.sampler.first_noise_scale
            return scaled
        with runner.phase("vae_encode"):
            return job.canvas.begin(runner, job.sampler, noise)

    def condition(self, runner: Runner, job: StableDiffusionJob) -> UnetDenoiser:
        branches = len(job.settings.branch_prompts)
        conditions: dict[str, Array] = {}
        with runner.phase("text_encoder"):
            for work in job.prompts:
                conditions |= work.run(runner, branches)
        if self.unet.added:
            height, width = (side * self.vae.scale for side in job.latent_shape[:2])
            uncropped = np.array([height, width, 0, 0, height, width], np.float32)
            conditions["sizes"] = np.tile(uncropped[:, None], (branches, 1, 1))
        return UnetDenoiser(runner, job, conditions)

    def decode(self, runner: Runner, job: StableDiffusionJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents)["image"]

    def _read_clips(self, source: Source, index: Config) -> list[Clip]:
        return [Clip.read(source.config("text_encoder/config.json"))]

    def _steps_offset(self, sampler: str) -> int:
        """diffusers' Stable Diffusion pipeline forces this, whatever the scheduler's file says."""
        return 1

    def _encoded_prompts(self, request: ImageRequest, settings: Settings) -> list[str]:
        return settings.branch_prompts

    def _prompts(self, request: ImageRequest, settings: Settings) -> list[PromptWork]:
        """Every prompt gets the same number of chunks from every encoder."""
        texts = self._encoded_prompts(request, settings)
        chunked = {
            encoder: [encoder.chunks(text, request.prompt_syntax) for text in texts] for encoder in self.encoders
        }
        count = max(len(chunks) for prompts in chunked.values() for chunks in prompts)
        clip_skip = request.clip_skip or self.defaults.clip_skip
        return [encoder.work(prompts, count, clip_skip) for encoder, prompts in chunked.items()]

    def _prediction_type(self, request: ImageRequest) -> str:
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

    def _settings(self, request: ImageRequest, prediction_type: str) -> Settings:
        guidance = self.defaults.guidance if request.guidance is None else request.guidance
        extras = {}
        if request.init is not None:
            extras["Denoising strength"] = exact_text(_strength(request))
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=self._size(request, prediction_type),
            steps=request.steps or self.defaults.steps,
            guidance=guidance,
            sampler=choose_sampler(self.scheduler, request.sampler),
            extras=extras,
        )

    def _size(self, request: ImageRequest, prediction_type: str) -> Size:
        """An inpainted picture may keep a size that is off the grid, since only what is redrawn has to be scaled."""
        init = request.init_picture
        if init is not None and request.mask is not None and request.given_size in (None, init.size):
            _size_on_grid(init.size, self.grid)
            return init.size
        if init is not None and request.given_size is None:
            return _size_on_grid(init.size, self.grid)
        size = request.given_size or self._trained_size(prediction_type)
        check_grid(size, self.grid)
        return size

    def _trained_size(self, prediction_type: str) -> Size:
        if self.scheduler.config.get("sd2_single_file", bool, False) and prediction_type == "v_prediction":
            return SD2_V_SIZE
        height, width = self.unet.sample_size
        return width * self.vae.scale, height * self.vae.scale

    def _canvas(self, request: ImageRequest, mask: Mask | None, size: Size) -> Canvas | None:
        if request.init is None and not self.unet.inpaints:
            return None
        width, height = size
        plan = self._plans.get(self.vae.encode_plan, height, width)
        return Canvas(plan, request.init_picture, mask, _strength(request), self.unet.inpaints)


def _strength(request: ImageRequest) -> float:
    """The share of the steps that run."""
    is_variation = request.init is not None and request.mask is None
    return request.strength or (DEFAULT_STRENGTH if is_variation else 1.0)


def _skipped_steps(request: ImageRequest, settings: Settings) -> int:
    strength = _strength(request)
    taken = int(settings.steps * strength)
    if not taken:
        raise UsageError(
            f"`strength={strength:g}` leaves none of the {settings.steps} steps to run. Raise one of them."
        )
    return settings.steps - taken


def _size_on_grid(size: Size, grid: int) -> Size:
    width, height = size
    if min(width, height) < grid or max(width, height) > LARGEST_SIDE:
        raise UsageError(
            f"The `init` picture is {width}x{height}. Give a `size` with sides from {grid} to {LARGEST_SIDE}."
        )
    return width // grid * grid, height // grid * grid
