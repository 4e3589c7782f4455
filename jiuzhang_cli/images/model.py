"""A checkpoint's picture side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.declared import chosen_seed, options_of
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.registry import PIPELINES, TEXT_ARCHITECTURES, resolve
from jiuzhang_cli.images.drawing import Drawing
from jiuzhang_cli.images.family import ImageFamily
from jiuzhang_cli.images.pipeline import Pipeline
from jiuzhang_cli.images.prompt_syntax import AS_WORDS, is_weighted
from jiuzhang_cli.images.request import EMPTY_PROMPT, ImageRequest
from jiuzhang_cli.multimodal.prompts import Writer
from jiuzhang_cli.runtime.session import Session

if TYPE_CHECKING:
    from jiuzhang_cli.editing.language import Place

FOR_ANY_FAMILY = ("prompt_syntax", "edit")


def writes_and_draws(source: Source) -> bool:
    """Say whether a checkpoint that writes text draws pictures too."""
    return source.config("config.json").get("model_type", str, "") in PIPELINES


def is_controlnet(source: Source) -> bool:
    return source.is_text_model() and source.config("config.json").get("_class_name", str, "") == "ControlNetModel"


def pipeline_name(source: Source) -> str:
    """Find a checkpoint's key in `PIPELINES`: its class in diffusers' layout, or its model type in transformers'."""
    supported = "Supported: " + ", ".join(dict.fromkeys(kind.title for kind in PIPELINES.values()))
    if source.is_text_model():
        name = source.config("config.json").get("model_type", str, "unknown")
        advice = "A text model goes with `jz gen-text`" if name in TEXT_ARCHITECTURES else supported
        if is_controlnet(source):
            raise ModelError(f"{source.name} is a ControlNet. Give it as `control`, and its base model as `model`.")
        refusal = ModelError(f"{source.name} ({name}) is not a supported image pipeline. {advice}.")
    else:
        index = source.config("model_index.json")
        name = index.get("_class_name", str)
        refusal = index.fault(f"the pipeline {name!r} is not supported. {supported}")
    if name not in PIPELINES:
        raise refusal
    return name


class ImageModel:
    """A checkpoint that draws.

    Making one reads the configs. It keeps its plans between requests, and their stages where there is room.
    """

    def __init__(self, source: Source, session: Session, name: str, write: Writer) -> None:
        """Read the configs. `write` runs the checkpoint's text side, for a family that reasons before it draws."""
        if session.options.quant == "q4":
            raise UsageError("`quant=q4` applies only to text models. Image models take q8.")
        self.source = source
        self.session = session
        self.name = name
        self.write = write
        self.family: ImageFamily[Any] = resolve(PIPELINES[pipeline_name(source)].family)(source)
        self.stems = self.family.stems
        self._pipeline = Pipeline(self.family, source, session)

    def prepare(self, request: ImageRequest, once: bool = False, keep: "Sequence[Place]" = ()) -> Drawing:
        """Make every check, that of memory included, and only then fetch and open the weights.

        `once` says that no other request will follow, so each stage's memory is freed as soon as it has run.
        The result will have the ponds that are named in `keep`.
        """
        with self.session.in_use():
            return self._prepared(request, once, keep)

    def _prepared(self, request: ImageRequest, once: bool, keep: "Sequence[Place]") -> Drawing:
        if request.prompt is None:
            raise UsageError(EMPTY_PROMPT)
        unseeded = replace(request, seed=None, count=None, no_metadata=False)
        self._refuse_what_the_family_lacks(unseeded)
        job = self.family.job(unseeded.with_pictures_read(self.session.options.max_memory))
        job = replace(job, keep=keep) if keep else job
        if job.missing_files and not self.session.dry:
            raise self.source.lacks(job.missing_files[0])
        for file in job.missing_files:
            self.session.note(f"There is no {file}, so this sizing rests on an estimate.")
        first_seed = chosen_seed(request.seed)
        seeds = range(first_seed, first_seed + (request.count or 1))
        return Drawing(self.name, self._pipeline, job, seeds, once, self.write, records=not request.no_metadata)

    def fetch(self) -> None:
        """Download every file that a request could need, and check the weights."""
        for file in self.family.occasional_files:
            self.source.find(file)
        if missing := self.family.job(self.family.plainest_request).missing_files:
            raise self.source.lacks(missing[0])
        self.session.weights.store.fetch(self.source, self.stems)
        self.prepare(self.family.plainest_request, once=True)

    def forget_request(self) -> None:
        """Make the next request encode its prompt, even if it is the same as the last."""
        self._pipeline.forget_job()

    def release(self) -> None:
        """Drop all that is kept beside the weights, so that its memory can serve something else."""
        self._pipeline.release()

    def _refuse_what_the_family_lacks(self, request: ImageRequest) -> None:
        weighted = [is_weighted(text, request.prompt_syntax) for text in request.texts]
        if any(weighted) and "prompt_syntax" not in self.family.accepts:
            raise UsageError(f"{self.source.name} takes no weights in a prompt, as in (word:1.2). {AS_WORDS}")
        asked = [name for name in options_of(ImageRequest) if request.is_set(name) and name not in FOR_ANY_FAMILY]
        if request.size == "auto":
            asked.append("size=auto")
        for name in asked:
            if name not in self.family.accepts:
                example = next(kind.alias for kind in PIPELINES.values() if name in resolve(kind.family).accepts)
                raise UsageError(
                    f"{self.source.name} does not take `{name}`. That needs a model such as `model={example}`."
                )
