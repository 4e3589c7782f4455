"""A Stable Diffusion or SDXL checkpoint: CLIP encodes the prompt, a UNet denoises, and a VAE decodes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from jiuzhang_cli.checkpoints.formats.spellings import current_vae_name, vae_tensors
from jiuzhang_cli.checkpoints.lora.merging import LoraCache
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.single_file import PartFiles
from jiuzhang_cli.checkpoints.sources.source import Source, public_name
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, TEXT_ENCODER_2, UNET, VAE
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.stable_diffusion.clip import Clip
from jiuzhang_cli.families.stable_diffusion.control_files import ControlFiles, find_controlnet, fitting_network
from jiuzhang_cli.families.stable_diffusion.controlnet import ControlNet
from jiuzhang_cli.families.stable_diffusion.job import (
    Control,
    InpaintingCanvas,
    StableDiffusionJob,
    UnetCanvas,
    UnetDenoiser,
)
from jiuzhang_cli.families.stable_diffusion.prompts import PromptWork, TextEncoder
from jiuzhang_cli.families.stable_diffusion.settings import Defaults, SettingsChooser, skipped_steps
from jiuzhang_cli.families.stable_diffusion.spellings import lora_parts
from jiuzhang_cli.families.stable_diffusion.unet import Unet
from jiuzhang_cli.images.canvas import Canvas
from jiuzhang_cli.images.family import PromptKeys, check_components, component_class
from jiuzhang_cli.images.prompt_syntax import is_weighted
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.diffusion_config import DIFFUSION_RULES, read_schedule
from jiuzhang_cli.images.schedules.diffusion_samplers import SAMPLERS, DiffusionSampler
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.models.autoencoder import Vae
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.samplers import linear_step_plan
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.pixels import control_picture
from jiuzhang_cli.multimodal.runner import PlanCache, Runner
from jiuzhang_cli.units import Size

GRID = 8
CLIP_TOKENIZERS = ("CLIPTokenizer", "CLIPTokenizerFast")

# The latents' height and width, the guidance branches, the prompt's tokens, and each text encoder's width.
StepSizes = tuple[int, int, int, int, tuple[int, ...]]


class StableDiffusion:
    accepts: ClassVar[frozenset[str]] = frozenset(
        {"prompt", "size", "steps", "guidance", "negative", "sampler", "init", "strength", "lora", "prediction_type"}
        | {"mask", "vae", "clip_skip", "spacing", "prompt_syntax", "control", "control_image", "control_weight"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, UNET, VAE)
    occasional_files: ClassVar[Sequence[str]] = ()
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", sampler="ddim", prediction_type="epsilon")
    memory_advice: ClassVar[str] = "Choose a smaller `size`."
    defaults = Defaults(steps=30, guidance=7.5, clip_skip=1)

    def __init__(self, source: Source) -> None:
        self.source = source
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
        taken = (self.unet.context_width, self.unet.pooled_width, self.unet.latent_channels)
        if given != taken:
            raise ModelError(f"{source.name}: the UNet's widths do not fit its text encoder and VAE.")
        self.scheduler = SchedulerConfig(source, component_class(index, "scheduler"), DIFFUSION_RULES)
        self.encoders = [TextEncoder(source, clip) for clip in clips]
        height, width = (side * self.vae.scale for side in self.unet.sample_size)
        self._chooser = SettingsChooser(source.name, self.scheduler, self.grid, (width, height))
        self._plans = PlanCache()
        self._loras = LoraCache(lora_parts)
        self._controls: dict[str, ControlFiles] = {}  # by name, so that held weights serve again
        self._vae_files = PartFiles(vae_tensors)

    def job(self, request: ImageRequest) -> StableDiffusionJob:
        prediction_type = self._chooser.prediction_type(request)
        settings = self._chooser.settings(request, prediction_type, self.defaults)
        if any(is_weighted(text, request.prompt_syntax) for text in request.texts):
            emphasis = "Original" if self.encoders[0].clip.norms_features else "No norm"  # in the web UI's words
            settings = replace(settings, extras={**settings.extras, "Emphasis": emphasis})
        canvas = self._canvas(request, settings.size)
        skipped = skipped_steps(canvas.strength, settings.steps) if canvas else 0
        schedule = read_schedule(self.scheduler, settings.sampler, settings.steps, skipped, request.spacing)
        schedule = replace(schedule, steps_offset=self._steps_offset(settings.sampler))
        prompts = self._prompts(request, settings)
        clip_tokenizer = self.encoders[0].tokenizer
        prompt_ids = prompts[0].ids[0].ravel().tolist()
        branches = len(settings.branch_prompts)
        width, height = (side // self.vae.scale for side in settings.size)
        latent_shape = (height, width, self.vae.channels)
        sizes = (height, width, branches, len(prompt_ids), self.prompt_widths)
        unet_plan = self._plans.get(self.unet.plan, *sizes, request.control is not None)
        carries = SAMPLERS[settings.sampler].carries
        is_masked = request.mask is not None and not self.unet.inpaints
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
            canvas=canvas,
            control=self._control(request, settings, sizes),
            unet_plan=unet_plan,
            decode_plan=self._plans.get(self.vae.decode_plan, height, width),
        )

    def parts(self, job: StableDiffusionJob) -> Sequence[Part]:
        unet = Part(UNET, [job.unet_plan, job.sampler.plan], ())
        vae = Part(VAE, [job.decode_plan], (), current_vae_name, source=self._vae_files.get(job.request.vae))
        denoiser = [job.control.part, unet] if job.control else [unet]
        return [*(work.part for work in job.prompts), *denoiser, vae.with_optional(job.init_plans, Vae.encoder_weights)]

    def attention_layout(self, job: StableDiffusionJob) -> None:
        return None

    def first_latents(self, runner: Runner, job: StableDiffusionJob, noise: Noise) -> np.ndarray:
        return noise.draw()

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
        """Return the offset that diffusers' pipeline forces, whatever the scheduler's file says."""
        return 1

    def _encoded_prompts(self, request: ImageRequest, settings: Settings) -> list[str]:
        return settings.branch_prompts

    def _prompts(self, request: ImageRequest, settings: Settings) -> list[PromptWork]:
        """Tokenise the prompts for each encoder, all into the same number of chunks."""
        texts = self._encoded_prompts(request, settings)
        chunked = {
            encoder: [encoder.chunks(text, request.prompt_syntax) for text in texts] for encoder in self.encoders
        }
        count = max(len(chunks) for prompts in chunked.values() for chunks in prompts)
        clip_skip = request.clip_skip or self.defaults.clip_skip
        return [encoder.work(prompts, count, clip_skip) for encoder, prompts in chunked.items()]

    def _control(self, request: ImageRequest, settings: Settings, sizes: StepSizes) -> Control | None:
        if request.control is None or request.control_picture is None:
            return None
        name = request.control
        if name not in self._controls:
            self._controls[name] = find_controlnet(name, self.unet, self.source.variant, self.source.note)
        files = self._controls[name]
        network = fitting_network(files, self.unet, self.vae.scale, self.source.name)
        width, height = settings.size
        plans = [self._plans.get(ControlNet.plan, network, *sizes)]
        plans.append(self._plans.get(ControlNet.hint_plan, network, height, width))
        picture = control_picture(request.control_picture, settings.size)
        weights = network.branch_weights(request.control_scale, len(settings.branch_prompts))
        return Control(files.part(plans), picture, network.takes_bgr, weights)

    def _canvas(self, request: ImageRequest, size: Size) -> Canvas | None:
        if request.init is None and not self.unet.inpaints:
            return None
        width, height = size
        kind = InpaintingCanvas if self.unet.inpaints else UnetCanvas
        gives_clean = self.unet.inpaints or request.mask is not None
        return kind(request, self._plans.get(self.vae.encode_plan, height, width, gives_clean))


# Nothing in its configs says that it was distilled, so it is known by the name of its repository or folder.
TURBO_NAME = "sdxl-turbo"
TURBO_DEFAULTS = Defaults(steps=4, guidance=1.0, clip_skip=2)


class StableDiffusionXl(StableDiffusion):
    """Stable Diffusion with a second text encoder, and a UNet that is told the picture's size."""

    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, TEXT_ENCODER_2, UNET, VAE)
    defaults = Defaults(steps=30, guidance=5.0, clip_skip=2)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if Path(public_name(source.name)).name == TURBO_NAME:
            self.defaults = TURBO_DEFAULTS
        index = source.config("model_index.json")
        self._has_zeros_for_no_negative = index.get("force_zeros_for_empty_prompt", bool, True)

    def _read_clips(self, source: Source, index: Config) -> list[Clip]:
        if index.get("requires_aesthetics_score", bool, False) or component_class(index, "text_encoder") is None:
            raise ModelError(f"{source.name} is an SDXL refiner, which is not supported. Use a base model.")
        check_components(index, text_encoder_2=("CLIPTextModelWithProjection",), tokenizer_2=CLIP_TOKENIZERS)
        first = Clip.read(source.config("text_encoder/config.json"), norms_features=False)
        second = Clip.read(source.config("text_encoder_2/config.json"), norms_features=False, is_second=True)
        return [first, second]

    def _steps_offset(self, sampler: str) -> int:
        """Read the offset from the scheduler's config, which diffusers' SDXL pipeline leaves as it is."""
        config = self.scheduler.config
        if sampler.startswith(("ddim", "lcm")):
            config.insist(clip_sample=False)
        offset = config.get("steps_offset", int, 0)
        if offset < 0:
            raise config.unsupported("steps_offset")
        return offset

    def _encoded_prompts(self, request: ImageRequest, settings: Settings) -> list[str]:
        if request.negative is None and self._has_zeros_for_no_negative:
            return [settings.prompt]
        return settings.branch_prompts
