"""What a picture is drawn with, once the model has filled in what the request left open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.units import Size


@dataclass(frozen=True, kw_only=True)
class Settings:
    prompt: str
    negative: str | None  # None when there is no guidance
    size: Size
    steps: int
    guidance: float
    sampler: str
    reasoning: str | None = None  # what the model wrote before it drew, with its tags
    warnings: Sequence[str] = ()
    extras: Mapping[str, str] = field(default_factory=dict)  # further settings for a PNG to record

    @property
    def branch_prompts(self) -> list[str]:
        """List the prompt, and with guidance the negative prompt. The denoiser runs once for each."""
        return [self.prompt] if self.negative is None else [self.prompt, self.negative]


def exact_text(number: float) -> str:
    """Spell a number with every digit that it takes to read it back, and 7.0 as 7."""
    return repr(number).removesuffix(".0")


def refuse_all_samplers_but_euler(request: ImageRequest, model: str) -> None:
    if request.sampler not in (None, "euler"):
        raise UsageError(f"{model} takes only `sampler=euler`.")


def negative_prompt(request: ImageRequest, guidance: float) -> str | None:
    """Return what guidance steers away from, or None if there is no guidance."""
    if guidance > 1:
        return request.negative or ""
    if request.negative is not None:
        raise UsageError("`negative` cannot take effect without `guidance` above 1.")
    return None


def check_prompt_length(tokens: int, most: int) -> None:
    if tokens > most:
        raise UsageError(f"The prompt is {tokens} tokens with its template, and this model takes {most}. Shorten it.")


def check_grid(size: Size, grid: int) -> None:
    """Refuse a size whose sides are not multiples of `grid`."""
    width, height = (max(grid, (side + grid // 2) // grid * grid) for side in size)
    if (width, height) != size:
        raise UsageError(f"This model takes sizes in multiples of {grid}. The nearest is `size={width}x{height}`.")
