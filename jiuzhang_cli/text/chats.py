"""From a request's chat to the ids of its prompt, with its tools and its effort in the template's own terms."""

from collections.abc import Sequence
from typing import Any, Protocol

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.families.registry import model_type, resolve
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.multimodal.prompts import Prompt
from jiuzhang_cli.text.channels import channel_format
from jiuzhang_cli.text.messages import Message
from jiuzhang_cli.text.request import TextRequest

THINKING_SWITCH = "enable_thinking"


def chat_ids(
    template: ChatTemplate, tokenizer: Tokenizer, request: TextRequest, messages: Sequence[Message], context: int
) -> list[int]:
    """Lay out the `messages`, which are the request's chat with any pictures in place."""
    tools = None
    if request.callable_tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        from jiuzhang_cli.text.tools.prompting import fitted

        messages, tools, marks = fitted(template, request, messages)
        tokenizer = tokenizer.with_controls(marks)  # so that no result can pass for a call
    variables = _variables(template.for_tools if tools else template, request)
    return template.encode(tokenizer, messages, variables, tools, context)


def forbids_reasoning(request: TextRequest) -> bool:
    """Say whether thinking is to be off. The template's own switch outranks the effort."""
    switch = (request.template_arg or {}).get(THINKING_SWITCH)
    return request.reasoning_effort == "none" if switch is None else switch is False


def _variables(template: ChatTemplate, request: TextRequest) -> dict[str, Any]:
    variables = dict(request.template_arg or {})
    if effort := request.reasoning_effort:
        channels = channel_format(template)
        word = channels.efforts.get(effort, effort) if channels else effort
        of_effort = {THINKING_SWITCH: effort != "none", "reasoning_effort": word}
        variables = {name: value for name, value in of_effort.items() if template.uses(name)} | variables
    if variables.get(THINKING_SWITCH) is False and not template.uses(THINKING_SWITCH):
        del variables[THINKING_SWITCH]  # the model does not think, or is kept from it in another way
    return variables


class Prompter(Protocol):
    """Lays out a chat for a model whose template is not enough, such as one that is given pictures."""

    def __init__(
        self, source: Source, config: Config, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None: ...

    def prompt(self, request: TextRequest, seed: int) -> Prompt:
        """Lay out a chat whose pictures have been read, and build their plans. Nothing is run yet."""


def prompter_class(config: Config, has_pictures: bool) -> type[Prompter] | None:
    kind = model_type(config.get("model_type", str))
    name = kind.picture_prompter if has_pictures and kind.picture_prompter else kind.prompter
    return resolve(name) if name else None
