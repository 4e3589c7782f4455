"""One answer as it grows: from each row of logits to a token, its text, and whether to go on."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jiuzhang_cli.errors import CutShort, RunError
from jiuzhang_cli.multimodal.prompts import PicturePlans, Pictures, Script
from jiuzhang_cli.text.choices import Choices
from jiuzhang_cli.text.generation_config import Bans
from jiuzhang_cli.text.logprobs import check_finite, with_likeliest
from jiuzhang_cli.text.lookahead import Drafter
from jiuzhang_cli.text.result import FinishReason
from jiuzhang_cli.text.sampling import Sampler
from jiuzhang_cli.text.streaming import TextStream
from jiuzhang_cli.text.thinking import Thinking

if TYPE_CHECKING:
    from jiuzhang_cli.text.schemas.guard import SchemaGuard


@dataclass(eq=False, kw_only=True)
class Answer:
    prompt_ids: list[int]
    max_tokens: int
    context: int  # the model's, which the prompt and the answer share
    eos_ids: Collection[int]
    sampler: Sampler
    bans: Bans
    stream: TextStream
    guard: "SchemaGuard | None"
    logprob_count: int
    drafter: Drafter | None
    pictures: Pictures | None = None  # in the prompt
    script: Script | None = None
    choices: Choices | None = None
    thinking: Thinking | None = None
    hides_reasoning: bool = False
    scores_prompt: bool = False

    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    token_logprobs: list[float] = field(default_factory=list)
    # The same for each token of the prompt but the first, if it is scored.
    prompt_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    prompt_token_logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def most_tokens(self) -> int:
        return min(self.max_tokens, self.context - len(self.prompt_ids))

    @property
    def positions(self) -> int:
        """The most that its cache can come to hold. The last token is never fed back."""
        return len(self.prompt_ids) + self.most_tokens - 1

    @property
    def picture_plans(self) -> PicturePlans | None:
        return self.pictures.plans if self.pictures else None

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str | None:
        return "".join(self.thinking.reasoning_pieces) if self.thinking and not self.hides_reasoning else None

    @property
    def without_reasoning(self) -> str:
        return "".join(self.thinking.answer_pieces) if self.thinking else self.text

    @property
    def is_constrained(self) -> bool:
        """Whether a schema or a list of choices limits what follows any reasoning."""
        return bool(self.guard or self.choices)

    @property
    def waits_to_choose(self) -> bool:
        return self.choices is not None and self.choices.first_logits is not None

    def score_prompt(self, rows: Iterator[np.ndarray]) -> np.ndarray:
        """Takes the logits after each token of the prompt, and gives back the last."""
        for token in self.prompt_ids[1:]:
            logprob, likeliest = with_likeliest(next(rows), token, self.logprob_count)
            self.prompt_token_logprobs.append(logprob)
            self.prompt_logprobs.append(likeliest)
        return next(rows)

    def draft(self) -> list[int]:
        """Guesses at the next tokens. The step that checks them gives one token more than it has guesses."""
        return self.drafter.draft(self.most_tokens - len(self.token_ids) - 1) if self.drafter else []

    def extend(self, logits: np.ndarray) -> str:
        """Chooses the next token, and gives the text that became certain, which may be none.

        Where a choice comes next, it adds nothing, and the answer `waits_to_choose`.
        """
        check_finite(logits)
        token = self.script.dictated(logits) if self.script else self._token_before_constrained_answer(logits)
        if token is None and self.choices and self._is_answering:
            self._check_room_for(self.choices)
            self.choices.first_logits = logits.copy()
            return ""
        if token is None:
            token = self.sampler.choose(logits, self._allowed(len(logits)))
        self.token_ids.append(token)
        if self.drafter:
            self.drafter.add(token)
        if self.logprob_count:
            logprob, likeliest = with_likeliest(logits, token, self.logprob_count)
            self.token_logprobs.append(logprob)
            self.logprobs.append(likeliest)
        text = self._add_text(self._text_of(token))
        if self.finish_reason:
            self._check_whole()
        return text

    def choose(self, index: int) -> str:
        """Ends with one of the choices, spelled as it was given."""
        assert self.choices
        self.token_ids += self.choices.ids[index]
        self.finish_reason = "stop"
        for _ in self.choices.ids[index][1:]:  # every token has a piece
            self._add_text("")
        return self._add_text(self.choices.texts[index])

    @property
    def _is_answering(self) -> bool:
        return self.thinking is None or self.thinking.phase == "answer"

    def _token_before_constrained_answer(self, logits: np.ndarray) -> int | None:
        """A thinking model may open its reasoning, or leave a space after it, if that is what it finds likeliest."""
        if not (self.is_constrained and self.thinking) or self.thinking.is_reasoning or self._is_answering:
            return None
        likeliest = int(logits.argmax())
        if self.thinking.may_put_off_answer(likeliest, self.stream.text_of(likeliest)):
            return likeliest
        self.thinking.start_answer()
        return None

    def _add_text(self, text: str) -> str:
        """Gives what is shown of it. A constrained answer is shown alone, so that a script can parse it."""
        if self.thinking:
            answer = self.thinking.add(text, is_last=self.finish_reason is not None)
            text = answer if self.hides_reasoning or self.is_constrained else text
        self.pieces.append(text)
        return text

    def _allowed(self, vocabulary: int) -> np.ndarray | None:
        """Says of each token whether it may come next. None allows them all."""
        allowed = self.guard.allowed() if self.guard and self._is_answering else None
        banned = list(self.bans.banned(self.prompt_ids, self.token_ids, self.eos_ids)) if self.bans else []
        if self.is_constrained and not self._is_answering:  # the answer is still to come
            banned += self.eos_ids
        if banned:
            allowed = np.ones(vocabulary, bool) if allowed is None else allowed
            allowed[[token for token in banned if 0 <= token < vocabulary]] = False
            if not allowed.any():
                raise RunError("The model's generation config bans every token that could come next.")
        return allowed

    def _text_of(self, token: int) -> str:
        """Also decides whether the answer ends with this token."""
        text = ""
        if token in self.eos_ids:
            self.finish_reason = "eos"
        else:
            text = self.stream.add(token)
            steering = self.guard if self.guard and self._is_answering else self.script
            if steering:
                steering.take(token)
            if steering and steering.is_complete:
                self.finish_reason = "stop"
            elif len(self.token_ids) == self.most_tokens:
                self.finish_reason = "length" if self.most_tokens == self.max_tokens else "context"
        if self.finish_reason:
            text += self.stream.flush()
        if self.stream.stopped:
            self.finish_reason = "stop"
        return text

    @property
    def _advice(self) -> str:
        return "Raise `max_tokens`" if self.most_tokens == self.max_tokens else "Shorten the prompt"

    def _check_room_for(self, choices: Choices) -> None:
        if len(self.token_ids) + choices.longest > self.most_tokens:
            raise CutShort(f"The reasoning left no room for the choices. {self._advice}.")

    def _check_whole(self) -> None:
        count = len(self.token_ids)
        if self.is_constrained and not self._is_answering:
            raise CutShort(f"The reasoning was cut short at {count} tokens, before any answer. {self._advice}.")
        if self.is_constrained and self.finish_reason in ("length", "context"):
            raise CutShort(f"The JSON was cut short at {count} tokens. {self._advice}, or bound the schema's lengths.")
        if self.guard:
            self.guard.validator.check(self.text)
