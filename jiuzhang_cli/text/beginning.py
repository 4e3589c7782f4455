"""From a request to its empty answer. All that the model cannot do is refused here, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.tokenizers.continuation import begun_part
from jiuzhang_cli.declared import chosen_seed, options_of
from jiuzhang_cli.errors import PastContext, UsageError
from jiuzhang_cli.models.text import longest_short_text
from jiuzhang_cli.multimodal.prompts import Prompt
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.channels import Channels, channel_format
from jiuzhang_cli.text.chats import forbids_reasoning
from jiuzhang_cli.text.choices import Choices
from jiuzhang_cli.text.generation_config import Bans
from jiuzhang_cli.text.lookahead import SHORTEST_ANSWER
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import DEFAULT_MAX_TOKENS, NO_LIMIT, TextRequest
from jiuzhang_cli.text.sampling import Sampler, Sampling
from jiuzhang_cli.text.streaming import TextStream
from jiuzhang_cli.text.thinking import Thinking, marks_in

if TYPE_CHECKING:
    from jiuzhang_cli.editing.language import Place
    from jiuzhang_cli.text.tools.calls import Calls

# This much of a prompt's end is enough to show a mark of reasoning, and to tokenise a choice in place.
END_TOKENS = 16


def begin_answer(
    model: TextModel,
    request: TextRequest,
    scores_prompt: bool = False,
    seed: int | None = None,
    keep: "Sequence[Place]" = (),
    tokenised: Prompt | None = None,
) -> Answer:
    """Make the request's answer. With `scores_prompt`, its `logprobs` cover the prompt. A `seed` replaces its own.

    Its `edits` gather the ponds that are named in `keep`. A caller that has the prompt `tokenised` may give it.
    """
    seed = chosen_seed(request.seed) if seed is None else seed
    prompt, pictures = tokenised or model.prompt(request, seed)
    thinking = _thinking(model, request, prompt)
    bans = model.generation_config.bans
    if thinking and forbids_reasoning(request):
        ending, banned = thinking.without_reasoning(model.tokenizer)
        prompt = [*prompt, *ending]
        bans = reduce(Bans.with_token, banned, bans)
    _check(model, request, prompt)
    sampling = model.generation_config.sampling(request)
    schema_guard = None if request.schema is None else model.schema_compiler.guard(request.schema)
    calls = _calls(model, request, [seed, *prompt])
    calls_open_in_text = calls is not None and not isinstance(thinking, Channels)  # and not in a message's header
    guard = calls.first_guard(schema_guard) if calls and (calls_open_in_text or calls.is_required) else schema_guard
    openings = calls.opening_filter(at_start_only=request.schema is not None) if calls and calls_open_in_text else None
    if request.tools and not calls and (opening := _call_token(model)) is not None:  # earlier calls might tempt it
        bans = bans.with_token(opening)
    may_reason = thinking is not None and thinking.phase != "answer"

    max_tokens = request.max_tokens or DEFAULT_MAX_TOKENS
    if max_tokens == NO_LIMIT:
        max_tokens = model.architecture.context
    looks_ahead = model.can_look_ahead and not request.no_lookahead and max_tokens >= SHORTEST_ANSWER
    choices = None
    if request.choice:
        if not may_reason:
            _refuse_sampling(request)
        choices = _choices(model, request, prompt, max_tokens)
        if not may_reason:  # so that no cache is kept for tokens that cannot come
            max_tokens = choices.longest
            looks_ahead = False

    is_dry = model.session.dry  # then no token is real, so nothing may end the answer early
    stream = TextStream(
        tokenizer=model.tokenizer if model.has_tokenizer else None,
        continued=prompt if _continues(request, "reasoning", "answer") else [],
        stops=() if is_dry else request.stop,
        thinking=thinking,
        openings=None if is_dry else openings,
    )
    answer = Answer(
        prompt_ids=prompt,
        max_tokens=max_tokens,
        context=model.architecture.context,
        longest_short_text=longest_short_text(model.architecture),
        eos_ids=() if request.ignore_eos or is_dry else model.eos_ids,
        sampler=Sampler(sampling, seed, prompt),
        bans=bans,
        stream=stream,
        guard=None if is_dry else guard,
        logprob_count=request.logprobs or 0,
        looks_ahead=looks_ahead,
        pictures=pictures,
        calls=None if is_dry else calls,
        choices=None if is_dry else choices,
        thinking=thinking,
        hides_reasoning=request.hide_reasoning,
        allows_cut=request.allow_cut,
        scores_prompt=scores_prompt,
    )
    return _with_edits(answer, model, request, keep) if request.edit or keep else answer


def _with_edits(answer: Answer, model: TextModel, request: TextRequest, keep: "Sequence[Place]") -> Answer:
    from jiuzhang_cli.text.editing import SequenceEdits

    edits = SequenceEdits(model.architecture, request.edit, len(answer.prompt_ids), answer.positions, keep)
    if keep and answer.choices and answer.choices.longest > 1:
        raise UsageError("`keep` follows one sequence, and each `choice` of several tokens is a branch of it.")
    looks_ahead = answer.looks_ahead and not edits.editor.is_watching
    scores_prompt = answer.scores_prompt or edits.needs_every_logit
    return replace(answer, edits=edits, looks_ahead=looks_ahead, scores_prompt=scores_prompt)


def _check(model: TextModel, request: TextRequest, prompt: list[int]) -> None:
    vocabulary = model.architecture.vocabulary
    context = model.architecture.context
    if not prompt:
        raise UsageError("The prompt has no tokens.")
    if len(prompt) >= context:
        raise PastContext(f"The prompt is {len(prompt)} tokens, and the model's context is {context}. Shorten it.")
    if max(prompt) >= vocabulary:
        raise UsageError(f"Token id {max(prompt)} is outside the model's vocabulary of {vocabulary}.")
    if request.logprobs and request.logprobs > vocabulary:
        raise UsageError(f"`logprobs={request.logprobs}` is more than the model's vocabulary of {vocabulary}.")
    if request.logit_bias and (highest := max(map(int, request.logit_bias))) >= vocabulary:
        raise UsageError(f"`logit_bias` has token id {highest}, outside the model's vocabulary of {vocabulary}.")
    if request.stop and not model.has_tokenizer:
        raise UsageError(f"`stop` cannot take effect: {model.source.name} has no tokenizer.")


def _calls(model: TextModel, request: TextRequest, id_source: list[int]) -> "Calls | None":
    """Prepare to follow the answer's tool calls, if it may make any."""
    if not (request.callable_tools and model.chat_template):
        return None
    from jiuzhang_cli.text.tools.calls import Calls, toolbox_for
    from jiuzhang_cli.text.tools.prompting import call_format

    form = call_format(model.chat_template, request)
    toolbox = toolbox_for(model.schema_compiler, form, request.callable_tools)
    is_single = request.parallel_tool_calls is False or isinstance(request.tool_choice, dict)
    return Calls(toolbox, request.must_call, is_single, id_source)


def _call_token(model: TextModel) -> int | None:
    """Find the token with which the model opens a call, if it has one."""
    from jiuzhang_cli.text.tools.prompting import format_of

    form = format_of(model.chat_template) if model.chat_template else None
    return model.tokenizer.added_tokens.get(form.opening) if form else None


def _thinking(model: TextModel, request: TextRequest, prompt: list[int]) -> Thinking | None:
    """Prepare to tell the reasoning from the answer, if this is a chat with a thinking model."""
    template = model.chat_template if request.is_chat else None
    if template and (form := channel_format(template)):
        return Channels(form, model.tokenizer, request, prompt)
    marks = marks_in(template.text) if template else None
    if marks is None:
        if request.hide_reasoning:
            raise UsageError("`hide_reasoning` cannot take effect: this is not a chat with a thinking model.")
        return None
    added = model.tokenizer.added_tokens
    opening_token = next((token for spelling, token in added.items() if marks.opening.startswith(spelling)), None)
    if _continues(request, "reasoning", "answer"):  # then the assistant's own words hide the last mark
        last_mark = marks.opening if _continues(request, "reasoning") else marks.closing
        return Thinking(marks, opening_token, last_mark, continues=True)
    return Thinking(marks, opening_token, _end_of(model, prompt))


def _continues(request: TextRequest, *parts: str) -> bool:
    """Say whether the new text goes on from raw text, or from one of these parts of the assistant's last message."""
    return not request.is_chat or begun_part(request.chat, request.template_arg or {}) in parts


def _refuse_sampling(request: TextRequest) -> None:
    """Refuse sampling options for a choice with no reasoning before it, in which nothing is drawn at random."""
    for name in options_of(Sampling):
        says_greedy = name == "temperature" and request.temperature == 0
        if request.is_set(name) and not says_greedy:
            raise UsageError(f"`{name}` cannot take effect: `choice` takes the likeliest.")


def _choices(model: TextModel, request: TextRequest, prompt: list[int], max_tokens: int) -> Choices:
    continued = _end_of(model, prompt) if _continues(request, "answer") else ""
    choices = Choices.tokenised(request.choice, model.tokenizer, continued)
    room = min(max_tokens, model.architecture.context - len(prompt))
    if choices.longest > room:
        raise UsageError(f"A `choice` is {choices.longest} tokens, and `max_tokens` and the context leave {room}.")
    return choices


def _end_of(model: TextModel, prompt: list[int]) -> str:
    return model.tokenizer.decode(prompt[-END_TOKENS:], skip_special_tokens=False)
