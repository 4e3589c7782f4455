"""Answers in the shapes of OpenAI's API, whole or as the chunks of a stream."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple
from uuid import uuid4

from jiuzhang_cli.checkpoints.tokenizers.long_text import opening_ids
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.engine import Ticket
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.streaming import HALF_A_CHARACTER, Detokeniser

Json = dict[str, Any]
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class Progress(NamedTuple):
    """A part of one answer. It counts the answer's tokens, which another thread may be adding to."""

    start: int
    end: int
    is_last: bool


class Offsets:
    """Where each token starts in a text. The tokens of one character all start with it."""

    def __init__(self, detokeniser: Detokeniser, start: int = 0) -> None:
        self.detokeniser = detokeniser
        self.characters = start

    def of(self, ids: Sequence[int]) -> list[int]:
        """For the text's next tokens."""
        offsets = []
        for token in ids:
            offsets.append(self.characters)
            self.characters += len(self.detokeniser.add(token))
        return offsets


class Reply:
    def __init__(self, call: Call, model: str, tokenizer: Tokenizer) -> None:
        self.call = call
        self.tokenizer = tokenizer
        self.heading = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._offsets: dict[int, Offsets] = {}  # of each prompt's answer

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
            role = {} if progress.start else {"role": "assistant"}  # clients join a stream's roles as they do its text
            message = role | _contents(answer, tokens)
            return choice | {message_key: message, "logprobs": self._chat_logprobs(answer, tokens)}
        echoes = self.call.echo and progress.start == 0
        echo = ""
        if echoes:
            echo = self.call.options[index].get("prompt") or self.tokenizer.decode(answer.prompt_ids, False)
        text = echo + "".join(answer.pieces[tokens])
        logprobs = self._completion_logprobs(index, answer, tokens, echo if echoes else None)
        return choice | {"text": text, "logprobs": logprobs}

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

    def _completion_logprobs(self, index: int, answer: Answer, tokens: slice, echo: str | None) -> Json | None:
        """`echo` is the prompt's text, if that comes before these tokens."""
        if self.call.top_logprobs is None:
            return None
        ids = answer.token_ids[tokens]
        logprobs: list[Any] = answer.token_logprobs[tokens]
        likeliest: list[Any] = answer.logprobs[tokens]
        if index not in self._offsets:
            self._offsets[index] = Offsets(Detokeniser(self.tokenizer.decode, answer.prompt_ids), len(echo or ""))
        offsets = self._offsets[index].of(ids)
        if echo is not None:  # nothing predicts the first token
            ids = answer.prompt_ids + ids
            offsets = self._prompt_offsets(index, answer.prompt_ids) + offsets
            logprobs = [None, *answer.prompt_token_logprobs, *logprobs]
            likeliest = [None, *answer.prompt_logprobs, *likeliest]
        spellings = [self._spelling(token) for token in ids]
        top = [pairs and self._by_spelling(pairs[: self.call.top_logprobs]) for pairs in likeliest]
        return {"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets}

    def _prompt_offsets(self, index: int, ids: Sequence[int]) -> list[int]:
        """A prompt that was given as text is echoed without the BOS that its ids start with."""
        unwritten = len(opening_ids(self.tokenizer)) if "prompt" in self.call.options[index] else 0
        with_controls = Detokeniser(partial(self.tokenizer.decode, skip_special_tokens=False), [])
        return [0] * unwritten + Offsets(with_controls).of(ids[unwritten:])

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


def _contents(answer: Answer, tokens: slice) -> Json:
    thinking = answer.thinking
    if thinking is None:
        return {"content": "".join(answer.pieces[tokens])}
    message = {"content": "".join(thinking.answer_pieces[tokens])}
    reasoning = "" if answer.hides_reasoning else "".join(thinking.reasoning_pieces[tokens])
    return message | {"reasoning_content": reasoning} if reasoning else message
