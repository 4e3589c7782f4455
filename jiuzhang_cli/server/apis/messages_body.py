"""The body of a request to Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from jiuzhang_cli.server.apis.turns import Part, Turns, picture_part, text_part
from jiuzhang_cli.text.openai.bodies import Effort, Json, built_in_label
from jiuzhang_cli.text.openai.declaring import Body


class TextBlock(Struct, tag="text"):
    text: str


class PictureData(Struct, tag="base64"):
    data: str


class PictureUrl(Struct, tag="url"):
    url: str


class ImageBlock(Struct, tag="image"):
    source: PictureData | PictureUrl


class TextSource(Struct, kw_only=True):
    type: Literal["text"]
    data: str


class DocumentBlock(Struct, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class HiddenThinkingBlock(Struct, tag="redacted_thinking"):
    """Another model's reasoning, which only its own server can read."""


class CallBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


Shown = TextBlock | ImageBlock | DocumentBlock


class ResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Shown] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Shown | ThinkingBlock | HiddenThinkingBlock | CallBlock | ResultBlock]


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Json | None = None


class CountingBody(Body, kw_only=True):
    """The body of /v1/messages/count_tokens, which writes no answer and so needs no length for one."""

    harmless = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "context_management", "diagnostics"),
        *("betas", "anthropic_version", "anthropic_beta", "user_profile_id", "workspace_id", "container"),
        "mcp_servers",
    )
    other_names = {"chat_template_kwargs": "template_arg"}

    model: str
    messages: list[Turn]
    system: str | list[TextBlock] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[Json] = []
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # the earlier name of output_config's format

    def as_chat(self) -> Json:
        """Give the body of the chat completion that asks the same."""
        output = self.output_config or OutputConfig()
        chat = {
            "messages": self._messages(),
            "max_tokens": self.max_tokens,
            "stop_sequences": self.stop_sequences,
            "stream": self.stream,
            "tools": [tool for tool in self.tools if _is_function(tool)],
            "response_format": output.format or self.output_format,
            "reasoning_effort": output.effort,
        }
        if self.thinking:
            chat["reasoning_effort"] = "none" if self.thinking.type == "disabled" else output.effort or "medium"
        if self.tool_choice:
            chat["tool_choice"] = {"type": self.tool_choice.type, "name": self.tool_choice.name}
            chat["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        return chat | self.options

    def without_effect(self) -> list[str]:
        lacking = [built_in_label(tool) for tool in self.tools if not _is_function(tool)]
        return self.passed_over + lacking + ["budget_tokens"] * bool(self.thinking and self.thinking.budget_tokens)

    def _messages(self) -> list[Json]:
        turns = Turns()
        turns.add_parts("system", _parts(self.system))
        for turn in self.messages:
            for block in [TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content:
                match block:
                    case ThinkingBlock(thinking):
                        turns.add_reasoning(thinking)
                    case CallBlock(id, name, arguments):
                        turns.add_call(id, name, arguments)
                    case ResultBlock(call_id, content, is_error):
                        turns.add_result(call_id, [text_part("Error:")] * bool(is_error) + _parts(content or ""))
                    case TextBlock() | ImageBlock() | DocumentBlock():
                        turns.add_parts(turn.role, _parts([block]))
        return turns.messages


class MessagesBody(CountingBody, kw_only=True):
    max_tokens: int


def _is_function(tool: Json) -> bool:
    """Tell a client's own tool from one that Anthropic defines, whose schema is never sent."""
    return tool.get("type") in (None, "custom")


def _parts(content: str | Sequence[Shown]) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else [_part(block) for block in content]


def _part(block: Shown) -> Part:
    if isinstance(block, TextBlock):
        return text_part(block.text)
    if isinstance(block, DocumentBlock):
        return text_part("\n".join(filter(None, [block.title, block.context, block.source.data])))
    source = block.source
    return picture_part(source.url if isinstance(source, PictureUrl) else f"data:;base64,{source.data}")
