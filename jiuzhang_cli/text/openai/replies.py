"""Answers in the shapes of OpenAI's chats and completions, whole or as the chunks of a stream."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from jiuzhang_cli.checkpoints.tokenizers.continuation import begun_part
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer, opening_ids
from jiuzhang_cli.text.events import (
    CallArguments,
    CallBegun,
    Event,
    Finished,
    Reasoning,
    Started,
    Text,
    TextResult,
    Token,
    ToolCall,
    joined,
    shown_text,
)
from jiuzhang_cli.text.messages import read_messages
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.openai.spelling import Spelling
from jiuzhang_cli.text.streaming import Detokeniser

Json = dict[str, Any]
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length", "tool_calls": "tool_calls"}
END_OF_STREAM = "[DONE]"


def without_cut_call(events: Sequence[Event]) -> list[Event]:
    """Drop a call that was never finished, so that a whole reply has only calls that can be run."""
    whole = max((index for index, event in enumerate(events) if isinstance(event, ToolCall)), default=0)
    return [*events[:whole], *(event for event in events[whole:] if not isinstance(event, CallBegun | CallArguments))]


class Usage:
    """Counts the tokens of one answer as its events go by."""

    def __init__(self) -> None:
        self.prompt = 0
        self.cached = 0  # of the prompt's, known once the answer has ended
        self.written = 0
        self.reasoning = 0  # of those written

    def add(self, event: Event) -> None:
        match event:
            case Started(prompt_ids):
                self.prompt = len(prompt_ids)
            case Token():
                self.written += 1
            case Reasoning():
                self.reasoning = self.written
            case Finished(result):
                self.cached = result.shared_tokens


class Offsets:
    """Where each token starts in a text. The tokens of one character all start with it."""

    def __init__(self, detokeniser: Detokeniser, start: int = 0) -> None:
        self.detokeniser = detokeniser
        self.characters = start

    def of(self, ids: Sequence[int]) -> list[int]:
        """Give the place in the text at which each of its next tokens starts."""
        offsets = []
        for token in ids:
            offsets.append(self.characters)
            self.characters += len(self.detokeniser.add(token))
        return offsets


class Reply:
    def __init__(self, call: Call, model: str, tokenizer: Tokenizer) -> None:
        self.call = call
        self.tokenizer = tokenizer
        self.spelling = Spelling(tokenizer)
        self.heading = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        # These three are by the answer's index.
        self._usages = [Usage() for _ in call.options]
        self._offsets: dict[int, Offsets] = {}
        self._begun_calls = Counter[int]()

    def whole(self, answers: Sequence[Sequence[Event]]) -> Json:
        """Reply with all the events of each answer."""
        choices = [self._choice(index, without_cut_call(events), False) for index, events in enumerate(answers)]
        kind = "chat.completion" if self.call.is_chat else "text_completion"
        return self.heading | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        """Reply with the next events of one answer."""
        yield self._chunk_heading() | {"choices": [self._choice(index, events, True)]}

    def last_chunks(self) -> Iterator[Json | str]:
        if self.call.streams_usage:
            yield self._chunk_heading() | {"choices": [], "usage": self._usage()}
        yield END_OF_STREAM

    def failure_chunks(self, error_body: Json) -> Iterator[Json]:
        yield error_body

    def _chunk_heading(self) -> Json:
        return self.heading | {"object": "chat.completion.chunk" if self.call.is_chat else "text_completion"}

    def _usage(self) -> Json:
        """Count each prompt once, however many answers it has."""
        firsts = self._usages[:: self.call.copies]
        prompt = sum(usage.prompt for usage in firsts)
        written = 0 if self.call.only_prompt else sum(usage.written for usage in self._usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached for usage in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning for usage in self._usages)},
        }

    def _choice(self, index: int, events: Sequence[Event], is_chunk: bool) -> Json:
        for event in events:
            self._usages[index].add(event)
        started = events[0] if isinstance(events[0], Started) else None
        choice: Json = {"index": index, "finish_reason": None}
        if isinstance(events[-1], Finished):
            choice |= self._ending(events[-1].result)
        if self.call.only_prompt:
            events = ()
        tokens = [event for event in events if isinstance(event, Token)]
        if self.call.is_chat:
            said = {"delta": self._delta(index, events)} if is_chunk else {"message": self._message(index, events)}
            return choice | said | {"logprobs": self._chat_logprobs(tokens, started is not None)}
        echo = ""
        if started and self.call.echo:
            echo = self.call.options[index].get("prompt") or self.tokenizer.decode(started.prompt_ids, False)
        if started:
            self._offsets[index] = Offsets(Detokeniser(self.tokenizer.decode, started.prompt_ids), len(echo))
        logprobs = self._completion_logprobs(index, tokens, started if self.call.echo else None)
        return choice | {"text": echo + shown_text(events), "logprobs": logprobs}

    def _ending(self, result: TextResult) -> Json:
        ending: Json = {"finish_reason": "length" if self.call.only_prompt else FINISH_REASONS[result.finish_reason]}
        return ending | {"choices": result.choices} if result.choices else ending

    def _delta(self, index: int, events: Sequence[Event]) -> Json:
        """Give what the events add to a message. The role comes once, since clients join roles as they do text."""
        delta: Json = {"role": "assistant"} if isinstance(events[0], Started) else {}
        delta["content"] = joined(events, Text)
        if reasoning := joined(events, Reasoning):
            delta["reasoning_content"] = reasoning
        if calls := self._call_deltas(index, events):
            delta["tool_calls"] = calls
        return delta

    def _message(self, index: int, events: Sequence[Event]) -> Json:
        message = self._delta(index, events)
        message.update(refusal=None, annotations=[])
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return message

    def _call_deltas(self, index: int, events: Sequence[Event]) -> list[Json]:
        """Give one entry for each call that the events begin or go on with."""
        deltas: list[Json] = []
        for event in events:
            if isinstance(event, CallBegun):
                function = {"name": event.name, "arguments": ""}
                number = self._begun_calls[index]
                deltas.append({"index": number, "id": event.id, "type": "function", "function": function})
                self._begun_calls[index] += 1
            elif isinstance(event, CallArguments):
                deltas = deltas or [{"index": self._begun_calls[index] - 1, "function": {"arguments": ""}}]
                deltas[-1]["function"]["arguments"] += event.text
        return deltas

    def _chat_logprobs(self, tokens: Sequence[Token], is_start: bool) -> Json | None:
        if self.call.top_logprobs is None:
            return None
        opens_text = is_start and not self._continues_message()
        return {"content": self.spelling.entries(tokens, self.call.top_logprobs, opens_text), "refusal": None}

    def _continues_message(self) -> bool:
        options = self.call.options[0]
        last = read_messages(options["messages"][-1:], "`messages`")
        return begun_part(last, options.get("template_arg", {})) in ("reasoning", "answer")

    def _completion_logprobs(self, index: int, tokens: list[Token], echoed: Started | None) -> Json | None:
        """List these tokens, after those of the prompt if that is `echoed`."""
        if self.call.top_logprobs is None:
            return None
        offsets = self._offsets[index].of([token.id for token in tokens])
        spellings: list[str] = []
        unscored: list[Any] = []
        if echoed:  # nothing predicts the first token
            offsets = self._prompt_offsets(index, echoed.prompt_ids) + offsets
            spellings = [self.spelling.text_of(echoed.prompt_ids[0])]
            unscored = [None]
            tokens = echoed.scores + tokens
        return {
            "tokens": spellings + [self.spelling.text_of(token.id) for token in tokens],
            "token_logprobs": unscored + [token.logprob for token in tokens],
            "top_logprobs": unscored
            + [self.spelling.by_text(token.likeliest[: self.call.top_logprobs]) for token in tokens],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, index: int, ids: Sequence[int]) -> list[int]:
        """Give each prompt token's place in the echo. A prompt that came as text is echoed without its BOS."""
        unwritten = len(opening_ids(self.tokenizer)) if "prompt" in self.call.options[index] else 0
        with_controls = Detokeniser(partial(self.tokenizer.decode, skip_special_tokens=False), [])
        return [0] * unwritten + Offsets(with_controls).of(ids[unwritten:])
