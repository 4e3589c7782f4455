"""The texts of an embedding benchmark, and how every engine is timed on them."""

import json
import random
from abc import ABC, abstractmethod
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.errors import Note
from jiuzhang_cli.inspection.benchmarks.contenders.contender import Contender
from jiuzhang_cli.inspection.benchmarks.results import COSINE_GAP, Figures
from jiuzhang_cli.inspection.benchmarks.workload import Workload, milliseconds

TEXTS = 256
FEWEST_TOKENS = 10
MOST_TOKENS = 150
# A peer tries each of these batch sizes on every so many of the texts' batches.
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
TRIED_EVERY = 4
# The fastest so many get a second try, as the machine's load may have misled the first.
FINALISTS = 4
SENTENCES = (
    "Water is densest at four degrees, so the coldest water floats and a pond freezes from the top.",
    "The committee postponed its vote until the auditors had finished with last year's accounts.",
    "To reset the router, hold the small button on its back for ten seconds.",
    "She planted tomatoes, basil and marigolds along the southern fence.",
    "A hash table finds a key in constant time, provided that collisions are rare.",
    "The night train leaves Vienna at 21:35 and reaches Venice shortly after breakfast.",
    "Patients who walked for half an hour a day reported less pain after six weeks.",
    "Why did the price of copper fall so sharply in March?",
    "The Nine Chapters teaches how to solve linear equations with counting rods.",
    "Fold the egg whites in gently, or the cake will not rise.",
    "Their goalkeeper saved two penalties, but the visitors still lost in extra time.",
    "Refunds are paid to the original card within 14 working days.",
)


class Corpus(NamedTuple):
    """What our contender leaves for the others."""

    texts: list[str]
    tokens: int
    exact: list[list[float]]  # our vectors with no `quant`

    def save(self, workload: Workload) -> None:
        Path(workload.scratch, "corpus.json").write_text(json.dumps(self))

    @classmethod
    def read(cls, workload: Workload) -> "Corpus":
        return cls(*json.loads(Path(workload.scratch, "corpus.json").read_text()))


def sample_texts(tokenizer: Tokenizer, limit: int) -> list[str]:
    """Make the same texts every time, with lengths spread evenly between the bounds."""
    draw = random.Random(0)
    marks = len(tokenizer.encode(""))
    texts = []
    for _ in range(TEXTS):
        prose = " ".join(draw.choices(SENTENCES, k=MOST_TOKENS // FEWEST_TOKENS))
        length = min(draw.randint(FEWEST_TOKENS, MOST_TOKENS), limit)
        texts.append(prose[: tokenizer.tokens(prose)[: max(length - marks, 1)][-1].end])
    return texts


class EmbeddingContender(Contender, ABC):
    """An engine that embeds texts. Its time runs from the texts to their vectors, so it includes tokenising."""

    corpus: Corpus

    @abstractmethod
    def embed(self, texts: list[str]) -> np.ndarray: ...

    def measure(self) -> Figures:
        start = perf_counter()
        vectors = self.embed(self.corpus.texts)
        taken = 1000 * (perf_counter() - start)
        ours, theirs = np.array(self.corpus.exact), vectors.astype(np.float64)
        cosines = np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        # Below a millionth, the gap is only float32's rounding.
        return {"embed": [taken / self.corpus.tokens], COSINE_GAP: [abs(round(float(1 - cosines.min()), 6))]}


class BatchingContender(EmbeddingContender, ABC):
    """A peer that pads its texts. It sorts them by length, and takes the batch size that is fastest for it."""

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.corpus = Corpus.read(workload)
        self.batch_size = 1

    def warm_up(self) -> None:
        by_length = sorted(self.corpus.texts, key=len)
        largest = max(BATCH_SIZES)
        starts = range(largest, len(by_length), TRIED_EVERY * largest)
        trial = [text for start in starts for text in by_length[start : start + largest]]
        self.embed(trial)

        def time_with(size: int) -> float:
            self.batch_size = size
            return milliseconds(self.embed, trial)

        times = {size: time_with(size) for size in BATCH_SIZES}
        finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
        self.batch_size = min(finalists, key=lambda size: min(times[size], time_with(size)))
        self.conditions = {"batch": self.batch_size}
