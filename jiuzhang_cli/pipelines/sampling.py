"""Choosing the next token. The filters apply in transformers' order: penalty, temperature, top-k, top-p, min-p."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import isfinite, log

import numpy as np

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.pipelines.runtime import not_finite


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def resolve(cls, config: Config, **options: float | None) -> "Sampling":
        """The user's options over the checkpoint's generation config."""
        given = {name: value for name, value in options.items() if value is not None}
        filters = [name for name in ("top_k", "top_p", "min_p") if name in given]
        if given.get("temperature") == 0 and filters:
            raise UsageError(f"--{filters[0].replace('_', '-')} cannot take effect: --temperature 0 is greedy.")
        samples = config.get("do_sample", bool, False) or bool(filters)
        stored = cls(
            temperature=config.get("temperature", float, 1.0) if samples else 0.0,
            top_k=max(config.get("top_k", int, 0), 0),
            top_p=config.positive("top_p", 1.0),
            min_p=config.get("min_p", float, 0.0),
            repetition_penalty=config.positive("repetition_penalty", 1.0),
        )
        if stored.temperature < 0 or not 0 <= stored.min_p <= 1:
            raise config.fault("temperature or min_p is out of range")
        return replace(stored, **given)  # type: ignore[arg-type]


class Sampler:
    def __init__(self, settings: Sampling, seed: int, prompt: Iterable[int]) -> None:
        self.settings, self.seen = settings, set(prompt)
        self.random = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> int:
        if not (isfinite(logits.min()) and isfinite(logits.max())):
            raise not_finite("text")
        if self.settings.temperature == 0:
            token = int(self.penalised(logits).argmax())
        else:
            tokens, weights = self.candidates(logits)
            running = weights.cumsum()
            token = int(tokens[min(running.searchsorted(self.random.random() * running[-1], "right"), len(tokens) - 1)])
        self.seen.add(token)
        return token

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        penalty = self.settings.repetition_penalty
        if penalty != 1:
            logits, seen = logits.copy(), np.fromiter(self.seen, dtype=np.int64)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        return logits

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that pass every filter, in id order, with weights in proportion to their chances."""
        settings, logits = self.settings, self.penalised(logits)
        # Past 60 nats below the best, a whole vocabulary of tokens adds up to less than a float64 can show.
        floor = logits.max() - min(60 * settings.temperature, 1e30)
        if 0 < settings.top_k < len(logits):
            floor = max(floor, np.partition(logits, -settings.top_k)[-settings.top_k])
        tokens = np.flatnonzero(logits >= floor)
        scores = (logits[tokens] - logits.max()).astype(np.float64) / settings.temperature
        weights = np.exp(scores)
        keep = scores >= (log(settings.min_p) if settings.min_p else -np.inf)
        if settings.top_p < 1:
            keep &= weights >= lightest_in_nucleus(weights, settings.top_p)
        return tokens[keep], weights[keep]


def lightest_in_nucleus(weights: np.ndarray, share: float) -> float:
    """Tokens too light to matter even all together are left out of the sort, which is most of its cost."""
    total = weights.sum()
    heavy = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    return float(heavy[min(heavy.cumsum().searchsorted(share * total), len(heavy) - 1)])


def top_logprobs(logits: np.ndarray, count: int) -> list[tuple[int, float]]:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(logprobs, -count)[-count:]
    return [(int(token), float(logprobs[token])) for token in sorted(best, key=lambda token: (-logprobs[token], token))]
