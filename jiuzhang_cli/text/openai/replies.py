"""Answers in the shapes of OpenAI's API, whole or as the chunks of a stream."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

from jiuzhang_cli.checkpoints.tokenizers.long_text import opening_ids
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.text.events import Event, Finished, Reasoning, Started, Text, TextResult, Token, joined, shown_text
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.streaming import HALF_A_CHARACTER, Detokeniser

Json = dict[str, Any]
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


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
        self._results: list[TextResult] = []  # of the answers that have been given whole

    def whole(self, answers: Sequence[Sequence[Event]]) -> Json:
        """Reply with all the events of each prompt's answer."""
        choices = [self._choice(index, events, "message") for index, events in enumerate(answers)]
        kind = "chat.completion" if self.call.is_chat else "text_completion"
        return self.heading | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, events: Sequence[Event]) -> Json:
        """Reply with the next events of one prompt's answer."""
        return self._chunk_heading() | {"choices": [self._choice(index, events, "delta")]}

    def usage_chunk(self) -> Json:
        return self._chunk_heading() | {"choices": [], "usage": self._usage()}

    def _chunk_heading(self) -> Json:
        return self.heading | {"object": "chat.completion.chunk" if self.call.is_chat else "text_completion"}

    def _usage(self) -> Json:
        prompt = sum(len(result.prompt_ids) for result in self._results)
        written = 0 if self.call.only_prompt else sum(len(result.token_ids) for result in self._results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(result.shared_tokens for result in self._results)},
        }

    def _choice(self, index: int, events: Sequence[Event], message_key: str) -> Json:
        started = events[0] if isinstance(events[0], Started) else None
        choice: Json = {"index": index, "finish_reason": None}
        if isinstance(events[-1], Finished):
            choice |= self._ending(events[-1].result)
        if self.call.only_prompt:
            events = ()
        tokens = [event for event in events if isinstance(event, Token)]
        if self.call.is_chat:
            message = {"role": "assistant"} if started else {}  # clients join a stream's roles as they do its text
            message["content"] = joined(events, Text)
            if reasoning := joined(events, Reasoning):
                message["reasoning_content"] = reasoning
            return choice | {message_key: message, "logprobs": self._chat_logprobs(tokens)}
        echo = ""
        if started and self.call.echo:
            echo = self.call.options[index].get("prompt") or self.tokenizer.decode(started.prompt_ids, False)
        if started:
            self._offsets[index] = Offsets(Detokeniser(self.tokenizer.decode, started.prompt_ids), len(echo))
        logprobs = self._completion_logprobs(index, tokens, started if self.call.echo else None)
        return choice | {"text": echo + shown_text(events), "logprobs": logprobs}

    def _ending(self, result: TextResult) -> Json:
        self._results.append(result)
        ending: Json = {"finish_reason": "length" if self.call.only_prompt else FINISH_REASONS[result.finish_reason]}
        return ending | {"choices": result.choices} if result.choices else ending

    def _chat_logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if self.call.top_logprobs is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            text = self._spelling(token)
            return {"token": text, "logprob": logprob, "bytes": None if HALF_A_CHARACTER in text else [*text.encode()]}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in best[: self.call.top_logprobs]]}
            for token, logprob, best in tokens
        ]
        return {"content": content}

    def _completion_logprobs(self, index: int, tokens: list[Token], echoed: Started | None) -> Json | None:
        """List these tokens, after those of the prompt if that is `echoed`."""
        if self.call.top_logprobs is None:
            return None
        offsets = self._offsets[index].of([token.id for token in tokens])
        spellings: list[str] = []
        unscored: list[Any] = []
        if echoed:  # nothing predicts the first token
            offsets = self._prompt_offsets(index, echoed.prompt_ids) + offsets
            spellings = [self._spelling(echoed.prompt_ids[0])]
            unscored = [None]
            tokens = echoed.scores + tokens
        return {
            "tokens": spellings + [self._spelling(token.id) for token in tokens],
            "token_logprobs": unscored + [token.logprob for token in tokens],
            "top_logprobs": unscored
            + [self._by_spelling(token.likeliest[: self.call.top_logprobs]) for token in tokens],
            "text_offset": offsets,
        }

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
