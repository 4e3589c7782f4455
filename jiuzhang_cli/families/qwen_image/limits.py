"""What a small model was trained for, as its jiuzhang.json declares. A model without that file has no such limits."""

from collections.abc import Sequence

from PIL import Image

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.sticker.omissions import drawing_warnings, editing_warnings
from jiuzhang_cli.families.sticker.words import KnownWords
from jiuzhang_cli.images.canvas import leading_size
from jiuzhang_cli.images.inpainting import have_one_shape
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.images.settings import check_grid
from jiuzhang_cli.units import Size


class TrainingLimits:
    def __init__(self, source: Source) -> None:
        config = source.config("jiuzhang.json", optional=True)
        self.name = source.name
        self.only_size: Size | None = (config.size("width"), config.size("height")) if "width" in config else None
        self.takes_references = config.get("references", bool, True)
        self.most_references = config.size("most_references") if "most_references" in config else None
        self.reference_side = config.size("reference_side") if "reference_side" in config else None
        # The latent channels past these are filled only in a reference, and must be empty in the picture that is drawn.
        self.drawn_channels = config.size("drawn_channels") if "drawn_channels" in config else None
        self.takes_strength = config.get("strength", bool, True)
        self.takes_guidance = config.get("guidance", bool, True)
        self.known_words = KnownWords(config.section("words")) if "words" in config else None

    def checked_size(self, request: ImageRequest, grid: int) -> Size:
        """Return the only size that the model was trained at. Refuse any other, and an `init` of another shape."""
        assert self.only_size
        width, height = self.only_size
        trained = f"{self.name} was trained only at {width}x{height}"
        if leading := leading_size(request):
            if not have_one_shape(leading, self.only_size):
                raise UsageError(
                    f"{trained}, and the `init` picture is {leading[0]}x{leading[1]}. Crop it to that shape."
                )
        elif request.given_size not in (None, self.only_size):
            raise UsageError(f"{trained}. Leave `size` out.")
        check_grid(self.only_size, grid)
        return self.only_size

    def check_strength(self, request: ImageRequest) -> None:
        """Refuse to start part of the way from `init`, if the model would paint over all of it."""
        if self.takes_strength or request.init is None:
            return
        if request.mask is None or request.strength not in (None, 1):
            option = "`init` with no `mask`" if request.mask is None else "`strength`"
            raise UsageError(
                f"{option} cannot take effect: {self.name} was trained only at high noise, and keeps nothing of a "
                "picture that it redraws. Edit the picture as an `image`, or redraw a part of it with `mask`."
            )

    def framed(self, picture: Image.Image) -> Image.Image:
        """Fit a reference into the only square that the model was trained on, if it has one, with clear margins."""
        side = self.reference_side
        if side is None:
            return picture
        width, height = (max(round(side * length / max(picture.size)), 1) for length in picture.size)
        square = Image.new("RGBA", (side, side))
        scaled = picture.resize((width, height), Image.Resampling.LANCZOS)
        square.paste(scaled, ((side - width) // 2, (side - height) // 2))
        return square

    def warnings(
        self, tokenizer: Tokenizer, prompt: str, guidance: float, references: Sequence[Image.Image]
    ) -> list[str]:
        warnings = []
        if self.known_words:
            phrases = self.known_words.phrases(tokenizer.tokens(prompt), has_references=bool(references))
            if references:
                warnings = editing_warnings(prompt, phrases, references)
            else:
                warnings = drawing_warnings(prompt, phrases)
        if guidance > 1 and not self.takes_guidance:
            warnings.append("The model was not trained for guidance, which distorts its pictures.")
        return warnings
