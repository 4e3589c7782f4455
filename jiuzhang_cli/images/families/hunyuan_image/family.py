"""A HunyuanImage checkpoint: its decoder may reason in text, then denoises, and a VAE decodes."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.attention.rule import Segment, filled
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.weight_files import TEXT
from jiuzhang_cli.engine.buffers import Array, Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.denoising import Denoiser
from jiuzhang_cli.images.families.hunyuan_image import system_prompts
from jiuzhang_cli.images.families.hunyuan_image.denoiser import Branches, CachedPrefix
from jiuzhang_cli.images.families.hunyuan_image.reasoning import BOT_TASKS, SECTIONS, Reasoning
from jiuzhang_cli.images.families.hunyuan_image.references import References
from jiuzhang_cli.images.families.hunyuan_image.sequence import TokenSequence
from jiuzhang_cli.images.families.hunyuan_image.sizes import nearest_bucket
from jiuzhang_cli.images.families.hunyuan_image.template import GENERATION_FILE, Template, latent_grid
from jiuzhang_cli.images.family import Job, PromptKeys
from jiuzhang_cli.images.noise import Noise, rounded_to_bfloat16
from jiuzhang_cli.images.plan_cache import PlanCache
from jiuzhang_cli.images.prompts import Prompt, Writer
from jiuzhang_cli.images.request import ImageRequest, Size
from jiuzhang_cli.images.runner import Runner
from jiuzhang_cli.images.schedules.flow import FlowSampler, read_shift, shifted_sigmas
from jiuzhang_cli.images.settings import Settings, refuse_all_samplers_but_euler
from jiuzhang_cli.models.hunyuan_image import tensors
from jiuzhang_cli.models.hunyuan_image.backbone import Backbone
from jiuzhang_cli.models.hunyuan_image.vae import Vae
from jiuzhang_cli.models.samplers import euler_plan

MOST_STEPS = 1000
DEFAULT_REASONING_TOKENS = 2048


class Brief(NamedTuple):
    """What is known of a request before the model has written anything."""

    request: ImageRequest
    references: References | None
    opening: TokenSequence
    reason: str
    size: Size | None  # None if the model is to choose

    @property
    def tags(self) -> Sequence[str]:
        """Of the sections of reasoning."""
        return SECTIONS[self.reason]


@dataclass(frozen=True, eq=False, kw_only=True)
class HunyuanImageJob(Job):
    references: References | None
    sequence: TokenSequence
    branches: Branches
    decode_plan: Plan


class HunyuanImage:
    title: ClassVar[str] = "HunyuanImage-3.0"
    alias: ClassVar[str] = "hunyuan-image-distil"
    kinds: ClassVar[Sequence[str]] = ("hunyuan_image_3_moe",)
    accepts: ClassVar[frozenset[str]] = frozenset(
        {"prompt", "size", "size=auto", "steps", "guidance", "sampler", "image", "system", "reason", "temperature"}
    )
    stems: ClassVar[Sequence[str]] = (TEXT,)
    occasional_files: ClassVar[Sequence[str]] = (system_prompts.FILE,)
    plainest_request: ClassVar[ImageRequest] = ImageRequest(prompt="a", system="", reason="none")
    memory_advice: ClassVar[str] = "Give fewer references, or `reason=none`."

    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = source.config("config.json")
        self.backbone = Backbone.read(self.config)
        self.vae = Vae.read(self.config)
        tokenizer = load_tokenizer(source) if has_tokenizer(source) else None
        self.template = Template(source, self.config, self.backbone, tokenizer)
        self.generation = self.template.generation
        self._needed_files = {"tokenizer.json": tokenizer is not None, GENERATION_FILE: source.has(GENERATION_FILE)}
        self._plans = PlanCache()

    def job(self, request: ImageRequest) -> HunyuanImageJob:
        """The largest that the request can become. The reasoning, the size and the references wait for a seed."""
        brief = self._brief(request)
        limit = self._reasoning_limit(brief)
        missing = [file for file, is_there in self._needed_files.items() if not is_there]
        warnings = [f"There is no {file}, so this sizing rests on an estimate." for file in missing]
        depends_on_seed = brief.references or brief.tags or not brief.size
        return replace(
            self._largest_job(brief, limit, warnings),
            for_seed=partial(self._for_seed, brief, limit) if depends_on_seed else None,
            reasoning_tokens=limit,
            missing_files=missing,
        )

    def parts(self, job: HunyuanImageJob) -> Sequence[Part]:
        groups = [tensors.LAYERS, tensors.LATENTS_IN, tensors.LATENTS_OUT]
        if len(self.backbone.leading_tokens) > 1:
            groups.append(tensors.DISTILLED)
        plans = [job.branches.prefix_plan, job.branches.step_plan, job.sampler.plan]
        decoder = Part(TEXT, plans, tensors.all_but(*groups))
        if job.references is None:
            return [decoder, Part(TEXT, [job.decode_plan], tensors.all_but(tensors.VAE_DECODER))]
        vae_plans = [*job.references.vae_part.plans, job.decode_plan]
        vae = Part(TEXT, vae_plans, tensors.all_but(tensors.VAE_ENCODER, tensors.VAE_DECODER))
        return [job.references.vision_part, decoder, vae]

    def attention_layout(self, job: HunyuanImageJob) -> Layout:
        """Each token that stands for a number is named, to show that it lies outside its picture's block."""
        *references, target = job.sequence.blocks
        names = {block.start - 1: "timestep" for block in references}
        names |= dict(enumerate(self.backbone.leading_tokens, len(job.branches.prefixes[0])))
        segments = sorted([*job.sequence.blocks, *(Segment(index, index + 1) for index in names)])
        return replace(Layout.of(filled(segments, len(job.sequence)), target.image_id), names=names)

    def first_latents(self, runner: Runner, job: HunyuanImageJob, noise: Noise) -> Array:
        """The publisher's code draws for each reference's posterior first, and draws this noise in bfloat16."""
        for shape in job.references.latent_shapes if job.references else ():
            noise.draw(shape)
        return rounded_to_bfloat16(noise.draw())

    def condition(self, runner: Runner, job: HunyuanImageJob) -> Denoiser:
        return CachedPrefix(runner, job.branches, job.sampler.timesteps, job.settings.guidance)

    def decode(self, runner: Runner, job: HunyuanImageJob, latents: Buffer) -> Buffer:
        return runner.run(job.decode_plan, latents=latents)["image"]

    def _brief(self, request: ImageRequest) -> Brief:
        refuse_all_samplers_but_euler(request, self.source.name)
        reason = request.reason or self._default_reason()
        if request.temperature is not None and reason == "none":
            raise UsageError("`temperature` cannot take effect: it is for reasoning, and `reason` is none.")
        if reason == "think":
            self.generation.insist(drop_think=False)
        pictures = request.references
        references = References(pictures, self.config, self.template, self._plans) if pictures else None
        opening = self.template.opening(request.system, references.shapes if references else (), request.prompt or "")
        return Brief(request, references, opening, reason, self._size(request, references))

    def _default_reason(self) -> str:
        task = self.generation.get("bot_task", str, "image")
        if task not in BOT_TASKS:
            raise self.generation.fault(f"bot_task = {task[:40]!r} is not supported. Choose with `reason`")
        return BOT_TASKS[task]

    def _size(self, request: ImageRequest, references: References | None) -> Size | None:
        size = request.given_size
        if size and size not in self.template.buckets:
            width, height = nearest_bucket(size, self.template.buckets)
            raise UsageError(f"This model draws only its own sizes. The nearest in shape is `size={width}x{height}`.")
        if request.size is None and references:
            return references.shapes[-1].size
        return size

    def _sequence(self, brief: Brief, sections: Mapping[str, list[int]], size: Size) -> TokenSequence:
        sequence = deepcopy(brief.opening)
        self.template.add_reasoning(sequence, sections)
        self.template.add_target(sequence, size)
        return sequence

    def _reasoning_limit(self, brief: Brief) -> int:
        """The generation config's, or as many tokens as the context has left."""
        others = len(self._sequence(brief, {tag: [] for tag in brief.tags}, brief.size or self.template.square))
        self.template.check_length(others)
        limit = self.generation.size("max_new_tokens", DEFAULT_REASONING_TOKENS)
        return min(limit, self.backbone.context - others) if brief.tags else 0

    def _for_seed(
        self, brief: Brief, limit: int, seed: int, write: Writer, on_token: Callable[[], None]
    ) -> HunyuanImageJob:
        """The job once the model has reasoned and chosen a size, if it is to."""
        if brief.size and not brief.tags:
            return self._job(brief, {}, brief.size, seed)
        script = Reasoning(self.template, brief.tags, limit, chooses_size=brief.size is None)
        pictures = brief.references.in_sequence(brief.opening, seed) if brief.references else None
        prompt = Prompt([*brief.opening.ids, *script.opening], pictures)
        write(prompt, script, brief.request.temperature, seed, on_token)
        size = brief.size or script.size
        if not (script.is_complete and size):
            warning = f"A dry run sizes the longest reasoning, {limit} tokens, but traces only its start."
            return self._largest_job(brief, limit, [warning] if brief.tags else [])

        # The publisher's code tokenises the reasoning again, which may split it differently.
        vocabulary = self.template.vocabulary
        texts = {tag: vocabulary.decoded(ids) for tag, ids in script.sections.items()}
        job = self._job(brief, {tag: vocabulary.trusted(text) for tag, text in texts.items()}, size, seed)
        reasoning = "".join(f"<{tag}>{text}</{tag}>" for tag, text in texts.items())
        warnings = [f"With seed {seed}, the reasoning was cut at {limit} tokens."] if script.was_cut else []
        return replace(job, settings=replace(job.settings, reasoning=reasoning or None, warnings=warnings))

    def _largest_job(self, brief: Brief, limit: int, warnings: Sequence[str]) -> HunyuanImageJob:
        """With the longest reasoning, and unless there is a size, in the square bucket."""
        longest = {tag: [0] * limit if tag == brief.tags[0] else [] for tag in brief.tags}
        job = self._job(brief, longest, brief.size or self.template.square, seed=None)
        return replace(job, settings=replace(job.settings, warnings=warnings))

    def _job(self, brief: Brief, sections: Mapping[str, list[int]], size: Size, seed: int | None) -> HunyuanImageJob:
        settings = self._settings(brief, size)
        sequence = self._sequence(brief, sections, size)
        *reference_blocks, target = sequence.blocks
        prefix_length = target.start - len(self.backbone.leading_tokens)
        versions = [sequence.ids]
        if settings.negative is not None:
            versions.append(sequence.blanked(self.template.vocabulary.token("cfg")))
        slots = len(versions)
        shape = (*latent_grid(size), self.vae.channels)
        branches = Branches(
            prefixes=[ids[:prefix_length] for ids in versions],
            positions=sequence.positions(),
            pictures=brief.references.in_sequence(sequence, seed or 0) if brief.references else None,
            prefix_plan=self._plans.get(self.backbone.prefix_plan, prefix_length, tuple(reference_blocks), slots),
            step_plan=self._plans.get(self.backbone.step_plan, shape, prefix_length, slots),
        )
        sigmas = shifted_sigmas(np.linspace(1, 0, settings.steps + 1), read_shift(self.generation, "flow_shift", 3.0))
        tokenizer = self.template.vocabulary.tokenizer
        words = {index: sequence.ids[index] for index in sequence.guided}
        return HunyuanImageJob(
            request=brief.request,
            settings=settings,
            sampler=FlowSampler(self._plans.get(euler_plan, "text", shape, slots), sigmas.tolist()),
            latent_shape=shape,
            prompt_keys=PromptKeys(tokenizer, words) if tokenizer else None,
            seed=seed,
            references=brief.references,
            sequence=sequence,
            branches=branches,
            decode_plan=self._plans.get(self.vae.decode_plan, *latent_grid(size)),
        )

    def _settings(self, brief: Brief, size: Size) -> Settings:
        """Distil takes its guidance as a token. The others need a second branch for it, and only above 1."""
        request = brief.request
        guidance = self.generation.positive("diff_guidance_scale") if request.guidance is None else request.guidance
        has_second_branch = guidance > 1 and not self.backbone.is_distilled
        extras = {"System": request.system, "Reason": brief.reason, "Temperature": request.temperature}
        return Settings(
            prompt=request.prompt or "",
            negative="" if has_second_branch else None,
            size=size,
            steps=request.steps or self.generation.size("diff_infer_steps", most=MOST_STEPS),
            guidance=guidance,
            sampler="euler",
            extras={name: str(value) for name, value in extras.items() if value is not None},
        )
