"""HunyuanImage has no chat template. A question is laid out as the start of a request for a picture is."""

from typing import Any

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.hunyuan_image.backbone import Backbone
from jiuzhang_cli.families.hunyuan_image.template import GENERATION_FILE, Template
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.prompts import Prompt
from jiuzhang_cli.multimodal.runner import PlanCache
from jiuzhang_cli.text.request import TextRequest


class HunyuanImagePrompter:
    def __init__(
        self, source: Source, config: Config, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None:
        if template and template.is_users_own:
            raise UsageError(f"`chat_template` cannot take effect: {source.name} lays out its own prompts.")
        source.need(GENERATION_FILE)  # which names the template
        self.name = source.name
        self.config = config
        self.template = Template(source, config, Backbone.read(config), tokenizer)
        self._plans = PlanCache()

    def prompt(self, request: TextRequest, seed: int) -> Prompt:
        system, question = self._system_and_question(request)
        if not request.pictures:
            return Prompt(self.template.opening(system, (), question).ids)
        from jiuzhang_cli.families.hunyuan_image.references import References  # it imports Pillow

        references = References(request.pictures, self.config, self.template, self._plans)
        sequence = self.template.opening(system, references.shapes, question)
        return Prompt(sequence.ids, references.in_sequence(sequence, seed))

    def _system_and_question(self, request: TextRequest) -> tuple[str | None, str]:
        for name in ("tools", "template_arg"):
            if request.is_set(name):
                raise UsageError(f"`{name}` cannot take effect: {self.name} has no chat template.")
        match request.chat:
            case [{"role": "user", "content": question}]:
                return None, _words(question)
            case [{"role": "system", "content": system}, {"role": "user", "content": question}]:
                return system, _words(question)
        raise UsageError(
            f"{self.name} answers one question at a time. Give `messages` one user turn, after any system."
        )


def _words(content: Any) -> str:
    """Give a message's text without the places of its pictures, which this model always reads first."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if part.get("text"))
