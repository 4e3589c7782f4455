"""From the body of a call to our own requests. A body is data alone: it can name no file."""

from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.declared import RANDOM_SEED, options_of
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.request import NO_LIMIT, TextRequest
from jiuzhang_cli.text.sampling import without_filters

if TYPE_CHECKING:
    from jiuzhang_cli.text.openai.bodies import ChatBody, CompletionBody, TextBody

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
COMPLETION_TOKENS = 16  # OpenAI's default there
# A small file can hold a vast picture, and each answer decodes its own copy.
MOST_PIXELS = 100_000_000
MOST_IN_A_CALL = 100_000
# Our options that a body may set under their own names.
CHAT_OPTIONS = {name: rules for name, rules in options_of(TextRequest).items() if name not in ("prompt", "ids", "raw")}
OF_CHATS_ALONE = ("system", "template_arg", "hide_reasoning", "reasoning_effort")
COMPLETION_OPTIONS = {name: rules for name, rules in CHAT_OPTIONS.items() if name not in OF_CHATS_ALONE}


@dataclass(frozen=True, kw_only=True)
class Call:
    is_chat: bool
    options: list[dict[str, Any]]  # of each answer's `TextRequest`
    copies: int  # how many answers each prompt has, one after another
    top_logprobs: int | None  # None if no log-probabilities are wanted
    streams: bool
    streams_usage: bool
    passed_over: list[str]  # names for what it holds that has no effect here
    echo: bool = False
    only_prompt: bool = False  # no tokens are wanted, though one is made

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.top_logprobs is not None

    @property
    def defaults(self) -> dict[str, Any]:
        """Give the API's own defaults, where they are not ours."""
        return {"max_tokens": NO_LIMIT if self.is_chat else COMPLETION_TOKENS, "allow_cut": True}

    def requests(self) -> list[TextRequest]:
        """Make each answer's request. A prompt is checked once, since a long chat is slow to check `n` times."""
        requests: list[TextRequest] = []
        for index, options in enumerate(self.options):
            if index % self.copies:
                requests.append(_with_seed(requests[-1], options.get("seed")))
            else:
                requests.append(TextRequest(**self.defaults | options))
        return requests


def _with_seed(request: TextRequest, seed: int | None) -> TextRequest:
    """Copy a request with another seed. `dataclasses.replace` would check all of it again."""
    twin = copy(request)
    vars(twin).update(TextRequest.converted_keywords({"seed": seed}))
    return twin


def read_call(url: Any, body: dict[str, Any]) -> Call:
    from jiuzhang_cli.text.openai.bodies import ChatBody, CompletionBody  # a batch of our own rows needs no msgspec

    if url == CHAT:
        return _chat_call(ChatBody.read(body, CHAT_OPTIONS))
    if url == COMPLETION:
        return _completion_call(CompletionBody.read(body, COMPLETION_OPTIONS))
    raise UsageError(f"`url` must be {CHAT} or {COMPLETION}.")


def _chat_call(body: "ChatBody") -> Call:
    from jiuzhang_cli.text.openai.bodies import MOST_TOP_LOGPROBS
    from jiuzhang_cli.text.openai.contents import STAMP_NAME, Contents

    if body.top_logprobs and body.logprobs is not True:
        raise UsageError("`top_logprobs` cannot take effect unless `logprobs` is true.")
    if not 0 <= (body.top_count or 0) <= MOST_TOP_LOGPROBS:
        raise UsageError(f"`logprobs` must be true, false or a count up to {MOST_TOP_LOGPROBS}.")
    contents = Contents(body.messages)
    prompt: dict[str, Any] = {"messages": contents.messages}
    if contents.pictures:
        prompt["image"] = contents.pictures
    if body.n * sum(picture.width * picture.height for picture in contents.pictures) > MOST_PIXELS:
        raise UsageError(f"The pictures of `messages` have over {MOST_PIXELS:,} pixels in all. Scale them down.")
    body.passed_over += body.lacking_tools + [STAMP_NAME] * contents.had_stamp
    body.passed_over += body.reasoning.passed_over if body.reasoning else []
    return _call(body, [prompt], body.top_count, is_chat=True)


def _completion_call(body: "CompletionBody") -> Call:
    length = {} if body.max_tokens is None else {"max_tokens": body.max_tokens or 1}
    prompts = [prompt | length for prompt in body.prompts()]
    return _call(body, prompts, body.logprobs, is_chat=False, echo=body.echo, only_prompt=body.max_tokens == 0)


def _call(body: "TextBody", prompts: list[dict[str, Any]], top: int | None, **of_its_kind: bool) -> Call:
    if len(prompts) * body.n > MOST_IN_A_CALL:
        raise UsageError(f"`prompt` and `n` ask for more than {MOST_IN_A_CALL:,} answers.")
    shared = body.keywords()
    if shared.get("temperature") == 0:  # clients send filters whatever the temperature
        shared = without_filters(shared)
    if top is not None:
        shared["logprobs"] = max(top, 1)
    seed = shared.get("seed", RANDOM_SEED)
    seeds = [{} if seed == RANDOM_SEED else {"seed": seed + number} for number in range(body.n)]
    return Call(
        options=[shared | prompt | own_seed for prompt in prompts for own_seed in seeds],
        copies=body.n,
        top_logprobs=top,
        streams=body.stream,
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        passed_over=body.passed_over,
        **of_its_kind,
    )
