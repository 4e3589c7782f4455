"""What is asked of an image model, checked before any model is consulted."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from jiuzhang_cli.checkpoints.lora.option import Lora, read_loras
from jiuzhang_cli.declared import Declared, option, seed_option
from jiuzhang_cli.editing import edit_option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.registry import with_family_help
from jiuzhang_cli.files import is_file
from jiuzhang_cli.multimodal.given_pictures import Picture, decoded_picture, read_picture, read_pictures
from jiuzhang_cli.units import LARGEST_SIDE, Size, parse_size

if TYPE_CHECKING:
    from PIL.Image import Image

    from jiuzhang_cli.editing.language import Edit

EMPTY_PROMPT = "The prompt is empty. Say what to draw."
LONE_PICTURES = ("init", "mask", "control_image")  # the options that take one picture each


def read_size(size: Any) -> Size | Literal["auto"]:
    return "auto" if str(size).strip().lower() == "auto" else parse_size(size)


def read_control(name: Any) -> str:
    """Read a hub name, or a path, which is made absolute so that it means the same in any process."""
    from jiuzhang_cli.checkpoints.sources.source import typed_path

    if not isinstance(name, str | Path) or not str(name) or "\0" in str(name):
        raise UsageError(f"`control` takes a folder, a file or a hub name, not {str(name)[:40]!r}.")
    path = typed_path(str(name))
    return str(path.absolute() if path else name)


def sampler_name(name: str) -> str:
    """Respell a sampler as jz does, from the web UI's "DPM++ 2M Karras" or ComfyUI's euler_ancestral."""
    words = re.sub(r"[\s_]+", "-", name.strip().lower())
    return words.replace("++", "pp").replace("-ancestral", "-a").replace("uni-pc", "unipc")


@dataclass(frozen=True, kw_only=True)
class ImageRequest(Declared):
    """What to draw, and how. An absent option is left to the model."""

    prompt: str | None = option("What to draw.", "PROMPT")
    size: Size | Literal["auto"] | None = option(
        with_family_help("size", "Default: the model's own."), "WxH", read=read_size
    )
    steps: int | None = option("Denoising steps. Default: the model's own.", "N", least=1, most=1000)
    guidance: float | None = option("Above 1, follow the prompt harder.", "G", least=0, most=100)
    negative: str | None = option("What guidance steers away from.", "TEXT")
    prompt_syntax: Literal["auto", "plain", "a1111"] | None = option(
        "Default: auto, which is a1111 for a text with a weight such as (lilies:1.4)."
    )
    clip_skip: int | None = option(
        with_family_help("clip_skip", "Read CLIP's Nth layer from the end. Default: the model's own."), "N", least=1
    )
    count: int | None = option("Picture i has seed + i and is named out-i.png.", "N", least=1, most=10_000)
    sampler: str | None = option(with_family_help("sampler", "Default: the model's own."), "NAME")
    spacing: Literal["leading", "linspace", "trailing"] | None = option(
        with_family_help("spacing", "Where the timesteps lie.")
    )
    image: tuple[Picture, ...] = option(
        "A reference picture. Repeatable.", "FILE", default=(), read=read_pictures, names_files=True, repeatable=True
    )
    image_size: int | None = option(
        "Scale references to about N x N pixels. Default: 1024.", "N", least=32, most=LARGEST_SIDE
    )
    no_prefix_cache: bool = option("Recompute the prompt and references at every step, for comparison.", default=False)
    init: "Picture | None" = option(
        "Start from this picture, not from noise.", "FILE", read=read_picture, names_files=True
    )
    strength: float | None = option(
        with_family_help("strength", "How far to move from --init. Default: 0.6, and 1 with --mask."),
        "S",
        above=0,
        most=1,
    )
    mask: "Picture | None" = option(
        "Redraw only the part of --init where this is white.", "FILE", read=read_picture, names_files=True
    )
    control: str | None = option(
        with_family_help("control", "A ControlNet's folder, file or hub name."),
        "MODEL",
        read=read_control,
        names_files=True,
    )
    control_image: "Picture | None" = option(
        "The edges, depth or pose for --control to follow.", "FILE", read=read_picture, names_files=True
    )
    control_weight: float | None = option("How hard to follow it. Default: 1.", "W", least=0, most=10)
    lora: tuple[Lora, ...] = option(
        "A LoRA to merge in. Repeatable.",
        "FILE[:WEIGHT]",
        default=(),
        read=read_loras,
        names_files=True,
        repeatable=True,
    )
    text_encoder: Path | None = option("A text encoder to use in place of the model's own.", "FILE")
    vae: Path | None = option("A VAE to use in place of the model's own.", "FILE")
    prediction_type: Literal["epsilon", "v_prediction", "v"] | None = option(
        "What the UNet predicts, if its file does not say."
    )
    system: str | None = option(with_family_help("system", "The system prompt. Default: the model's own."), "TEXT")
    reason: Literal["none", "recaption", "think"] | None = option(
        with_family_help("reason", "What the model writes before it draws. Default: the model's own.")
    )
    temperature: float | None = option("Of that reasoning; 0 is greedy.", "T", least=0, most=100)
    edit: "tuple[Edit, ...]" = edit_option()
    no_metadata: bool = option("Leave the prompt and settings out of the picture.", default=False)
    seed: int | None = seed_option()

    def check(self) -> None:
        if self.prompt is not None and not self.prompt.strip():
            raise UsageError(EMPTY_PROMPT)
        self.refuse_without("init", "strength", "mask")
        self.refuse_without("control", "control_image", "control_weight")
        self.refuse_without("control_image", "control")
        self.refuse_without("image", "image_size")
        self._refuse_missing_files("text_encoder", "vae")
        if self.sampler:
            self._set("sampler", sampler_name(self.sampler))
        if self.prediction_type == "v":
            self._set("prediction_type", "v_prediction")

    def _refuse_missing_files(self, *names: str) -> None:
        for name in filter(self.is_set, names):
            if not is_file(getattr(self, name)):
                raise UsageError(f"`{name}` takes a file of weights, and {getattr(self, name)} is not a file.")

    def with_pictures_read(self, budget: int | None) -> Self:
        references = tuple(decoded_picture(picture, budget) for picture in self.image)
        given = filter(self.is_set, LONE_PICTURES)
        pictures: dict[str, Any] = {name: decoded_picture(getattr(self, name), budget) for name in given}
        return replace(self, image=references, **pictures)

    @property
    def texts(self) -> list[str]:
        """List the prompt and any negative prompt."""
        return [text for text in (self.prompt, self.negative) if text]

    @property
    def given_size(self) -> Size | None:
        """Return `size`, unless it is left to the model."""
        return None if self.size == "auto" else self.size

    @property
    def references(self) -> tuple["Image", ...]:
        """Return `image`, of a request whose pictures have been read."""
        return cast("tuple[Image, ...]", self.image)

    @property
    def init_picture(self) -> "Image | None":
        """Return `init`, of a request whose pictures have been read."""
        return cast("Image | None", self.init)

    @property
    def mask_picture(self) -> "Image | None":
        """Return `mask`, of a request whose pictures have been read."""
        return cast("Image | None", self.mask)

    @property
    def control_picture(self) -> "Image | None":
        """Return `control_image`, in a request whose pictures have been read."""
        return cast("Image | None", self.control_image)

    @property
    def control_scale(self) -> float:
        """Return `control_weight`, or its default."""
        return 1.0 if self.control_weight is None else self.control_weight
