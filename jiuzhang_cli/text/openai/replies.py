"""Answers in the shapes of OpenAI's API, whole or as the chunks of a stream."""

import time
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import uuid4

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.engine import Ticket
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.streaming import HALF_A_CHARACTER

Json = dict[str, Any]
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class Progress(NamedTuple):
    """A part of one answer. It counts the answer's tokens, which another thread may be adding to."""

    start: int
    end: int
    is_last: bool


class Reply:
    def __init__(self, call: Call, model: str, tokenizer: Tokenizer) -> None:
        self.call = call
        self.tokenizer = tokenizer
        self.heading = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._written: dict[int, int] = {}  # characters so far, by prompt

    def whole(self, tickets: Sequence[Ticket]) -> Json:
        choices = [
            self._choice(index, ticket.answer, Progress(0, len(ticket.answer.token_ids), True), "message")
            for index, ticket in enumerate(tickets)
        ]
        kind = "chat.completion" if self.call.is_chat else "text_completion"
        return self.heading | {"object": kind, "choices": choices, "usage": self._usage(tickets)}

    def chunk(self, index: int, answer: Answer, progress: Progress) -> Json:
        return self._chunk_heading() | {"choices": [self._choice(index, answer, progress, "delta")]}

    def usage_chunk(self, tickets: Sequence[Ticket]) -> Json:
        return self._chunk_heading() | {"choices": [], "usage": self._usage(tickets)}

    def _chunk_heading(self) -> Json:
        return self.heading | {"object": "chat.completion.chunk" if self.call.is_chat else "text_completion"}

    def _usage(self, tickets: Sequence[Ticket]) -> Json:
        prompt = sum(len(ticket.answer.prompt_ids) for ticket in tickets)
        written = 0 if self.call.only_prompt else sum(len(ticket.answer.token_ids) for ticket in tickets)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(ticket.shared_tokens for ticket in tickets)},
        }

    def _choice(self, index: int, answer: Answer, progress: Progress, message_key: str) -> Json:
        tokens = slice(0, 0) if self.call.only_prompt else slice(progress.start, progress.end)
        choice: Json = {"index": index, "finish_reason": None}
        if progress.is_last:
            choice["finish_reason"] = "length" if self.call.only_prompt else FINISH_REASONS[str(answer.finish_reason)]
        if progress.is_last and answer.choices:
            choice["choices"] = answer.choices.as_json()
        if self.call.is_chat:
            return choice | {message_key: _message(answer, tokens), "logprobs": self._chat_logprobs(answer, tokens)}
        echoes = self.call.echo and progress.start == 0
        text = "".join(answer.pieces[tokens])
        if echoes:
            prompt = self.call.options[index].get("prompt") or self.tokenizer.decode(answer.prompt_ids, False)
            text = prompt + text
        return choice | {"text": text, "logprobs": self._completion_logprobs(index, answer, tokens, echoes)}

    def _chat_logprobs(self, answer: Answer, tokens: slice) -> Json | None:
        if self.call.top_logprobs is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            text = self._spelling(token)
            return {"token": text, "logprob": logprob, "bytes": None if HALF_A_CHARACTER in text else [*text.encode()]}

        rows = zip(answer.token_ids[tokens], answer.token_logprobs[tokens], answer.logprobs[tokens], strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in best[: self.call.top_logprobs]]}
            for token, logprob, best in rows
        ]
        return {"content": content}

    def _completion_logprobs(self, index: int, answer: Answer, tokens: slice, echoes: bool) -> Json | None:
        if self.call.top_logprobs is None:
            return None
        ids = answer.token_ids[tokens]
        logprobs: list[Any] = answer.token_logprobs[tokens]
        likeliest: list[Any] = answer.logprobs[tokens]
        if echoes:  # nothing predicts the first token
            ids = answer.prompt_ids + ids
            logprobs = [None, *answer.prompt_token_logprobs, *logprobs]
            likeliest = [None, *answer.prompt_logprobs, *likeliest]
        spellings = [self._spelling(token) for token in ids]
        offsets = list(accumulate(map(len, spellings), initial=self._written.get(index, 0)))
        self._written[index] = offsets.pop()
        top = [pairs and self._by_spelling(pairs[: self.call.top_logprobs]) for pairs in likeliest]
        return {"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets}

    def _by_spelling(self, pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Of tokens that are spelled alike, as parts of characters are, the likeliest stands."""
        found: dict[str, float] = {}
        for token, logprob in pairs:
            found.setdefault(self._spelling(token), logprob)
        return found

    def _spelling(self, token: int) -> str:
        """As it reads after a word. Some tokenizers drop the space from the start of a text."""
        word_ids, word = self._any_word
        return self.tokenizer.decode([*word_ids, token], False).removeprefix(word)

    @cached_property
    def _any_word(self) -> tuple[list[int], str]:
        ids = self.tokenizer.encode("a", add_special_tokens=False)
        return ids, self.tokenizer.decode(ids)


def _message(answer: Answer, tokens: slice) -> Json:
    thinking = answer.thinking
    if thinking is None:
        return {"role": "assistant", "content": "".join(answer.pieces[tokens])}
    message = {"role": "assistant", "content": "".join(thinking.answer_pieces[tokens])}
    reasoning = "" if answer.hides_reasoning else "".join(thinking.reasoning_pieces[tokens])
    return message | {"reasoning_content": reasoning} if reasoning else message
