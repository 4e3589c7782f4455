"""What a small model was trained for, as its jiuzhang.json declares. A model without that file has no such limits."""

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.images.families.qwen_image.omissions import KnownWords
from jiuzhang_cli.units import Size


class TrainingLimits:
    def __init__(self, source: Source) -> None:
        config = source.config("jiuzhang.json", optional=True)
        self.only_size: Size | None = (config.size("width"), config.size("height")) if "width" in config else None
        self.takes_references = config.get("references", bool, True)
        self.takes_guidance = config.get("guidance", bool, True)
        self.known_words = KnownWords(config.section("words")) if "words" in config else None

    def warnings(self, tokenizer: Tokenizer, prompt: str, guidance: float) -> list[str]:
        warnings = self.known_words.warnings(prompt, tokenizer.tokens(prompt)) if self.known_words else []
        if guidance > 1 and not self.takes_guidance:
            warnings.append("The model was not trained for guidance, which distorts its pictures.")
        return warnings
