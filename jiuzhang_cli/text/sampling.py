"""From a row of logits to the next token, and to log-probabilities.

The options apply in this order: bias, penalties, temperature, top-k, top-p, min-p.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import isfinite, log
from typing import Any

import numpy as np

from jiuzhang_cli.declared import Declared, Option, as_list, converted, option, options_of
from jiuzhang_cli.errors import UsageError, not_finite

# This many nats below the best, a whole vocabulary of tokens adds up to less than a float64 can show.
NEGLIGIBLE = 60
DRAW_BLOCK = 256
# A draw's temporaries take about as much memory as this many rows of logits.
TEMPORARY_ROWS = 6
# top-p tries only the tokens above each of these weights before it sorts them all.
TRIAL_FLOORS = (1e-3, 1e-5)
BIAS = Option("", name="logit_bias", kind=float, least=-100, most=100)


def read_biases(given: Any) -> dict[str, float]:
    """Read a mapping from token ids to biases, or ID=BIAS pairs. The ids stay text, as JSON's keys are."""
    biases: dict[str, float] = {}
    for pair in given.items() if isinstance(given, Mapping) else as_list(given):
        parts = pair.split("=") if isinstance(pair, str) else as_list(pair)
        if len(parts) != 2 or parts[1] is None or not re.fullmatch("[0-9]{1,18}", str(parts[0]).strip()):
            raise UsageError(f"`logit_bias` takes a token's id and its bias, as in 504=-100, not {str(pair)[:40]!r}.")
        token = str(int(parts[0]))
        bias = converted(BIAS, parts[1])
        if biases.setdefault(token, bias) != bias:
            raise UsageError(f"`logit_bias` gives token {token} two biases. Drop one.")
    return biases


@dataclass(frozen=True, kw_only=True)
class Filters(Declared):
    """Options that narrow a random draw. Giving any of them turns sampling on."""

    top_k: int | None = option("Keep the K likeliest tokens; 0 or -1 keeps all.", "K", least=-1)
    top_p: float | None = option("Keep the likeliest that add up to P.", "P", least=0, most=1)
    min_p: float | None = option("Drop those under P times the best.", "P", least=0, most=1)

    @property
    def given_filters(self) -> list[str]:
        return [name for name in options_of(Filters) if getattr(self, name) is not None]


@dataclass(frozen=True, kw_only=True)
class Sampling(Filters):
    """How tokens are drawn. An absent option takes its value in the model's generation config, or is off."""

    heading = "Sampling"

    temperature: float | None = option("0 is greedy. Default: the model's own.", "T", least=0, most=100)
    repetition_penalty: float | None = option("Above 1 discourages repeats.", "R", least=0.01, most=100)
    presence_penalty: float | None = option("Taken from each token that the answer has.", "X", least=-2, most=2)
    frequency_penalty: float | None = option("The same, for each time that it has it.", "X", least=-2, most=2)
    logit_bias: dict[str, float] | None = option(
        "Add this to a token's logit. Repeatable.", "ID=BIAS", read=read_biases, repeatable=True
    )

    def check(self) -> None:
        if self.temperature == 0 and self.given_filters:
            raise UsageError(f"`{self.given_filters[0]}` cannot take effect: `temperature=0` is greedy.")


def without_filters(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the filters, such as `top_k`, which a greedy request may be handed and cannot use."""
    return {name: value for name, value in keywords.items() if name not in options_of(Filters)}


class Sampler:
    """Chooses the tokens of one answer."""

    def __init__(self, settings: Sampling, seed: int, prompt: Iterable[int]) -> None:
        self.settings = settings
        self.seed = seed
        self.seen = set(prompt)
        self.counts = Counter[int]()  # of the answer's own tokens

    def choose(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """Choose the next token from finite logits. `allowed` says of each token whether it may come next."""
        logits = self.penalised(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        token = self._draw(logits) if self.settings.temperature else int(logits.argmax())
        self.seen.add(token)
        self.counts[token] += 1
        return token

    def copy(self) -> "Sampler":
        """Make a sampler that will draw the random numbers that this one is about to."""
        twin = Sampler(self.settings, self.seed, self.seen if self.settings.repetition_penalty not in (None, 1) else ())
        if self.settings.presence_penalty or self.settings.frequency_penalty:
            twin.counts = self.counts.copy()
        if self.settings.temperature:
            twin._random.bit_generator.state = self._random.bit_generator.state
        return twin

    def biased(self, logits: np.ndarray) -> np.ndarray:
        if not self.settings.logit_bias:
            return logits
        tokens, biases = _as_arrays(self._biases, len(logits))
        logits = logits.copy()
        logits[tokens] += biases
        return logits

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        """Apply the bias and the penalties. The logits may be those of only the vocabulary's first tokens."""
        repetition = self.settings.repetition_penalty or 1
        presence = self.settings.presence_penalty or 0
        frequency = self.settings.frequency_penalty or 0
        logits = self.biased(logits)
        if repetition == 1 and not (presence or frequency):
            return logits
        logits = logits.copy()
        if repetition != 1:
            seen = np.fromiter(self.seen, dtype=np.int64)
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * repetition, logits[seen] / repetition)
        if presence or frequency:
            tokens, counts = _as_arrays(self.counts, len(logits))
            logits[tokens] -= presence + frequency * counts
        return logits

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Find the tokens that pass the filters, or None for all, and weights in proportion to their chances."""
        tokens = None
        top_k = self.settings.top_k or 0
        if 0 < top_k < len(logits):
            kth_best = np.partition(logits, -top_k)[-top_k]
            tokens = np.flatnonzero(logits >= kth_best)
            logits = logits[tokens]
        weights = relative_weights(logits, self.settings.temperature or 1)
        top_p = 1 if self.settings.top_p is None else self.settings.top_p
        min_p = self.settings.min_p or 0
        if top_p == 1 and min_p == 0:
            return tokens, weights
        kept = _heavy_enough(weights, top_p, min_p)
        return kept if tokens is None else tokens[kept], weights[kept]

    def _draw(self, logits: np.ndarray) -> int:
        _keep_freed_memory(TEMPORARY_ROWS * logits.nbytes)
        tokens, weights = self.candidates(logits)
        if tokens is not None:
            return int(tokens[self._pick(weights)])
        # First a block and then a token in it, as a running sum over the vocabulary costs more than all the filters.
        block_weights = np.add.reduceat(weights, np.arange(0, len(weights), DRAW_BLOCK))
        start = self._pick(block_weights) * DRAW_BLOCK
        return start + self._pick(weights[start : start + DRAW_BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted((1 - self._random.random()) * running[-1]))

    @cached_property
    def _biases(self) -> dict[int, float]:
        return {int(token): bias for token, bias in (self.settings.logit_bias or {}).items()}

    @cached_property
    def _random(self) -> "np.random.Generator":
        """Make the generator on first use, so that a greedy answer need not import NumPy's."""
        return np.random.default_rng(self.seed)


def _as_arrays(by_token: Mapping[int, float], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the tokens that are inside the vocabulary, and their values."""
    tokens = np.fromiter(by_token, dtype=np.int64)
    values = np.fromiter(by_token.values(), dtype=np.float32)
    return tokens[tokens < vocabulary], values[tokens < vocabulary]


@cache
def _keep_freed_memory(nbytes: int) -> None:
    """Make glibc keep a draw's temporaries, since faulting them in again doubles the draw's time.

    It keeps twice as much freed memory as the largest block that it has seen freed.
    """
    np.empty(nbytes, np.uint8)


def relative_weights(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Compute each token's chance as a share of the best one's. A floor keeps `exp` from slow, denormal results."""
    temperature = max(temperature, 1e-30)
    weights: np.ndarray = logits - logits.max()
    np.maximum(weights, -NEGLIGIBLE * temperature, out=weights)
    np.divide(weights, temperature, out=weights)
    np.exp(weights, out=weights)
    return weights


def _heavy_enough(weights: np.ndarray, top_p: float, min_p: float) -> np.ndarray:
    """Find the indexes of the weights that pass top-p and min-p.

    Sorting is most of top-p's cost, so it starts with the few heaviest tokens, which are usually enough.
    """
    if top_p == 1:
        return np.flatnonzero(weights >= min_p)
    wanted = top_p * float(weights.sum())
    floors = [floor for floor in TRIAL_FLOORS if floor > min_p] + [min_p]
    for floor in floors:
        kept = np.flatnonzero(weights >= floor)
        heaviest_first = np.sort(weights[kept])[::-1]
        last = heaviest_first.cumsum(dtype=np.float64).searchsorted(wanted)
        if last < len(kept):
            return np.compress(weights[kept] >= heaviest_first[last], kept)
    return kept


def check_finite(logits: np.ndarray) -> None:
    """Raise if any logit is NaN or infinite. Either shows in the extremes, which are quick to find."""
    if not (isfinite(logits.max()) and isfinite(logits.min())):
        raise not_finite("text")


def log_normaliser(logits: np.ndarray) -> float:
    """Compute what to subtract from a logit to get its token's log-probability."""
    check_finite(logits)
    return float(logits.max()) + log(relative_weights(logits, 1).sum())


def token_logprob(logits: np.ndarray, token: int) -> float:
    return float(logits[token]) - log_normaliser(logits)


def with_likeliest(logits: np.ndarray, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """Return the token's log-probability, and the `count` likeliest tokens with theirs, the likeliest first."""
    normaliser = log_normaliser(logits)
    best = [logits.argmax()] if count == 1 else np.argpartition(logits, -count)[-count:]
    pairs = [(int(other), float(logits[other]) - normaliser) for other in best]
    return float(logits[token]) - normaliser, sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


def divergence(exact_logits: np.ndarray, logits: np.ndarray) -> tuple[float, bool]:
    """Compute the KL divergence from the exact distribution in nats, and say whether their likeliest tokens agree."""
    exact = _log_softmax(exact_logits)
    found = _log_softmax(logits)
    kl = float((np.exp(exact) * (exact - found)).sum())
    return max(kl, 0.0), bool(exact.argmax() == found.argmax())


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Compute log-probabilities in float64, since a small divergence is a difference of nearly equal sums."""
    shifted = logits.reshape(-1).astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
