"""What is asked of a text model, checked before any model is consulted."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from jiuzhang_cli.checkpoints.tokenizers.continuation import begun_part
from jiuzhang_cli.declared import as_list, converted, option, options_of, seed_option
from jiuzhang_cli.editing import edit_option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.multimodal.given_pictures import Picture, decoded_picture, read_pictures
from jiuzhang_cli.text.messages import Message, picture_places, read_messages
from jiuzhang_cli.text.sampling import Filters, Sampling
from jiuzhang_cli.text.schemas.reading import read_schema
from jiuzhang_cli.text.tools.definitions import Tool, ToolChoice, callable_tools, read_tool_choice, read_tools
from jiuzhang_cli.text_input import checked_json, checked_text, json_or_file

if TYPE_CHECKING:
    from PIL.Image import Image

    from jiuzhang_cli.editing.language import Edit

DEFAULT_MAX_TOKENS = 512
NO_LIMIT = -1  # as `max_tokens`, and as in llama.cpp
MOST_CHOICES = 1000
BEGUN_JSON = re.compile(r"\A(```\w*\s*)?[{\[]|[{\[]\Z")  # a bracket at either end, or just inside a code fence


def read_stops(given: Any) -> tuple[str, ...]:
    """Refuse a number, which may be meant as a token's id as well as its digits."""
    stops = as_list(given)
    if not all(isinstance(stop, str) for stop in stops):
        raise UsageError("`stop` must be text, or a list of texts.")
    return tuple(checked_text(stop, "`stop`") for stop in stops)


def read_ids(ids: Any) -> tuple[int, ...]:
    """Read token ids from a sequence, or from text such as 1,2,3."""
    text = ",".join(map(str, ids)) if isinstance(ids, list | tuple) else str(ids)
    parts = [part for part in re.split(r"[,\s]+", text.strip().strip("[]")) if part]
    if not parts or not all(re.fullmatch("[0-9]{1,18}", part) for part in parts):
        raise UsageError("`ids` takes token ids separated by commas, such as 1,2,3.")
    return tuple(map(int, parts))


def read_template_arguments(given: Any) -> dict[str, Any]:
    """Read a template's variables from a mapping, or from KEY=VALUE pairs."""
    pairs = given.items() if isinstance(given, Mapping) else map(_template_argument, as_list(given))
    variables: dict[str, Any] = {}
    for key, value in pairs:
        if not str(key).isidentifier() or key == "messages":
            raise UsageError(f"`template_arg` takes KEY=VALUE, and {key!r} cannot be a KEY.")
        if variables.setdefault(key, value) != value:
            raise UsageError(f"`template_arg` gives {key} two values. Drop one.")
    checked_json(variables, "`template_arg`")
    return variables


def _template_argument(pair: Any) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is JSON where it can be, so that false is false, and otherwise text."""
    key, equals, value = checked_text(str(pair), "`template_arg`").partition("=")
    if not equals or not isinstance(pair, str):
        raise UsageError(f"`template_arg` takes KEY=VALUE, not {str(pair)[:40]!r}.")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except RecursionError as error:
        raise UsageError(f"`template_arg` {key} is JSON nested too deeply.") from error
    except ValueError:
        return key, value


def _as_given(value: Any) -> Any:
    """Leave `messages` for `check` to read, since a saved request also sets other options."""
    return value


@dataclass(frozen=True, kw_only=True)
class TextRequest(Sampling):
    """What to answer, and how.

    The prompt is `ids`, or `raw` text, or else a chat: `system`, `messages` and `prompt`, in that order.
    """

    prompt: str | None = option("The text to answer.", "PROMPT")
    max_tokens: int | None = option(
        f"Stop after this many; -1 has no limit. Default: {DEFAULT_MAX_TOKENS}.", "N", short="-n", least=NO_LIMIT
    )
    system: str | None = option("The system message.", "TEXT")
    image: tuple[Picture, ...] = option(
        "A picture to ask about. Repeatable.", "FILE", default=(), read=read_pictures, names_files=True, repeatable=True
    )
    raw: bool = option("Continue the prompt as it is, with no chat template.", default=False)
    messages: tuple[Message, ...] | None = option(
        "A conversation or a request, as OpenAI's JSON.", "FILE", read=_as_given, names_files=True
    )
    tools: tuple[Tool, ...] | None = option(
        "Tools that the model may call, as JSON.", "FILE", read=read_tools, names_files=True
    )
    tool_choice: ToolChoice | None = option("auto, none, required or a tool's name.", "NAME", read=read_tool_choice)
    parallel_tool_calls: bool | None = option("If false, an answer makes one call at most.")
    ids: tuple[int, ...] | None = option("The prompt as token ids.", "1,2,3", read=read_ids)
    template_arg: dict[str, Any] | None = option(
        "A chat template variable. Repeatable.", "KEY=VALUE", read=read_template_arguments, repeatable=True
    )
    stop: tuple[str, ...] = option(
        "End before this text. Repeatable.", "TEXT", default=(), read=read_stops, repeatable=True
    )
    ignore_eos: bool = option("Go on past the model's end token.", default=False)
    logprobs: int | None = option("In the JSON, each token's K likeliest.", "K", least=1)
    schema: dict[str, Any] | None = option(
        "Answer only in JSON that fits this schema.", "FILE|JSON", read=read_schema, names_files=True
    )
    choice: tuple[str, ...] = option("Answer with the likeliest of these. Repeatable.", "TEXT", default=())
    allow_cut: bool = option("Take JSON or a call that is cut short as no error.", default=False)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = option(
        "How hard a thinking model thinks."
    )
    hide_reasoning: bool = option("Give only what a thinking model writes after its reasoning.", default=False)
    no_lookahead: bool = option("Check no guessed tokens. The answer is the same.", default=False)
    edit: "tuple[Edit, ...]" = edit_option()
    seed: int | None = seed_option()

    def check(self) -> None:
        if self.messages is not None:
            self._read_messages()
        super().check()
        if self.max_tokens == 0:
            raise UsageError("`max_tokens` must be at least 1, or -1 for no limit, not 0.")
        self.refuse_together("ids", "prompt", "messages", "system", "template_arg", "tools", "image")
        self.refuse_together("raw", "messages", "system", "template_arg", "tools", "image")
        if self.callable_tools:
            self.refuse_together("tools", "choice", "ignore_eos")
        if self.schema is not None and (self.stop or self.ignore_eos):
            ending = "stop" if self.stop else "ignore_eos"
            raise UsageError(f"`schema` and `{ending}` cannot be used together. Drop one.")
        if self.schema is not None and self._has_begun_json:
            raise UsageError(
                "`schema` binds a whole JSON value, and the assistant's last message begins one. Drop one."
            )
        self.refuse_together("choice", "schema", "stop", "ignore_eos", "logprobs")
        if len(self.choice) == 1 or len(self.choice) > MOST_CHOICES:
            raise UsageError(f"`choice` must be given from 2 to {MOST_CHOICES:,} times, once for each answer.")
        if "" in self.stop:
            raise UsageError("`stop` cannot be empty.")
        if self.system is not None and self.messages and self.messages[0]["role"] == "system":
            raise UsageError("`system` and the system message in `messages` cannot be used together. Drop one.")
        if (places := picture_places(self.messages or ())) not in (0, len(self.image)):
            raise UsageError(f"`messages` has places for {places} pictures, and `image` gives {len(self.image)}.")
        if self.prompt is not None and not (self.prompt if self.raw else self.prompt.strip()):
            raise UsageError("The prompt is empty.")

    @property
    def is_chat(self) -> bool:
        return not self.raw and self.ids is None

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """Return the `tools` that the `tool_choice` lets the model call."""
        return callable_tools(self.tools or (), self.tool_choice)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def chat(self) -> list[Message]:
        """List every message in order: `system`, then `messages`, then `prompt`."""
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        question = [] if self.prompt is None else [{"role": "user", "content": self.prompt}]
        return [*opening, *(self.messages or ()), *question]

    @property
    def _has_begun_json(self) -> bool:
        if begun_part(self.chat, self.template_arg or {}) != "answer":
            return False
        return bool(BEGUN_JSON.search(self.chat[-1]["content"].strip()))

    def with_pictures_read(self, budget: int | None) -> Self:
        if not self.image:
            return self
        return replace(self, image=tuple(decoded_picture(picture, budget) for picture in self.image))

    @property
    def pictures(self) -> tuple["Image", ...]:
        """Return `image`, once its pictures have been read. Unless placed, they go in the user's last turn."""
        return cast("tuple[Image, ...]", self.image)

    def _read_messages(self) -> None:
        """Read `messages`. If that is a whole saved request, its options fill in those that were not given."""
        messages, origin = json_or_file(self.messages, "messages")
        if isinstance(messages, dict):
            from jiuzhang_cli.text.openai.bodies import saved_options  # msgspec is slow to import

            self._fill_in(saved_options(messages, options_of(TextRequest), origin), origin)
            messages = messages.get("messages")
        self._set("messages", read_messages(messages, origin))

    def _fill_in(self, saved: dict[str, Any], origin: str) -> None:
        temperature = saved.get("temperature") if self.temperature is None else self.temperature
        for name, value in saved.items():
            is_idle = temperature == 0 and name in options_of(Filters)  # clients send filters whatever the temperature
            if not (self.is_set(name) or is_idle):
                try:
                    self._set(name, converted(options_of(TextRequest)[name], value))
                except UsageError as error:
                    raise UsageError(f"{origin}: {error}") from error
