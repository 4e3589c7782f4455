"""From prompts to what the UNet attends to: chunks of 77 tokens, each encoded by itself and then weighted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer
from jiuzhang_cli.engine.buffers import Buffer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.families.stable_diffusion.clip import CONTEXT, Clip
from jiuzhang_cli.families.stable_diffusion.clip_tokenizer import ClipTokenizer
from jiuzhang_cli.families.stable_diffusion.spellings import current_clip_name
from jiuzhang_cli.images.prompt_syntax import is_weighted, sections
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite, token_rows

TOKENS_PER_CHUNK = CONTEXT - 2  # between the start token and the end token
MOST_CHUNKS = 16
MOST_TOKENS = MOST_CHUNKS * TOKENS_PER_CHUNK
# The web UI ends a full chunk at a comma, if there is one among so many of its last tokens.
COMMA_REACH = 20


class Token(NamedTuple):
    id: int
    weight: float = 1.0


Chunk = list[Token]


class PromptWork(NamedTuple):
    """What one text encoder does for one request."""

    ids: np.ndarray  # [prompts, chunks, 77]
    weights: np.ndarray | None  # [prompts, chunks, 77, 1], unless all are one
    ends: list[int]  # for each prompt, the token that stands for the whole of it
    plan: Plan
    pooling_plan: Plan | None

    @property
    def plans(self) -> list[Plan]:
        return [self.plan, self.pooling_plan] if self.pooling_plan else [self.plan]

    @property
    def part(self) -> Part:
        return Part(f"{self.plan.domain}/model", self.plans, Clip.unread, current_clip_name)

    def run(self, runner: Runner, branches: int) -> dict[str, Buffer]:
        """Encode the prompts into the UNet's inputs. Branches beyond the prompts get zeros."""
        encoded = []
        for index, ids in enumerate(self.ids):
            weights = {} if self.weights is None else {"weights": self.weights[index]}
            encoded.append(runner.results(self.plan, ids=ids, **weights))
        chunks, tokens, width = self.plan.pond["features"].shape
        context = runner.joined([outputs["features"] for outputs in encoded], (branches, chunks * tokens, width))
        inputs = {self.plan.domain.replace("text_encoder", "context"): context}
        if self.pooling_plan:
            ends = [token_rows(outputs["last"], end, end + 1) for outputs, end in zip(encoded, self.ends, strict=True)]
            pooled = [runner.results(self.pooling_plan, end=end)["pooled"] for end in ends]
            inputs["pooled"] = runner.joined(pooled, (branches, 1, *pooled[0].shape[1:]))
        for values in inputs.values():
            check_finite(values, "text encoder")
        return inputs


class TextEncoder:
    """One CLIP and its tokenizer. Without a vocabulary it can only size a request, with a token for each word."""

    def __init__(self, source: Source, clip: Clip) -> None:
        self.clip = clip
        folder = clip.domain.replace("text_encoder", "tokenizer")
        self.missing_files = [] if has_tokenizer(source, folder) else [f"{folder}/tokenizer.json"]
        self.tokenizer = None if self.missing_files else ClipTokenizer(source, clip.vocabulary, folder)
        self._plans = PlanCache()

    def chunks(self, text: str, syntax: str | None) -> list[Chunk]:
        """Cut a text into chunks of tokens, of which there is at least one."""
        if self.tokenizer is None:
            chunks = _cut([Token(0) for _ in text.split()], comma=None)
        elif is_weighted(text, syntax):
            chunks = _weighted_chunks(self.tokenizer, text)
        else:
            chunks = _cut([Token(index) for index in self.tokenizer.encode(text, MOST_TOKENS)], comma=None)
        if len(chunks) > MOST_CHUNKS:
            raise UsageError(
                f"The prompt is {sum(map(len, chunks))} tokens in {len(chunks)} chunks, "
                f"and this model takes {MOST_TOKENS} in {MOST_CHUNKS}. Shorten it."
            )
        return chunks

    def work(self, prompts: Sequence[list[Chunk]], count: int, clip_skip: int) -> PromptWork:
        """Lay out the prompts for the encoder, each filled up to `count` chunks with empty ones."""
        if clip_skip > self.clip.layers:
            raise UsageError(f"`clip_skip` can be at most {self.clip.layers}, the layers of this text encoder.")
        ids = np.full((len(prompts), count, CONTEXT), self._padded([]), np.int64)
        weights = np.ones((*ids.shape, 1), np.float32)
        for prompt, chunks in enumerate(prompts):
            for index, chunk in enumerate(chunks):
                ids[prompt, index] = self._padded(chunk)
                weights[prompt, index, 1 : 1 + len(chunk), 0] = [token.weight for token in chunk]
        has_weights = bool((weights != 1).any())
        return PromptWork(
            ids=ids,
            weights=weights if has_weights else None,
            ends=[self.clip.end_of(chunks[0].tolist()) for chunks in ids],
            plan=self._plans.get(self.clip.plan, count, clip_skip, has_weights),
            pooling_plan=self._plans.get(self.clip.pooling_plan) if self.clip.pooled_width else None,
        )

    def _padded(self, chunk: Chunk) -> list[int]:
        return self.tokenizer.padded([token.id for token in chunk]) if self.tokenizer else [0] * CONTEXT


def _weighted_chunks(tokenizer: ClipTokenizer, text: str) -> list[Chunk]:
    tokenizer.tokenizer.refuse_if_far_past(text, MOST_TOKENS)
    chunks = []
    for phrases in sections(text):
        tokens = []
        for phrase in phrases:
            tokens += [Token(index, phrase.weight) for index in tokenizer.encode(phrase.text, MOST_TOKENS)]
        chunks += _cut(tokens, comma=tokenizer.tokenizer.token_id(",</w>"))
        if len(chunks) > MOST_CHUNKS + 1:
            break  # it will be refused
    is_left_by_break = len(chunks) > 1 and not chunks[-1]
    return chunks[:-1] if is_left_by_break else chunks


def _cut(tokens: list[Token], comma: int | None) -> list[Chunk]:
    """Cut tokens into chunks. With a `comma`, the few tokens after a full chunk's last comma start the next."""
    chunks: list[Chunk] = [[]]
    for token in tokens:
        last = chunks[-1]
        if len(last) == TOKENS_PER_CHUNK:
            commas = [place for place in range(len(last) - COMMA_REACH, len(last)) if last[place].id == comma]
            end = commas[-1] + 1 if commas and token.id != comma else len(last)
            chunks[-1] = last[:end]
            chunks.append(last[end:])
        chunks[-1].append(token)
    return chunks
