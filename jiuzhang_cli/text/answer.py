"""One answer as it grows: from each row of logits to a token, its text, and whether to go on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jiuzhang_cli.errors import CutShort, RunError, UsageError
from jiuzhang_cli.multimodal.prompts import Pictures, Script, Splice
from jiuzhang_cli.text.choices import Choices
from jiuzhang_cli.text.events import (
    Event,
    FinishReason,
    Reasoning,
    Started,
    Text,
    TextResult,
    Token,
    joined,
    shown_text,
)
from jiuzhang_cli.text.generation_config import Bans
from jiuzhang_cli.text.sampling import Sampler, relative_weights, with_likeliest
from jiuzhang_cli.text.streaming import TextStream
from jiuzhang_cli.text.thinking import Parts, Thinking

if TYPE_CHECKING:
    from jiuzhang_cli.text.editing import SequenceEdits
    from jiuzhang_cli.text.schemas.guard import EitherGuard, Guard
    from jiuzhang_cli.text.tools.calls import Calls


@dataclass(eq=False, kw_only=True)
class Answer:
    """One answer as it grows.

    It asks the engine for one thing at a time: to read its `ids`, and give it the logits after the `wanted` one.
    """

    prompt_ids: list[int]
    max_tokens: int
    context: int  # the model's, which the prompt and the answer share
    longest_short_text: int  # past this many tokens, the model reads all of them with other frequencies
    eos_ids: Collection[int]
    sampler: Sampler
    bans: Bans
    stream: TextStream
    guard: "Guard | EitherGuard | None"  # binds the answer from its start, until any call opens
    logprob_count: int
    looks_ahead: bool
    pictures: Pictures | None = None  # in the prompt
    script: Script | None = None
    choices: Choices | None = None
    calls: "Calls | None" = None
    thinking: Thinking | None = None
    hides_reasoning: bool = False
    allows_cut: bool = False
    scores_prompt: bool = False
    edits: "SequenceEdits | None" = None

    def __post_init__(self) -> None:
        self.ids = list(self.prompt_ids)  # it only grows, but each choice that is weighed has a new list
        self.wanted = 0 if self.scores_prompt else len(self.ids) - 1
        self.token_ids: list[int] = []
        self.events: list[Event] = []
        self.finish_reason: FinishReason | None = None
        self._prompt_scores: list[Token] = []

    @property
    def most_tokens(self) -> int:
        """Count the tokens that the answer may have: `max_tokens`, or fewer where the context ends first."""
        return min(self.max_tokens, self.context - len(self.prompt_ids))

    @property
    def most_passes(self) -> int:
        """Count the passes that may follow the prompt: one a token, and one for each choice of several tokens."""
        return self.most_tokens + sum(len(ids) > 1 for ids in (self.choices.ids if self.choices else ()))

    @property
    def positions(self) -> int:
        """Count the most tokens that its sequence can come to hold. The last token is never fed back."""
        return len(self.prompt_ids) + self.most_tokens - 1

    @property
    def is_long(self) -> bool:
        return len(self.ids) > self.longest_short_text

    @property
    def longest_reading(self) -> int:
        """Count the most tokens that are read in one go: the prompt, or the whole text once that becomes long."""
        becomes_long = len(self.prompt_ids) <= self.longest_short_text < self.positions
        return self.longest_short_text if becomes_long else len(self.prompt_ids)

    @property
    def cached_ids(self) -> list[int]:
        """Give the prompt as a cache knows it. Edits change its first id, so that it shares with no other run."""
        first, *others = self.prompt_ids
        return [self.edits.first_key(first) if self.edits else first, *others]

    @property
    def splices(self) -> Sequence[Splice]:
        return self.pictures.splices if self.pictures else ()

    @property
    def is_constrained(self) -> bool:
        """Say whether a schema, a required call or a list of choices limits what follows any reasoning."""
        return bool(self.guard or self.choices)

    @property
    def binding(self) -> "Guard | EitherGuard | None":
        """Return the guard that limits the next token, if any does."""
        if self.calls and self.calls.is_open:
            return self.calls.binding
        return self.guard if self.is_answering else None

    @property
    def most_guesses(self) -> int:
        """Count the guesses that could be of use. The step that checks them gives one token more."""
        is_choosing = self.choices and (self.choices.unweighed or self.is_answering)
        return self.most_tokens - len(self.token_ids) - 1 if self.looks_ahead and not is_choosing else 0

    def take(self, logits: np.ndarray) -> None:
        """Use the finite logits that were wanted, and add what comes of them to the `events`."""
        self.wanted += 1
        if self.wanted < len(self.prompt_ids):
            self._prompt_scores.append(self._scored(self.prompt_ids[self.wanted], logits))
            return
        if not self.events:
            self.events.append(Started(self.prompt_ids, self._prompt_scores))
        token = self.script.dictated(logits) if self.script else self._token_before_constrained_answer(logits)
        if token is None and self.choices and self.is_answering:
            self._weigh(self.choices, logits)
        else:
            self._extend(self.sampler.choose(logits, self._allowed(len(logits))) if token is None else token, logits)

    def result(self, **of_the_run: Any) -> TextResult:
        """Make the result. The keywords are its fields that only the engine knows."""
        assert self.finish_reason
        scored = [event for event in self.events if isinstance(event, Token)] if self.logprob_count else []
        return TextResult(
            prompt_ids=self.prompt_ids,
            text=shown_text(self.events),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            stop_string=self.stream.stop_string,
            reasoning=joined(self.events, Reasoning) if self.thinking and not self.hides_reasoning else None,
            answer=joined(self.events, Text) if self.thinking else None,
            tool_calls=[call._asdict() for call in self.calls.whole] if self.calls else None,
            choices=self.choices.as_json() if self.choices else None,
            logprobs=[token.likeliest for token in scored] or None,
            token_logprobs=[token.logprob for token in scored] or None,
            seed=self.sampler.seed,
            edits=(self.edits.texts or None) if self.edits else None,
            **of_the_run,
        )

    def _scored(self, token: int, logits: np.ndarray) -> Token:
        return Token(token, *with_likeliest(logits, token, self.logprob_count)) if self.logprob_count else Token(token)

    def _extend(self, token: int, logits: np.ndarray) -> None:
        self.ids.append(token)
        self.token_ids.append(token)
        self.events.append(self._scored(token, logits))
        if not (self.calls and self.calls.is_open):
            self._extend_text(token)
        elif token not in self.eos_ids:
            self.events += self.calls.take(token)
        if self.calls and self.calls.is_open:
            has_ended = self.calls.has_ended or token in self.eos_ids
            self.finish_reason = "tool_calls" if has_ended else self._limit_reached()
        if self.finish_reason:
            self._check_whole()

    def _extend_text(self, token: int) -> None:
        self.finish_reason = self._ending_at(token)
        self._say(self.stream.add(None if token in self.eos_ids else token, is_last=self.finish_reason is not None))
        if self.stream.stop_string:
            self.finish_reason = "stop"
        elif self.calls and self.stream.opened:
            self.events += self.calls.open(*self.stream.opened)
            if self.thinking:
                self.thinking.start_answer()

    def _weigh(self, choices: Choices, logits: np.ndarray) -> None:
        """Ask for the logits of the next token that is to be weighed, or else end with the likeliest choice."""
        if len(self.token_ids) + choices.longest > self.most_tokens:
            raise CutShort(f"The reasoning left no room for the choices. {self._advice}.")
        choices.weigh(logits)
        if not choices.unweighed:
            best = choices.likeliest()
            self.token_ids += choices.ids[best]
            self.events += [*map(Token, choices.ids[best]), Text(choices.texts[best])]
            self.finish_reason = "stop"
            return
        index, place = choices.unweighed[0]
        if place == 1:
            self.ids = [*self.prompt_ids, *self.token_ids, *choices.ids[index][:-1]]
            self.wanted = len(self.prompt_ids) + len(self.token_ids)

    @property
    def is_answering(self) -> bool:
        return self.thinking is None or self.thinking.phase == "answer"

    def _token_before_constrained_answer(self, logits: np.ndarray) -> int | None:
        """Let a thinking model open its reasoning, or leave a space after it, if it finds that likeliest."""
        if not (self.is_constrained and self.thinking) or self.thinking.is_reasoning or self.is_answering:
            return None
        likeliest = int(self.sampler.biased(logits).argmax())
        if self.thinking.may_put_off_answer(likeliest, self.stream.text_of(likeliest)):
            return likeliest
        self.thinking.start_answer()
        return None

    def _say(self, parts: Parts) -> None:
        """Turn text into events. A constrained answer is shown alone, so that a script can parse it."""
        if parts.marked and not self.hides_reasoning:
            self.events.append(Reasoning(parts.reasoning, "" if self.is_constrained else parts.marked))
        if parts.answer and not (self.calls and self.calls.is_required):  # then it is only a cut opening
            self.events.append(Text(parts.answer))

    def _allowed(self, vocabulary: int) -> np.ndarray | None:
        """Say of each token whether it may come next. None allows them all."""
        allowed = guard.allowed() if (guard := self.binding) else None
        if self.thinking and (only := self.thinking.next_tokens()):
            allowed = np.zeros(vocabulary, bool)
            allowed[only] = True
        banned = list(self.bans.banned(self.prompt_ids, self.token_ids, self.eos_ids)) if self.bans else []
        if self.is_constrained and not self.is_answering:  # the answer is still to come
            banned += self.eos_ids
        if banned:
            allowed = np.ones(vocabulary, bool) if allowed is None else allowed
            allowed[[token for token in banned if 0 <= token < vocabulary]] = False
            if not allowed.any():
                raise RunError("The model's generation config bans every token that could come next.")
        return allowed

    def _ending_at(self, token: int) -> FinishReason | None:
        """Tell any schema or script of the token, and give the reason if the answer ends with it."""
        if token in self.eos_ids:
            return "eos"
        steering = self.guard if self.guard and self.is_answering else self.script
        if steering:
            steering.take(token)
        if steering and steering.is_complete:
            return "stop"
        return self._limit_reached()

    def _limit_reached(self) -> FinishReason | None:
        if len(self.token_ids) == self.most_tokens:
            return "length" if self.most_tokens == self.max_tokens else "context"
        return None

    @property
    def _advice(self) -> str:
        return "Raise `max_tokens`" if self.most_tokens == self.max_tokens else "Shorten the prompt"

    def _check_whole(self) -> None:
        count = len(self.token_ids)
        if self.allows_cut and self.finish_reason in ("length", "context"):
            return
        if self.is_constrained and not self.is_answering:
            raise CutShort(f"The reasoning was cut short at {count} tokens, before any answer. {self._advice}.")
        if self.calls and self.calls.is_unfinished:
            raise CutShort(f"A tool call was cut short at {count} tokens. {self._advice}.")
        if self.calls and self.calls.is_open:
            return
        if self.is_constrained and self.finish_reason in ("length", "context"):
            raise CutShort(f"The JSON was cut short at {count} tokens. {self._advice}, or bound the schema's lengths.")
        if self.guard and self.guard.validator:
            self.guard.validator.check(joined(self.events, Text))


class Foresight:
    """Picks tokens from a drafter's logits as the answer would pick from its own, with the same random numbers."""

    def __init__(self, answer: Answer) -> None:
        self.eos_ids = answer.eos_ids
        self.sampler = answer.sampler.copy()
        self.guard = guard.copy() if (guard := answer.binding) else None
        self.has_ended = False

    def choose(self, logits: np.ndarray) -> tuple[int, float] | None:
        """Give the next token and the drafter's confidence in it, or None if the answer would have ended.

        The logits may be those of only the vocabulary's first tokens.
        """
        if self.has_ended:
            return None
        try:
            allowed = self.guard.allowed()[: len(logits)] if self.guard else None
            if allowed is not None:
                logits = np.where(allowed, logits, -np.inf)
                if not allowed.any():
                    return None
            token = self.sampler.choose(logits)
            if self.guard and token not in self.eos_ids:
                self.guard.take(token)
        except UsageError:  # the schema fails on this guess, which the answer may never come to
            return None
        self.has_ended = token in self.eos_ids or bool(self.guard and self.guard.is_complete)
        weights = relative_weights(logits, self.sampler.settings.temperature or 1)
        return token, float(weights[token] / weights.sum())
