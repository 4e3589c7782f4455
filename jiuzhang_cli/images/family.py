"""What a family of picture models supplies. The loop, the budget and the files are shared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from jiuzhang_cli.attention.layout import Layout
from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.images.canvas import Canvas
from jiuzhang_cli.images.denoising import Denoiser, Sampler
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import Settings
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.noise import Noise
from jiuzhang_cli.multimodal.prompts import Writer
from jiuzhang_cli.multimodal.runner import Runner
from jiuzhang_cli.runtime.loading import Adapter, unchanged

if TYPE_CHECKING:
    from jiuzhang_cli.editing.language import Place

LIBRARIES = ("diffusers", "transformers")


class PromptKeys(NamedTuple):
    """Which of the denoiser's keys are the prompt's tokens, so that a trace can label its attention with words."""

    tokenizer: Tokenizer
    ids: Mapping[int, int]  # by the key's position. Control tokens may be among them, and a template's words may not.


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """A request as a model will run it, for any seed. Each family adds its own tokens and plans."""

    request: ImageRequest
    settings: Settings
    sampler: Sampler
    latent_shape: tuple[int, int, int]  # height, width, channels
    adapt: Adapter = unchanged  # merges any LoRAs into the weights
    facts: Mapping[str, int] = field(default_factory=dict)  # figures for a trace to report
    prompt_keys: PromptKeys | None = None
    canvas: Canvas | None = None  # if it starts from a picture
    # Where even the tokens or the size depend on the seed, this job is only sized, and `for_seed` gives one to run.
    for_seed: "Callable[[int, Writer, Callable[[], None]], Job] | None" = None
    reasoning_tokens: int = 0  # the most that `for_seed` has the model write. It calls its last argument after each.
    seed: int | None = None  # of a job that `for_seed` gave
    missing_files: Sequence[str] = ()  # without which the job can be sized, and not run
    keep: "Sequence[Place]" = ()  # the ponds whose values are to be gathered

    @property
    def init_plans(self) -> list[Plan]:
        """List the plans that encode the `init` picture, for the VAE's part."""
        return [self.canvas.plan] if self.canvas else []

    @property
    def recorded_settings(self) -> Settings:
        """Return the settings of the finished picture, which with a mask need not have the size that is drawn."""
        return self.canvas.recorded(self.settings) if self.canvas else self.settings


FamilyJob = TypeVar("FamilyJob", bound=Job)


class ImageFamily(Protocol[FamilyJob]):
    """One checkpoint of a family. Making it reads and checks the configs, and no weights."""

    accepts: ClassVar[frozenset[str]]  # of a request's fields, beside those that every family takes
    stems: ClassVar[Sequence[str]]  # of its weight files
    occasional_files: ClassVar[Sequence[str]]  # the small files that only some requests read
    plainest_request: ClassVar[ImageRequest]  # one that every checkpoint of the family takes
    memory_advice: ClassVar[str]  # what to change when a request does not fit

    def __init__(self, source: Source) -> None: ...

    def job(self, request: ImageRequest) -> FamilyJob:
        """Check the request, fill in its defaults, tokenise its prompts and build its plans."""

    def parts(self, job: FamilyJob) -> Sequence[Part]:
        """Group the job's plans by the weights that they read, in the order that the groups run."""

    def attention_layout(self, job: FamilyJob) -> Layout | None:
        """Describe the sequence that the denoiser attends over, or return None if it is not block-causal."""

    def first_latents(self, runner: Runner, job: FamilyJob, noise: Noise) -> np.ndarray:
        """Draw the noise that one picture starts from, shaped as the sampler takes it."""

    def condition(self, runner: Runner, job: FamilyJob) -> Denoiser:
        """Encode the prompts and any references. The result serves every seed."""

    def decode(self, runner: Runner, job: FamilyJob, latents: Buffer) -> Buffer:
        """Decode latents into pixels from about -1 to 1, shaped [1, height, width, channels]."""


def component_class(index: Config, component: str) -> str | None:
    """Return the class that model_index.json names for a component, or None if it names none.

    A class from the checkpoint's own code comes with its module's name.
    """
    entry = index.get(component, list, [None, None])
    if entry == [None, None]:
        return None
    if len(entry) != 2 or not all(isinstance(name, str) for name in entry):
        raise index.fault(f"{component} should name a library and a class")
    library, name = entry
    return str(name) if library in LIBRARIES else f"{library}.{name}"


def check_components(index: Config, **supported: tuple[str, ...]) -> None:
    """Refuse a model_index.json that gives a component any class but those listed for it."""
    for component, classes in supported.items():
        if component_class(index, component) not in (None, *classes):
            raise index.unsupported(component)
