"""Our text engine, measured in several processes so that none counts towards another's memory."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from jiuzhang_cli.engine.states import PAGE_TOKENS
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.inspection.benchmarks.contenders import ours
from jiuzhang_cli.inspection.benchmarks.contenders.contender import (
    BatchContender,
    Contender,
    TextContender,
    Work,
    WorkCounter,
)
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import ANSWER_PROMPTS, BATCH_SIZE, Workload, milliseconds
from jiuzhang_cli.models.text import Sizes
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Decoding, Feed
from jiuzhang_cli.text.engine import TextEngine
from jiuzhang_cli.text.events import TextResult
from jiuzhang_cli.text.lookahead import SHORTEST_ANSWER
from jiuzhang_cli.text.model import MEMORY_ADVICE, TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sampling import Sampler, Sampling
from jiuzhang_cli.text.sizing import lone_sizes

TYPICAL_SAMPLING = Sampling(temperature=0.8, top_p=0.95, repetition_penalty=1.1)
SAMPLED_TOKENS = 16
SHORT_PROMPT_TOKENS = 32


class SinglePrompt(TextContender):
    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        model = ours.open_model(workload, note).text
        workload = _fitted_to(model, workload)
        self.text = _lone_sequence(model, workload)
        self.decoding = self.text.decoding
        workload = replace(workload, can_rewind=not self.text.pool.has_states)
        self.greedy = Sampler(Sampling(), 0, ())
        self.workload = ours.settled_for_text(workload, model)
        self.device = model.session.device
        self.conditions = ours.text_conditions(model, self.decoding)
        if self.workload.has_draft:
            self.conditions["draft"] = model.draft.source.name if model.draft else "its own head"
        self.work = _counted_work(self.workload)

    def cached_tokens(self) -> int:
        return len(self.text.ids)

    def rewind(self, length: int) -> None:
        self.text.rewind(length)

    def feed(self, ids: list[int]) -> None:
        self.greedy.choose(self.text.feed(ids))

    def measure(self) -> Figures:
        figures = super().measure()
        return figures | {"sampling": self._sampling_times(), "weights": [ours.weight_megabytes(self.decoding)]}

    def _sampling_times(self) -> list[float]:
        """Time the sampler between real steps, so that the processor's caches are as cold as they are in use."""
        sampler = Sampler(TYPICAL_SAMPLING, 0, ())
        self.return_to_context()
        times = []
        token = 0
        for _ in range(min(SAMPLED_TOKENS, self.workload.decode_tokens)):
            logits = self.text.advance(token)
            times.append(milliseconds(sampler.choose, logits))
            token = int(logits.argmax())
        return times


def _fitted_to(model: TextModel, workload: Workload) -> Workload:
    context = model.architecture.context
    room = context - workload.context
    if room < 1:
        raise UsageError(f"`context={workload.context}` leaves no room in the model's {context}.")
    return replace(
        workload,
        prefill_tokens=min(workload.prefill_tokens, room),
        decode_tokens=min(workload.decode_tokens, room),
        vocabulary=model.architecture.vocabulary,
        has_chat=model.has_tokenizer and model.chat_template is not None,
        has_draft=not workload.context and (model.draft is not None or _has_own_head(model)),
    )


def _has_own_head(model: TextModel) -> bool:
    """Say whether the checkpoint drafts for itself. Many whose config has a head lack its tensors."""
    return model.has_head and len(model.parts(Sizes(1, 1, has_head=True), None, MEMORY_ADVICE)[-1].plans) > 1


def _lone_sequence(model: TextModel, workload: Workload) -> ours.LoneSequence:
    positions = max(workload.prefill_tokens, workload.context + workload.decode_tokens)
    return ours.LoneSequence(model, workload.prefill_tokens, positions)


def _counted_work(workload: Workload) -> dict[str, Work]:
    counter = WorkCounter()
    text = _lone_sequence(ours.open_counted(workload, counter).text, workload)
    text.feed(workload.token_ids(workload.context or workload.prefill_tokens))
    if not workload.context:
        text = _lone_sequence(text.decoding.model, workload)
    text.advance(0)
    return {"prefill": counter.of("prefill", workload.prefill_tokens), "decode": counter.of("decode")}


class ColdStart(Contender):
    """Opening the model anew in a process that has done its imports, and then a short prompt's first token."""

    counts_memory = False

    def measure(self) -> Figures:
        prompt = self.workload.token_ids(min(SHORT_PROMPT_TOKENS, self.workload.prefill_tokens))
        start = perf_counter()
        text = ours.LoneSequence(ours.open_model(self.workload, self.note).text, len(prompt), len(prompt))
        load = 1000 * (perf_counter() - start)
        return {"load": [load], "first token": [milliseconds(text.feed, prompt)]}


class DraftedAnswers(Contender):
    """Greedy answers to real prompts, since the other figures feed fixed tokens, which leave nothing to guess."""

    counts_memory = False
    looks_ahead = True

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.model = ours.open_model(workload, note).text

    def measure(self) -> Figures:
        results = [self._answer(prompt) for prompt in ANSWER_PROMPTS]
        figures = {"answer": [1000 * each.timings["decode"] / max(len(each.token_ids) - 1, 1) for each in results]}
        if self.looks_ahead:
            drafted = sum(each.drafted for each in results)
            figures["wrong guesses"] = [100 * (drafted - sum(each.accepted for each in results)) / max(drafted, 1)]
        return figures

    def warm_up(self) -> None:
        self._answer(ANSWER_PROMPTS[0])

    def _answer(self, prompt: str) -> TextResult:
        """Write an answer as the command does, on an engine that has seen no other."""
        given: dict[str, Any] = {"ids": self.workload.token_ids(len(prompt.split()))}
        if self.model.has_tokenizer:
            given = {"prompt": prompt, "raw": not self.workload.has_chat}
        length = max(self.workload.decode_tokens, SHORTEST_ANSWER)
        request = TextRequest(**given, max_tokens=length, temperature=0, no_lookahead=not self.looks_ahead)
        answer = begin_answer(self.model, request)
        sizes = lone_sizes(answer)
        if self.model.has_head:  # a pool of pages tries its head at once, where a command would put that off
            sizes = sizes._replace(pages=-(-sizes.positions // PAGE_TOKENS))
        engine = TextEngine(self.model, self.workload.model, sizes, bookmarks=False)
        ticket = engine.enqueue(answer)
        while not ticket.is_finished:
            engine.step()
        return ticket.result()


class UndraftedAnswers(DraftedAnswers):
    looks_ahead = False


class ManyPrompts(BatchContender):
    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        pages = BATCH_SIZE * -(-workload.decode_tokens // PAGE_TOKENS)
        sizes = Sizes(BATCH_SIZE, workload.decode_tokens, BATCH_SIZE, BATCH_SIZE, pages, BATCH_SIZE, BATCH_SIZE)
        self.decoding = Decoding(ours.open_model(workload, note).text, sizes)
        self.sequences = [self.decoding.pool.open() for _ in range(BATCH_SIZE)]

    def empty(self) -> None:
        for sequence in self.sequences:
            self.decoding.pool.close(sequence)
        self.sequences = [self.decoding.pool.open() for _ in range(BATCH_SIZE)]

    def advance(self, tokens: list[int], position: int) -> np.ndarray:
        feeds = [Feed(sequence, [token]) for sequence, token in zip(self.sequences, tokens, strict=True)]
        logits = self.decoding.run(feeds, "decode")
        for feed in feeds:
            self.decoding.pool.advance(feed.sequence, feed.ids)
        return logits
