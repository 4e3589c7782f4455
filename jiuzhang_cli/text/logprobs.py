"""Log-probabilities from a row of logits."""

from math import isfinite, log

import numpy as np

from jiuzhang_cli.runtime.stages import not_finite
from jiuzhang_cli.text.sampling import relative_weights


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
