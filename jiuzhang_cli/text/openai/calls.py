"""From the body of a call to our own requests. A body is data alone: it can name no file."""

from dataclasses import dataclass
from typing import Any

from jiuzhang_cli.declared import options_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.request_body import body_options
from jiuzhang_cli.text.sampling import without_filters

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
ORIGIN = "The request"
COMPLETION_TOKENS = 16  # OpenAI's default there
MOST_TOP_LOGPROBS = 20
# Keys of a completion alone, each with the value at which it is off.
NEUTRAL_IN_COMPLETION = {"best_of": 1, "suffix": ""}
# Our options that a body may set under their own names. A schema is taken only as JSON.
OPTIONS = [name for name, rules in options_of(TextRequest).items() if name == "schema" or not rules.names_files]
CHAT_OPTIONS = [name for name in OPTIONS if name not in ("prompt", "ids", "raw")]
COMPLETION_OPTIONS = [name for name in CHAT_OPTIONS if name not in ("system", "template_arg", "hide_reasoning")]


@dataclass(frozen=True, kw_only=True)
class Call:
    is_chat: bool
    options: list[dict[str, Any]]  # of each prompt's `TextRequest`
    top_logprobs: int | None  # None if no log-probabilities are wanted
    echo: bool = False
    only_prompt: bool = False  # no tokens are wanted, though one is made

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.top_logprobs is not None

    @property
    def defaults(self) -> dict[str, Any]:
        """The API's own, where they are not ours."""
        return {} if self.is_chat else {"max_tokens": COMPLETION_TOKENS}

    def requests(self) -> list[TextRequest]:
        return [TextRequest(**self.defaults | options) for options in self.options]


def read_call(url: Any, body: Any) -> Call:
    if url not in (CHAT, COMPLETION):
        raise UsageError(f"`url` must be {CHAT} or {COMPLETION}.")
    if not isinstance(body, dict):
        raise UsageError(f"{ORIGIN} must be a JSON object.")
    given = {key: value for key, value in body.items() if value is not None}
    return _chat_call(given) if url == CHAT else _completion_call(given)


def switch(body: dict[str, Any], key: str) -> bool:
    value = body.get(key)
    if not isinstance(value, bool | None):
        raise UsageError(f"`{key}` must be true or false.")
    return bool(value)


def _chat_call(body: dict[str, Any]) -> Call:
    messages = body.get("messages")
    if not isinstance(messages, list):
        raise UsageError('`messages` must be a list like [{"role": "user", "content": "Hello"}].')
    top = _top_count(body, "top_logprobs")
    if top and not switch(body, "logprobs"):
        raise UsageError("`top_logprobs` cannot take effect unless `logprobs` is true.")
    top = (top or 0) if switch(body, "logprobs") else None
    handled = ["logprobs", "top_logprobs"]
    if body.get("tools") == []:
        handled += ["tools", "tool_choice"]
    options = _options(body, handled, CHAT_OPTIONS, top)
    return Call(is_chat=True, options=[options | {"messages": messages}], top_logprobs=top)


def _completion_call(body: dict[str, Any]) -> Call:
    for key in ("messages", "top_logprobs"):
        if key in body:
            raise UsageError(f"`{key}` belongs to {CHAT}.")
    top = _top_count(body, "logprobs")
    only_prompt = type(body.get("max_tokens")) is int and body["max_tokens"] == 0
    switched_off = [key for key, off in NEUTRAL_IN_COMPLETION.items() if body.get(key) == off]
    handled = ["prompt", "logprobs", "echo", *switched_off]
    options = _options(body | {"max_tokens": 1} if only_prompt else body, handled, COMPLETION_OPTIONS, top)
    each = [options | prompt for prompt in _prompts(body.get("prompt"))]
    return Call(is_chat=False, options=each, top_logprobs=top, echo=switch(body, "echo"), only_prompt=only_prompt)


def _prompts(given: Any) -> list[dict[str, Any]]:
    """A prompt is text or a list of token ids, and a call may have a list of them."""

    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)

    prompts = [given] if isinstance(given, str) or is_ids(given) else given
    if not (prompts and isinstance(prompts, list) and all(isinstance(one, str) or is_ids(one) for one in prompts)):
        raise UsageError("`prompt` must be text, a list of token ids, or a list of either.")
    return [{"prompt": prompt, "raw": True} if isinstance(prompt, str) else {"ids": prompt} for prompt in prompts]


def _top_count(body: dict[str, Any], key: str) -> int | None:
    count = body.get(key)
    if count is not None and not (type(count) is int and 0 <= count <= MOST_TOP_LOGPROBS):
        raise UsageError(f"`{key}` must be a whole number from 0 to {MOST_TOP_LOGPROBS}.")
    return count


def _options(body: dict[str, Any], handled: list[str], known: list[str], top: int | None) -> dict[str, Any]:
    """What the body sets beside the `handled` keys, which the caller has read. `top` is the call's `top_logprobs`."""
    options = body_options({key: value for key, value in body.items() if key not in handled}, known, ORIGIN)
    if options.get("temperature") == 0:  # clients send filters whatever the temperature
        options = without_filters(options)
    return options if top is None else options | {"logprobs": max(top, 1)}
