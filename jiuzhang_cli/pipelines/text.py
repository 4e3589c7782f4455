"""Text generation: prefill the prompt in chunks, then decode a token at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.source import Source
from jiuzhang_cli.checkpoints.tokenizer import chat_template, read_tokenizer, render_chat, special_tokens
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.models.registry import text_architecture
from jiuzhang_cli.pipelines.decoding import Decoding
from jiuzhang_cli.pipelines.logprobs import top_logprobs
from jiuzhang_cli.pipelines.runtime import Runtime, Timings
from jiuzhang_cli.pipelines.sampling import Sampler, Sampling
from jiuzhang_cli.pipelines.streaming import Detokeniser, StopFilter

if TYPE_CHECKING:
    from jiuzhang_cli.pipelines.schema import SchemaGuard

# Scratch memory follows the chunk rather than the prompt.
PREFILL_CHUNK = 512


@dataclass(frozen=True)
class TextRequest:
    prompt_ids: Sequence[int]
    max_tokens: int = 512
    sampling: Sampling = Sampling()
    seed: int = 0
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int = 0
    schema: dict[str, Any] | None = None


@dataclass
class Completion:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["eos", "stop", "length", "context"] = "length"
    logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    timings: Timings = field(default_factory=Timings)


class TextModel:
    def __init__(self, source: Source, runtime: Runtime) -> None:
        if not source.find("config.json") and source.find("model_index.json"):
            raise ModelError(f"{source.name} is an image model. Use it with `jz gen-image`.")
        self.source, self.runtime = source, runtime
        self.config = source.config("config.json")
        self.architecture = text_architecture(self.config)
        self.generation_config = source.config("generation_config.json", optional=True)

    @cached_property
    def tokenizer(self) -> Any:
        return read_tokenizer(self.source)

    @cached_property
    def has_tokenizer(self) -> bool:
        return self.source.find("tokenizer.json") is not None

    @cached_property
    def eos_ids(self) -> set[int]:
        """The config, the generation config and the tokenizer can each name their own."""
        ids = {*self.config.items("eos_token_id", int, ()), *self.generation_config.items("eos_token_id", int, ())}
        token = self.has_tokenizer and special_tokens(self.source).get("eos_token")
        return ids | {self.tokenizer.token_to_id(token)} - {None} if token else ids

    def encode(self, text: str) -> list[int]:
        """Plain text, with whatever BOS the tokenizer adds."""
        return list(self.tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        tokenizer, template = self.tokenizer, chat_template(self.source)
        if template is None:
            raise UsageError(f"{self.source.name} has no chat template. Use --raw to continue plain text.")
        for name in variables:
            if name not in template:
                raise UsageError(f"--template-arg {name} cannot take effect: the chat template does not use it.")
        text = render_chat(template, messages, special_tokens(self.source) | dict(variables), self.source.name)
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def start(self, prompt_length: int, positions: int, rows: int = 1) -> Decoding:
        plan = self.architecture.plan(min(prompt_length, PREFILL_CHUNK), positions, rows)
        advice = "Lower -n, shorten the prompt, or try --quant or a smaller model."
        (weights,) = self.runtime.weights(self.source, [Part("model", [plan], self.architecture.unread)], advice)
        return Decoding(self.runtime.scheduler, self.runtime.scheduler.load(plan, weights))

    def generate(self, request: TextRequest, emit: Callable[[str], None] = lambda text: None) -> Completion:
        """`emit` is called once per token with the text that became certain, which may be none."""
        self._check(request)
        prompt, result = request.prompt_ids, Completion()
        budget = min(request.max_tokens, self.architecture.context - len(prompt))
        result.finish_reason = "length" if budget == request.max_tokens else "context"
        eos_ids = set() if request.ignore_eos or self.runtime.dry else self.eos_ids
        sampler = Sampler(request.sampling, request.seed, prompt)
        detokeniser = Detokeniser(self.tokenizer.decode if self.has_tokenizer else lambda ids: "", prompt)
        guard = self._guard(request.schema)
        stops, pieces = StopFilter(request.stops), []

        with result.timings.of("load"):
            decoding = self.start(len(prompt), len(prompt) + budget - 1)
        with result.timings.of("prefill"):
            logits = decoding.prefill(prompt)
        with result.timings.of("decode"):
            while len(result.token_ids) < budget and not stops.stopped:
                if result.token_ids:
                    logits = decoding.advance(result.token_ids[-1])[0]
                token = sampler.choose(logits, guard.allowed() if guard else None)
                result.token_ids.append(token)
                if request.logprobs:
                    result.logprobs.append(top_logprobs(logits, request.logprobs))
                if token in eos_ids:
                    result.finish_reason = "eos"
                    break
                pieces.append(stops.add(detokeniser.add(token)))
                emit(pieces[-1])
                if guard and guard.finishes_with(token):
                    result.finish_reason = "stop"
                    break
        if not stops.stopped:
            pieces.append(stops.add(detokeniser.flush()) + stops.flush())
            emit(pieces[-1])
        result.text = "".join(pieces)
        result.finish_reason = "stop" if stops.stopped else result.finish_reason
        return result

    def _guard(self, schema: dict[str, Any] | None) -> "SchemaGuard | None":
        if schema is None:
            return None
        from jiuzhang_cli.pipelines.schema import SchemaGuard

        guard = SchemaGuard(schema, self.tokenizer, self.architecture.vocabulary, self.eos_ids)
        return None if self.runtime.dry else guard

    def _check(self, request: TextRequest) -> None:
        prompt, vocabulary, context = request.prompt_ids, self.architecture.vocabulary, self.architecture.context
        if not prompt:
            raise UsageError("The prompt has no tokens.")
        if len(prompt) >= context:
            raise UsageError(f"The prompt is {len(prompt)} tokens, and the model's context is {context}. Shorten it.")
        if stray := [token for token in prompt if not 0 <= token < vocabulary]:
            raise UsageError(f"Token id {stray[0]} is outside the model's vocabulary of {vocabulary}.")
        if request.logprobs > vocabulary:
            raise UsageError(f"--logprobs {request.logprobs} is more than the model's vocabulary of {vocabulary}.")
        if request.stops and not self.has_tokenizer:
            raise UsageError(f"--stop cannot take effect: {self.source.name} has no tokenizer.")
