"""Which models lay out their prompts in their own way."""

from pkgutil import resolve_name
from typing import Protocol

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.prompts import Prompt
from jiuzhang_cli.text.request import TextRequest

# For each model_type, the class in this package. Only the one that is needed is imported.
PROMPTERS: dict[str, str] = {"hunyuan_image_3_moe": "families.hunyuan_image.prompter:HunyuanImagePrompter"}
# The same, for models whose chat template is enough until there is a picture.
PICTURE_PROMPTERS = dict.fromkeys(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "text.prompters.qwen3_vl:Qwen3VlPrompter"
)


class Prompter(Protocol):
    def __init__(
        self, source: Source, config: Config, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None: ...

    def prompt(self, request: TextRequest, seed: int) -> Prompt:
        """From a chat whose pictures have been read. It builds their plans, and runs nothing."""


def prompter_class(config: Config, has_pictures: bool) -> type[Prompter] | None:
    prompters = PROMPTERS | PICTURE_PROMPTERS if has_pictures else PROMPTERS
    name = prompters.get(config.get("model_type", str))
    return None if name is None else resolve_name(f"jiuzhang_cli.{name}")
