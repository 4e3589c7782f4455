"""The bodies of OpenAI's chats and completions, and the options of our own requests that they set."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jiuzhang_cli.checkpoints.tokenizers.continuation import begun_part
from jiuzhang_cli.declared import Option, as_list
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.messages import read_messages, text_of
from jiuzhang_cli.text.openai.declaring import Body, typed

MOST_TOP_LOGPROBS = 20
MOST_COPIES = 128
# These say who asks, and how the answer is billed, kept or hurried. Some are llama.cpp's and Ollama's.
HARMLESS: tuple[str, ...] = (
    *("id", "user", "metadata", "store", "service_tier", "safety_identifier", "moderation", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive"),
    *("id_slot", "timings_per_token", "return_progress", "include_obfuscation"),
)
PENALTIES = ("presence_penalty", "frequency_penalty")

Json = dict[str, Any]
TopCount = Annotated[int, Meta(ge=0, le=MOST_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers, which clients discard
    continuous_usage_stats: bool | None = None


class ReasoningSettings(Struct, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    enabled: bool | None = None  # OpenRouter's switch
    # These choose among the ways of OpenAI's own models.
    context: Any = None
    experimental: Any = None
    generate_summary: Any = None
    mode: Any = None

    @property
    def our_effort(self) -> Effort | None:
        if self.enabled is None:
            return self.effort
        return (self.effort or "medium") if self.enabled else "none"

    @property
    def passed_over(self) -> list[str]:
        names = ("context", "experimental", "generate_summary", "mode")
        return [f"reasoning.{name}" for name in names if getattr(self, name) is not None]


class AllowedTools(Struct):
    mode: Literal["auto", "required", "none"]
    tools: list[Json]


class TextBody(Body, kw_only=True):
    """What chats and completions share."""

    harmless = HARMLESS
    other_names = {
        "max_completion_tokens": "max_tokens",
        "n_predict": "max_tokens",
        "stop_sequences": "stop",
        "repeat_penalty": "repetition_penalty",
        "chat_template_kwargs": "template_arg",
        "response_format": "schema",
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_COPIES)] = 1
    stop: str | list[str] | None = None
    schema: Json | None = None
    modalities: tuple[Literal["text"]] = ("text",)

    def keywords(self) -> Json:
        """Give the keywords of our own request, less its prompt and its `logprobs`."""
        keywords = dict(self.options)
        if self.stop is not None:
            keywords["stop"] = [stop for stop in as_list(self.stop) if stop]
        if self.schema not in (None, {"type": "text"}):
            keywords["schema"] = self.schema
        if keywords.get("choice"):  # which refuses any penalty, and clients send zeros unasked
            return {name: value for name, value in keywords.items() if name not in PENALTIES or value}
        return keywords


class CompletionBody(TextBody, kw_only=True):
    advice = dict.fromkeys(("messages", "top_logprobs"), "It belongs to /v1/chat/completions.")

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = None  # which may be 0 here
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Json]:
        """Give each prompt's keywords. A prompt is text or a list of token ids, and a body may have a list of them."""
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if any(isinstance(prompt, int) or prompt == [] for prompt in prompts):
            raise UsageError("`prompt` must be text, a list of token ids, or a list of either.")
        return [{"prompt": prompt, "raw": True} if isinstance(prompt, str) else {"ids": prompt} for prompt in prompts]


class ChatBody(TextBody, kw_only=True):
    harmless = (*HARMLESS, "verbosity", "web_search_options")
    advice = dict.fromkeys(("functions", "function_call"), "Use `tools`.")

    messages: list[Any]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    logprobs: bool | int | None = None  # a switch, or as our own option a count
    top_logprobs: TopCount = 0
    reasoning: ReasoningSettings | None = None
    enable_thinking: bool | None = None
    # vLLM's and llama.cpp's ways to say whether the last message is continued, or a new turn begun.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def top_count(self) -> int | None:
        """Count the rivals of each token that are wanted, or give None if no log-probabilities are."""
        if not self.logprobs:
            return self.top_logprobs or None
        if self.logprobs is True:
            return self.top_logprobs
        return self.logprobs

    @property
    def lacking_tools(self) -> list[str]:
        """Name the tools that another server would run itself, such as a web search. They are passed over."""
        return [built_in_label(tool) for tool in self.tools or () if not _is_function(tool)]

    def keywords(self) -> Json:
        keywords = super().keywords() | self._tool_keywords()
        if self.system is not None:
            keywords["system"] = text_of(self.system, "`system`")
        effort = self.reasoning and self.reasoning.our_effort
        if effort and keywords.setdefault("reasoning_effort", effort) != effort:
            raise UsageError("`reasoning` and `reasoning_effort` differ. Drop one.")
        switches = {"enable_thinking": self.enable_thinking, "add_generation_prompt": self._begins_turn()}
        if variables := {name: value for name, value in switches.items() if value is not None}:
            keywords["template_arg"] = variables | keywords.get("template_arg", {})
        return keywords

    def _tool_keywords(self) -> Json:
        tools = self.tools and [tool for tool in self.tools if _is_function(tool)]
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed: AllowedTools = typed("tool_choice", choice.get("allowed_tools", choice), AllowedTools)
            names = [_name_of(tool) for tool in allowed.tools]
            tools = [tool for tool in tools or () if _name_of(tool) in names]
            offered = [_name_of(tool) for tool in tools]
            if any(_is_function(tool) and _name_of(tool) not in offered for tool in allowed.tools):
                raise UsageError("`tool_choice` allows a function that is not one of the `tools`.")
            choice = allowed.mode
        return {name: value for name, value in (("tools", tools), ("tool_choice", choice)) if value is not None}

    def _begins_turn(self) -> bool | None:
        """Give the template's `add_generation_prompt`, or None to leave that to the last message."""
        if not self.continue_final_message:
            is_unsaid = self.continue_final_message is None and self.add_generation_prompt is None
            return None if is_unsaid else self.add_generation_prompt is not False
        if self.add_generation_prompt:
            raise UsageError("`continue_final_message` and `add_generation_prompt` cannot both be true.")
        if begun_part(read_messages(self.messages[-1:], "`messages`"), {}) is None:
            raise UsageError("`continue_final_message` is set, and the last message is not the assistant's text.")
        return None


def saved_options(saved: Json, known: Mapping[str, Option], origin: str) -> Json:
    """Give the options that a chat's body sets when it has been saved to a file, by our keywords."""
    try:
        body = ChatBody.read(saved, known)
        if body.n > 1:
            raise UsageError("`n` must be 1, since a command writes one answer.")
        if body.lacking_tools:
            raise UsageError(f"`tools` has the {body.lacking_tools[0]}. Only functions can be called.")
        keywords = body.keywords()
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from error
    return keywords if body.top_count is None else keywords | {"logprobs": body.top_count or 1}


def built_in_label(tool: Json) -> str:
    """Name a built-in tool for the log, by a short, plain word of its type.

    Refuse a tool of the client's own that is no function, since the client counts on the model to call it.
    """
    kind = tool.get("type")
    if kind in (None, "custom", "function") or "function" in tool:
        raise UsageError("`tools` has a tool of your own that is no function in this API's form. Declare it as one.")
    return "tool " + re.sub(r"[^A-Za-z0-9_.-]", "?", str(kind)[:40])


def _is_function(tool: Json) -> bool:
    return tool.get("type") in (None, "function") or "input_schema" in tool


def _name_of(tool: Json) -> Any:
    function = tool.get("function")
    return (function if isinstance(function, dict) else tool).get("name")
