"""What a small model was trained for, as its jiuzhang.json declares. A model without that file has no such limits."""

from collections.abc import Sequence

from PIL import Image

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.families.sticker.edits import editing_warnings
from jiuzhang_cli.families.sticker.omissions import drawing_warnings
from jiuzhang_cli.families.sticker.words import KnownWords
from jiuzhang_cli.units import Size


class TrainingLimits:
    def __init__(self, source: Source) -> None:
        config = source.config("jiuzhang.json", optional=True)
        self.only_size: Size | None = (config.size("width"), config.size("height")) if "width" in config else None
        self.takes_references = config.get("references", bool, True)
        self.most_references = config.size("most_references") if "most_references" in config else None
        self.reference_side = config.size("reference_side") if "reference_side" in config else None
        self.takes_guidance = config.get("guidance", bool, True)
        self.known_words = KnownWords(config.section("words")) if "words" in config else None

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
            phrases = self.known_words.phrases(tokenizer.tokens(prompt))
            if references:
                warnings = editing_warnings(prompt, phrases, references)
            else:
                warnings = drawing_warnings(prompt, phrases)
        if guidance > 1 and not self.takes_guidance:
            warnings.append("The model was not trained for guidance, which distorts its pictures.")
        return warnings
