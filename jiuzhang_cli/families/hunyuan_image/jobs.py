"""From a request to the job that draws it.

The model's reasoning, the size that it picks and the references' latents all depend on the seed. So a request is first
sized by the largest job that it can become, and each seed then gets a job of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.hunyuan_image.denoiser import Branches
from jiuzhang_cli.families.hunyuan_image.reasoning import BOT_TASKS, SECTIONS, Reasoning
from jiuzhang_cli.families.hunyuan_image.references import References
from jiuzhang_cli.families.hunyuan_image.sequence import TokenSequence, nearest_bucket
from jiuzhang_cli.families.hunyuan_image.template import GENERATION_FILE, Template, latent_grid
from jiuzhang_cli.families.hunyuan_image.vae import Vae
from jiuzhang_cli.images.canvas import Canvas, leading_size
from jiuzhang_cli.images.family import Job, PromptKeys
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.schedules.flow import flow_sampler, read_shift, shifted_sigmas
from jiuzhang_cli.images.settings import Settings, refuse_all_samplers_but_euler
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.prompts import Prompt, Writer
from jiuzhang_cli.multimodal.runner import PlanCache
from jiuzhang_cli.units import Size

MOST_STEPS = 1000
DEFAULT_REASONING_TOKENS = 2048


class CheckedRequest(NamedTuple):
    """A request, with all that is known of it before the model has written anything."""

    request: ImageRequest
    references: References | None
    opening: TokenSequence
    reason: str
    size: Size | None  # None if the model is to choose

    @property
    def tags(self) -> Sequence[str]:
        """List the tags of the sections that the model will reason in."""
        return SECTIONS[self.reason]


@dataclass(frozen=True, eq=False, kw_only=True)
class HunyuanImageJob(Job):
    references: References | None
    sequence: TokenSequence
    branches: Branches
    decode_plan: Plan


class JobBuilder:
    def __init__(self, config: Config, template: Template, vae: Vae) -> None:
        self.config = config
        self.template = template
        self.vae = vae
        self.source = template.source
        self.backbone = template.backbone
        self.generation = template.generation
        self._missing_files = [] if template.vocabulary.tokenizer else ["tokenizer.json"]
        if not self.source.has(GENERATION_FILE):
            self._missing_files.append(GENERATION_FILE)
        self._plans = PlanCache()

    def largest(self, request: ImageRequest) -> HunyuanImageJob:
        """Build the largest job that a request can lead to. If seeds differ, its `for_seed` gives the one to run."""
        checked = self._checked(request)
        limit = self._reasoning_limit(checked)
        depends_on_seed = checked.references or checked.tags or not checked.size
        return replace(
            self._largest_job(checked, limit),
            for_seed=partial(self._for_seed, checked, limit) if depends_on_seed else None,
            reasoning_tokens=limit,
            missing_files=self._missing_files,
        )

    def _checked(self, request: ImageRequest) -> CheckedRequest:
        refuse_all_samplers_but_euler(request, self.source.name)
        reason = request.reason or self._default_reason()
        if request.temperature is not None and reason == "none":
            raise UsageError("`temperature` cannot take effect: it is for reasoning, and `reason` is none.")
        if reason == "think":
            self.generation.insist(drop_think=False)
        pictures = request.references
        references = References(pictures, self.config, self.template, self._plans) if pictures else None
        opening = self.template.opening(request.system, references.shapes if references else (), request.prompt or "")
        return CheckedRequest(request, references, opening, reason, self._size(request, references))

    def _default_reason(self) -> str:
        task = self.generation.get("bot_task", str, "image")
        if task not in BOT_TASKS:
            raise self.generation.fault(f"bot_task = {task[:40]!r} is not supported. Choose with `reason`")
        return BOT_TASKS[task]

    def _size(self, request: ImageRequest, references: References | None) -> Size | None:
        if request.size == "auto" and request.init is not None:
            raise UsageError("`size=auto` cannot take effect: the `init` picture sets the shape. Leave it out.")
        if leading := leading_size(request):
            return nearest_bucket(leading, self.template.buckets)
        size = request.given_size
        if size and size not in self.template.buckets:
            width, height = nearest_bucket(size, self.template.buckets)
            raise UsageError(f"This model draws only its own sizes. The nearest in shape is `size={width}x{height}`.")
        if request.size is None and references:
            return references.shapes[-1].size
        return size

    def _sequence(self, checked: CheckedRequest, sections: Mapping[str, list[int]], size: Size) -> TokenSequence:
        sequence = deepcopy(checked.opening)
        self.template.add_reasoning(sequence, sections)
        self.template.add_target(sequence, size)
        return sequence

    def _reasoning_limit(self, checked: CheckedRequest) -> int:
        """Count the tokens that reasoning may take: the generation config's, or as many as the context has left."""
        others = len(self._sequence(checked, {tag: [] for tag in checked.tags}, checked.size or self.template.square))
        self.template.check_length(others)
        limit = self.generation.size("max_new_tokens", DEFAULT_REASONING_TOKENS)
        return min(limit, self.backbone.context - others) if checked.tags else 0

    def _for_seed(
        self, checked: CheckedRequest, limit: int, seed: int, write: Writer, on_token: Callable[[], None]
    ) -> HunyuanImageJob:
        """Let the model reason and choose a size, if it is to, and build the job that results."""
        if checked.size and not checked.tags:
            return self._job(checked, {}, checked.size, seed)
        script = Reasoning(self.template, checked.tags, limit, chooses_size=checked.size is None)
        pictures = checked.references.in_sequence(checked.opening, seed) if checked.references else None
        prompt = Prompt([*checked.opening.ids, *script.opening], pictures)
        write(prompt, script, checked.request.temperature, seed, on_token)
        size = checked.size or script.size
        if not (script.is_complete and size):
            warning = f"A dry run sizes the longest reasoning, {limit} tokens, but traces only its start."
            return self._largest_job(checked, limit, [warning] if checked.tags else [])

        # The publisher's code tokenises the reasoning again, which may split it differently.
        vocabulary = self.template.vocabulary
        texts = {tag: vocabulary.decoded(ids) for tag, ids in script.sections.items()}
        job = self._job(checked, {tag: vocabulary.trusted(text) for tag, text in texts.items()}, size, seed)
        reasoning = "".join(f"<{tag}>{text}</{tag}>" for tag, text in texts.items())
        warnings = [f"With seed {seed}, the reasoning was cut at {limit} tokens."] if script.was_cut else []
        return replace(job, settings=replace(job.settings, reasoning=reasoning or None, warnings=warnings))

    def _largest_job(self, checked: CheckedRequest, limit: int, warnings: Sequence[str] = ()) -> HunyuanImageJob:
        """Build the job with the longest reasoning, and in the square bucket unless a size is given."""
        longest = {tag: [0] * limit if tag == checked.tags[0] else [] for tag in checked.tags}
        job = self._job(checked, longest, checked.size or self.template.square, seed=None)
        return replace(job, settings=replace(job.settings, warnings=warnings))

    def _job(
        self, checked: CheckedRequest, sections: Mapping[str, list[int]], size: Size, seed: int | None
    ) -> HunyuanImageJob:
        settings = self._settings(checked, size)
        sequence = self._sequence(checked, sections, size)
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
            pictures=checked.references.in_sequence(sequence, seed or 0) if checked.references else None,
            prefix_plan=self._plans.get(self.backbone.prefix_plan, prefix_length, tuple(reference_blocks), slots),
            step_plan=self._plans.get(self.backbone.step_plan, shape, prefix_length, slots),
        )
        sigmas = shifted_sigmas(np.linspace(1, 0, settings.steps + 1), read_shift(self.generation, "flow_shift", 3.0))
        tokenizer = self.template.vocabulary.tokenizer
        words = {index: sequence.ids[index] for index in sequence.guided}
        canvas = Canvas.of(checked.request, size, lambda *sides: self._plans.get(self.vae.encode_plan, *sides))
        return HunyuanImageJob(
            request=checked.request,
            settings=settings,
            sampler=flow_sampler(self._plans, "text", shape, slots, sigmas.tolist(), canvas),
            canvas=canvas,
            latent_shape=shape,
            prompt_keys=PromptKeys(tokenizer, words) if tokenizer else None,
            seed=seed,
            references=checked.references,
            sequence=sequence,
            branches=branches,
            decode_plan=self._plans.get(self.vae.decode_plan, *latent_grid(size)),
        )

    def _settings(self, checked: CheckedRequest, size: Size) -> Settings:
        """Distil takes its guidance as a token. The others need a second branch for it, and only above 1."""
        request = checked.request
        guidance = self.generation.positive("diff_guidance_scale") if request.guidance is None else request.guidance
        has_second_branch = guidance > 1 and not self.backbone.is_distilled
        extras = {"System": request.system, "Reason": checked.reason, "Temperature": request.temperature}
        return Settings(
            prompt=request.prompt or "",
            negative="" if has_second_branch else None,
            size=size,
            steps=request.steps or self.generation.size("diff_infer_steps", most=MOST_STEPS),
            guidance=guidance,
            sampler="euler",
            extras={name: str(value) for name, value in extras.items() if value is not None},
        )
