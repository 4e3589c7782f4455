"""A checkpoint's side that reads whole texts: an embedding model, or a ranker."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import MODULES, Source
from jiuzhang_cli.checkpoints.tokenizers.loader import load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.checkpoints.weight_files import TEXT, is_at_hand
from jiuzhang_cli.embeddings.reading import Reader, Tokens
from jiuzhang_cli.embeddings.recipe import PROMPT_NAMES, read_recipe
from jiuzhang_cli.embeddings.request import Embeddings, EmbedOptions, Ranked, Ranking, RankOptions
from jiuzhang_cli.errors import ModelError, UsageError, not_finite
from jiuzhang_cli.families.registry import PUBLISHED, TEXT_ARCHITECTURES
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.encoder import Encoder, Pack, encoder_architecture, is_classifier
from jiuzhang_cli.multimodal.runner import Runner
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.runtime.session import Session

MEMORY_ADVICE = "Shorten the longest text, or try a smaller model."
# A run reads about this many tokens. On a CPU, more would push its ponds out of the cache.
CPU_TOKENS = 1536
GPU_TOKENS = 16384
# Texts are tokenised this many at a time, since the library takes hundreds of bytes for each token.
TOKENISED_AT_ONCE = 512
# Models whose prompts are in their model cards, and not in their files.
PROMPTED_BY_CARD = re.compile(r"\b(bge|e5)\b", re.IGNORECASE)

# It is called once for each text that has been read.
Progress = Callable[[], None]


def ignore_progress() -> None:
    """Show no progress, as the library does unless it is asked to."""


@dataclass
class Encoding:
    """Texts that have been tokenised and checked. No weight has been touched for them yet."""

    texts: list[Tokens]
    prompt_tokens: int = 0
    shares_runs: bool = True  # or else each text has a run to itself, in order. The results are the same.

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    @property
    def ids(self) -> list[int]:
        return [index for text in self.texts for index in text.ids]

    @property
    def truncated(self) -> int:
        return sum(text.was_cut for text in self.texts)


class EmbeddingModel:
    def __init__(self, source: Source, session: Session) -> None:
        self.source = source
        self.session = session
        self.config = _encoder_config(source)
        self.architecture = encoder_architecture(self.config)
        self.ranks = is_classifier(self.config)
        if self.ranks and (labels := _label_count(self.config)) != 1:
            raise self.config.fault(f"this classifier has {labels} labels, and a ranker has one score")
        self.recipe = read_recipe(source, self.config, self.architecture.context, self.ranks)
        if source.stated_specs() and session.options.random_weights:
            raise UsageError(f"`random_weights` goes with a config, and {source.name} is a file of weights.")
        if session.options.draft not in ("auto", "none"):
            raise UsageError(f"`draft` cannot take effect: {source.name} writes no text.")
        if session.options.chat_template:
            raise UsageError(f"`chat_template` cannot take effect: {source.name} writes no text.")
        if session.options.lora:
            raise UsageError(f"`lora` is for models that write text. Merge it into the weights of {source.name}.")
        self.runner = Runner(source, session)
        self._part: Part | None = None
        self._has_noted_prompts = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.source)
        return tokenizer.lower_casing() if self.recipe.lower_cases else tokenizer

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.tokenizer, self.recipe.limit, self.source.name, self.session.device.threads)

    @property
    def dimensions(self) -> int:
        whole = self.architecture.width * len(self.recipe.poolings)
        return min(self.recipe.dimensions or whole, whole)

    def check_embeds(self) -> None:
        if self.ranks:
            raise ModelError(f"{self.source.name} is a ranker. Use it with `jz rank`, or `rank` in Python.")

    def check_ranks(self) -> None:
        if not self.ranks:
            raise ModelError(
                f"{self.source.name} is an embedding model, and not a cross-encoder. "
                "Use it with `jz embed`, or `embed` in Python."
            )

    def prompt(self, options: EmbedOptions) -> str:
        """Give what goes before each text."""
        if options.prefix is not None:
            return options.prefix
        if options.kind and self._hides_its_prompts and not self._has_noted_prompts:
            self._has_noted_prompts = True
            self.session.note(
                f"The files of {self.source.name} have no prompt for a query or a document. "
                "If its model card has one, give it as `prefix`."
            )
        return self.recipe.prompt_for(options.kind)

    def read_texts(self, texts: Sequence[str], options: EmbedOptions) -> Encoding:
        self.check_embeds()
        if (options.dimensions or 0) > self.dimensions:
            raise UsageError(f"`dimensions` can be at most {self.dimensions}, which is all that this model gives.")
        prompt = self.prompt(options)
        tokens = [
            self.reader.single(body, options.truncate, f"Text {number}" if len(texts) > 1 else "The text")
            for number, body in enumerate(self._bodies(texts, prompt), 1)
        ]
        return Encoding(tokens, self.reader.prompt_tokens(prompt))

    def read_pairs(
        self, query: str, documents: Sequence[str], options: RankOptions, names: Sequence[str] | None = None
    ) -> Encoding:
        """Tokenise the query with each document. A refusal calls a document by its name, or else by its number."""
        self.check_ranks()
        (first,) = self._bodies([query], self.recipe.default_prompt)
        names = names or [f"Document {number}" for number in range(1, len(documents) + 1)]
        bodies = zip(self._bodies(documents), names, strict=True)
        return Encoding(
            [self.reader.pair(first, body, options.truncate, f"{name}, with the query,") for body, name in bodies]
        )

    def embed(self, encoding: Encoding, options: EmbedOptions, progress: Progress = ignore_progress) -> Embeddings:
        vectors = np.empty((len(encoding.texts), self.architecture.width * len(self.recipe.poolings)), np.float32)
        for group, states in self._runs(encoding, progress):
            start = 0
            for index in group:
                end = start + len(encoding.texts[index].ids)
                vectors[index] = self.recipe.pooled(states[start:end], encoding.prompt_tokens)
                start = end
        return Embeddings(self._finished(_finite(vectors), options.dimensions), encoding.tokens, encoding.truncated)

    def rank(
        self, encoding: Encoding, documents: Sequence[str], options: RankOptions, progress: Progress = ignore_progress
    ) -> Ranking:
        logits = np.empty(len(documents), np.float32)
        for group, outputs in self._runs(encoding, progress):
            logits[group] = outputs[:, 0]
        best = np.argsort(-_finite(logits), kind="stable")[: options.top]  # a sigmoid can round unlike logits alike
        scores = np.exp(-np.logaddexp(0, -logits)) if self.recipe.squashes else logits
        results = [Ranked(index, float(scores[index]), documents[index]) for index in best.tolist()]
        return Ranking(results, encoding.tokens, encoding.truncated)

    def load(self, longest: int = 1) -> Part:
        """Open the weights, for a plan with room for a text of this many tokens. They are downloaded if need be."""
        if self._part is None or self._part.plans[0].pond["ids"].capacity < longest:
            doubled = min(1 << (longest - 1).bit_length(), self.recipe.limit)  # so that the plan seldom grows again
            self._part = self._new_part(max(self._run_tokens, doubled))
        self.runner.arrange([self._part], unchanged, MEMORY_ADVICE, may_keep=True)
        return self._part

    @property
    def _hides_its_prompts(self) -> bool:
        """Say whether the model probably wants prompts that `kind` cannot find. A decoder's GGUF file has lost its."""
        if any(map(self.recipe.prompt_for, PROMPT_NAMES)):
            return False
        has_others = any(self.recipe.prompts.values())
        return has_others or self.architecture.expects_prompt or bool(PROMPTED_BY_CARD.search(self.source.name))

    @property
    def _run_tokens(self) -> int:
        return CPU_TOKENS if self.session.device.is_host else GPU_TOKENS

    def _bodies(self, texts: Sequence[str], prompt: str = "") -> Iterator[list[int]]:
        for start in range(0, len(texts), TOKENISED_AT_ONCE):
            yield from self.reader.bodies([prompt + text for text in texts[start : start + TOKENISED_AT_ONCE]])

    def _runs(self, encoding: Encoding, progress: Progress) -> Iterator[tuple[list[int], np.ndarray]]:
        """Run the plan on each group of texts. Give their indexes and its output, which the next run overwrites."""
        lengths = [len(text.ids) for text in encoding.texts]
        if not lengths:
            return
        (plan,) = self.load(max(lengths)).plans
        alone = ([index] for index in range(len(lengths)))
        for group in shared_out(lengths, self._run_tokens) if encoding.shares_runs else alone:
            pack = packed([encoding.texts[index] for index in group])
            if pack.ids.max() >= self.architecture.vocabulary:
                raise ModelError(f"The tokenizer of {self.source.name} has more tokens than its weights do.")
            if self.architecture.token_types == 1:
                pack.types[:] = 0
            (pond,) = plan.having("output")  # a trace may keep other ponds as outputs too
            output = self.runner.run(plan, **self.architecture.inputs(pack))[pond.name]
            yield group, output.numpy()[0]
            for _ in group:
                progress()

    def _new_part(self, tokens: int) -> Part:
        """Build the plan. The files have the last word on the tensors' names, so this may download them."""
        architecture = self.architecture
        is_local = is_at_hand(self.source, TEXT)
        if not (self.session.options.random_weights or (self.session.dry and not is_local)):
            if not is_local:
                self.session.weights.check(self.source, [_part_of(architecture, tokens)], MEMORY_ADVICE)
            architecture = architecture.for_tensors(self.session.weights.store.stored_names(self.source, TEXT))
        return _part_of(architecture, tokens)

    def _finished(self, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Normalise and shorten pooled vectors. Those that `dimensions` shortens keep a length of one."""
        if dimensions is None:
            return (_unit(vectors) if self.recipe.normalises else vectors)[:, : self.dimensions]
        if self.architecture.centres_before_cutting:
            return _unit((vectors - vectors.mean(1, keepdims=True))[:, :dimensions])
        return _unit(vectors[:, :dimensions]) if self.recipe.normalises else vectors[:, :dimensions]


def _encoder_config(source: Source) -> Config:
    """Read the config, and refuse a checkpoint that is for another task."""
    if not source.find("config.json") and source.find("model_index.json"):
        raise ModelError(f"{source.name} is an image model. Use it with `jz gen-image`, or `draw` in Python.")
    config = source.config("config.json")
    if config.get("model_type", str) in TEXT_ARCHITECTURES and not source.find(MODULES):
        suited = ", or ".join(alias for alias, model in PUBLISHED.items() if model.kind in ("embedding", "rank"))
        raise ModelError(f"{source.name} writes text, and was not made for embeddings. Try {suited}.")
    return config


def _label_count(config: Config) -> int:
    return len(config.get("id2label", dict, {})) or config.size("num_labels", 2)


def _part_of(architecture: Encoder, tokens: int) -> Part:
    storage = architecture.storage
    return Part(TEXT, [architecture.plan(tokens)], storage.unread, storage.plan_name)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise not_finite("encode")
    return values


def _unit(vectors: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled


def shared_out(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Group the texts' indexes, with up to `room` tokens in a group. A longer text is a group by itself.

    Each group takes the longest text that still fits. So most come out exactly full, and reuse one binding of the plan.
    """
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        group = [waiting.pop()]
        left = room - lengths[group[0]]
        while fitting := bisect_right(waiting, left, key=lengths.__getitem__):
            group.append(waiting.pop(fitting - 1))
            left -= lengths[group[-1]]
        yield sorted(group)


def packed(texts: Sequence[Tokens]) -> Pack:
    lengths = np.array([len(text.ids) for text in texts])
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int64)
    positions = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    types = positions >= np.repeat([text.first_type for text in texts], lengths)
    return Pack(ids[None], positions[None], types.astype(np.int64)[None])
