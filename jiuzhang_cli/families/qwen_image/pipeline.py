"""A Qwen-Image checkpoint: Qwen3-VL encodes the prompt and references, a transformer denoises, and a VAE decodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import filled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.weight_files import TEXT_ENCODER, TRANSFORMER, VAE
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan, Spec
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.qwen.preprocessor import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, Preprocessor
from jiuzhang_cli.families.qwen.vision import VisionTower
from jiuzhang_cli.families.qwen_image.denoisers import CachedPrefix, WholeSequence
from jiuzhang_cli.families.qwen_image.files import FILES
from jiuzhang_cli.families.qwen_image.limits import TrainingLimits
from jiuzhang_cli.families.qwen_image.prompt import PromptTokenizer, TemplatedPrompt, TextEncoder, text_features
from jiuzhang_cli.families.qwen_image.references import GRID, References
from jiuzhang_cli.families.qwen_image.transformer import Transformer
from jiuzhang_cli.families.qwen_image.vae import SCALE, Vae
from jiuzhang_cli.images.attachments import FILE_OPTIONS, OwnFiles, check_count
from jiuzhang_cli.images.canvas import INIT_OPTIONS, Canvas, chosen_size
from jiuzhang_cli.images.denoising import Denoiser
from jiuzhang_cli.images.family import Job, check_components, component_class
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.flow import FLOW_RULES, even_sigmas, flow_sampler, flow_sigmas
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerConfig
from jiuzhang_cli.images.settings import Settings, negative_prompt, refuse_all_samplers_but_euler
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.runner import PlanCache, Runner
from jiuzhang_cli.units import Size

DEFAULT_SIDE = 1024
DEFAULT_STEPS = 40
MOST_REFERENCES = 10
# Building plans takes about as long as a small model takes to draw. So once the lengths of prompts are seen to vary,
# plans get room for a multiple of this many tokens, and one serves many prompts.
TOKEN_MULTIPLE = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class QwenImageJob(Job):
    references: References | None
    prompts: Sequence[TemplatedPrompt]  # one for each guidance branch
    encoder_plans: Sequence[Plan]  # one for each prompt
    denoiser: type[CachedPrefix] | type[WholeSequence]
    denoiser_plans: Sequence[Plan]
    decode_plan: Plan


class QwenImage:
    accepts: ClassVar[frozenset[str]] = FILE_OPTIONS.union(
        INIT_OPTIONS,
        {"prompt", "size", "steps", "guidance", "negative", "sampler", "image", "image_size", "no_prefix_cache"},
    )
    stems: ClassVar[Sequence[str]] = (TEXT_ENCODER, TRANSFORMER, VAE)
    occasional_files: ClassVar[Sequence[str]] = (f"processor/{PROCESSOR_FILE}", f"processor/{IMAGE_PROCESSOR_FILE}")
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", sampler="euler")
    memory_advice: ClassVar[str] = "Choose a smaller `size` or `image_size`, fewer references, or a smaller model."

    def __init__(self, source: Source) -> None:
        self.source = source
        index = source.config("model_index.json")
        check_components(
            index,
            transformer=("QwenImage21Transformer2DModel",),
            vae=("AutoencoderKLQwenImage21",),
            text_encoder=("Qwen3VLForConditionalGeneration",),
            processor=("Qwen3VLProcessor",),
        )
        self.encoder = TextEncoder.read(source.config("text_encoder/config.json"))
        self.transformer = Transformer.read(source.config("transformer/config.json"))
        self.vae = Vae.read(source.config("vae/config.json"))
        transformer = self.transformer
        if self.encoder.decoder.width != transformer.feature_width or self.vae.channels != transformer.channels:
            raise ModelError(f"{source.name}: the transformer's widths do not fit its text encoder and VAE.")
        self.scheduler = SchedulerConfig(source, component_class(index, "scheduler"), FLOW_RULES)
        self.stored_sigmas = index.items("sample_sigmas", float, ())
        if not all(0 < sigma <= 1 for sigma in self.stored_sigmas):
            raise index.fault("sample_sigmas must lie between 0 and 1")
        self.limits = TrainingLimits(source)
        self.tokenizer = PromptTokenizer(source, self.encoder.decoder)
        self._plans = PlanCache()
        self._first_lengths: list[int] = []  # of the first request's prompts
        self._token_multiple = 1
        self._files = OwnFiles(FILES)

    @cached_property
    def tower(self) -> VisionTower:
        """Read the vision tower's config, which only a request with references needs."""
        return VisionTower.read(self.source.config("text_encoder/config.json").part("vision_config"))

    def job(self, request: ImageRequest) -> QwenImageJob:
        references = self._references(request)
        settings = self._settings(request, references)
        grids = references.grids if references else []
        prompts = [self.tokenizer.prompt(text, grids) for text in settings.branch_prompts]
        # Only now is the prompt known to be short enough to tokenise again.
        warnings = self.limits.warnings(
            self.tokenizer.tokenizer, settings.prompt, settings.guidance, request.references
        )
        width, height = (side // SCALE for side in settings.size)
        sigmas = flow_sigmas(self.scheduler.config, self._unshifted_sigmas(request), height * width)
        canvas = Canvas.of(request, settings.size, self._init_plan)
        shape = (height * width, self.vae.channels)
        deepstack = min(len(self.tower.deepstack), self.encoder.decoder.layers) if references else 0
        denoiser = WholeSequence if request.no_prefix_cache else CachedPrefix
        prefixes = [prompt.prefix for prompt in prompts]
        multiple = self._multiple_for(prompts)
        denoiser_plans = denoiser.plans(self._plans, self.transformer, prefixes, (height, width), multiple)
        encoded = [prompt.encoded.padded_to(multiple) for prompt in prompts]
        return QwenImageJob(
            request=request,
            settings=replace(settings, warnings=warnings),
            sampler=flow_sampler(self._plans, "transformer", shape, len(prompts), sigmas, canvas),
            canvas=canvas,
            latent_shape=(height, width, self.vae.channels),
            adapt=self._files.loras.adapter(request.lora, denoiser_plans),
            missing_files=self.tokenizer.missing_files,
            prompt_keys=self.tokenizer.keys(prompts[0]),
            references=references,
            prompts=prompts,
            encoder_plans=[self._plans.get(self.encoder.plan, sequence, deepstack) for sequence in encoded],
            denoiser=denoiser,
            denoiser_plans=denoiser_plans,
            decode_plan=self._plans.get(self.vae.decode_plan, height, width),
        )

    def parts(self, job: QwenImageJob) -> Sequence[Part]:
        vision_plans = [job.references.vision_plan] if job.references else []
        encode_plans = [*job.init_plans, *(job.references.vae_plans if job.references else [])]
        parts = [
            Part(TEXT_ENCODER, job.encoder_plans, TextEncoder.unread).with_optional(vision_plans, VisionTower.weights),
            Part(TRANSFORMER, [*job.denoiser_plans, job.sampler.plan], ()),
            Part(VAE, [job.decode_plan], Vae.unread).with_optional(encode_plans, Vae.encoder_weights),
        ]
        return self._files.placed(job.request, parts)

    def attention_layout(self, job: QwenImageJob) -> Layout:
        """Describe the sequence of the prompt's branch."""
        whole = job.prompts[0].prefix.then(job.latent_shape[:2])
        return Layout.of(filled(whole.images, len(whole)), whole.images[-1].image_id)

    def first_latents(self, runner: Runner, job: QwenImageJob, noise: Noise) -> np.ndarray:
        """Draw the noise, as a token for each latent pixel."""
        return noise.draw().reshape(1, -1, self.vae.channels)

    def condition(self, runner: Runner, job: QwenImageJob) -> Denoiser:
        conditions = self._encoded_branches(runner, job)
        prefixes = [prompt.prefix for prompt in job.prompts]
        with runner.phase("prefix"):
            return job.denoiser(runner, job.denoiser_plans, prefixes, job.latent_shape[:2], conditions)

    def decode(self, runner: Runner, job: QwenImageJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents.view(Spec((1, *job.latent_shape))))["image"]

    def _init_plan(self, height: int, width: int) -> Plan:
        return self._plans.get(self.vae.encode_plan, height, width, self.limits.drawn_channels)

    def _multiple_for(self, prompts: Sequence[TemplatedPrompt]) -> int:
        """Choose the multiple of tokens that plans get room for. It stays exact until the prompts' lengths vary."""
        lengths = [len(prompt.ids) for prompt in prompts]
        self._first_lengths = self._first_lengths or lengths
        if lengths != self._first_lengths:
            self._token_multiple = TOKEN_MULTIPLE
        return self._token_multiple

    def _encoded_branches(self, runner: Runner, job: QwenImageJob) -> list[dict[str, Buffer]]:
        vision_features = []
        shared = {}
        if job.references:
            with runner.phase("vision"):
                vision_features = job.references.features(runner)
            with runner.phase("vae_encode"):
                shared["references"] = job.references.latents(runner)
        branches = []
        with runner.phase("text_encoder"):
            for prompt, plan in zip(job.prompts, job.encoder_plans, strict=True):
                features = text_features(runner, plan, prompt, vision_features, self.tokenizer.system_tokens)
                branches.append(shared | {"features": features})
        return branches

    def _references(self, request: ImageRequest) -> References | None:
        pictures = request.references
        if not pictures:
            return None
        if not self.limits.takes_references:
            raise UsageError(
                f"{self.source.name} was not trained for `image`. Use one that was, such as `model=qwen-image`."
            )
        check_count(pictures, self.limits.most_references or MOST_REFERENCES)
        only_side = self.limits.reference_side
        side = request.image_size or only_side or DEFAULT_SIDE
        if only_side and side != only_side:
            raise UsageError(f"{self.source.name} was trained only at `image_size={only_side}`. Leave that out.")
        framed = [self.limits.framed(picture) for picture in pictures]
        return References(framed, side, self.tower, self.vae, Preprocessor(self.source), self._plans)

    def _settings(self, request: ImageRequest, references: References | None) -> Settings:
        refuse_all_samplers_but_euler(request, self.source.name)
        self.limits.check_strength(request)
        guidance = 1.0 if request.guidance is None else request.guidance
        return Settings(
            prompt=request.prompt or "",
            negative=negative_prompt(request, guidance),
            size=self._size(request, references),
            steps=len(self._unshifted_sigmas(request)),
            guidance=guidance,
            sampler=request.sampler or self.scheduler.default_sampler(),
            extras={"Stored schedule": "replaced"} if self.stored_sigmas and request.steps else {},
        )

    def _size(self, request: ImageRequest, references: References | None) -> Size:
        if self.limits.only_size:
            return self.limits.checked_size(request, GRID)
        return chosen_size(request, GRID, references.pictures[-1].size if references else (DEFAULT_SIDE, DEFAULT_SIDE))

    def _unshifted_sigmas(self, request: ImageRequest) -> Sequence[float]:
        """Return the checkpoint's stored schedule, or an even one if it has none or the request names its steps."""
        if self.stored_sigmas and request.steps is None:
            return self.stored_sigmas
        return even_sigmas(request.steps or DEFAULT_STEPS)
