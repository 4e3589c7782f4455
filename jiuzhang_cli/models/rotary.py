"""RoPE frequencies, with the scalings that stretch a model's context.

They are computed in float32 and in transformers' order of operations, as the models were trained, because a difference
in the last bit grows with the position.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jiuzhang_cli.engine.builder import Scope, Value
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import sinusoids

Floats = NDArray[np.floating]


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float = 1.0  # the factor on every cosine and sine


class LongRope(NamedTuple):
    """The frequencies that every position takes once its text has more than `after` tokens."""

    frequencies: tuple[float, ...]
    after: int


class QueryGrowth(NamedTuple):
    """Queries are multiplied by 1 + rate * ln(1 + position // period), which keeps attention sharp in a long text."""

    rate: float
    period: int


def rope_frequencies(theta: float, width: int) -> tuple[float, ...]:
    return tuple((1 / _periods(theta, width)).tolist())


def axial_rotary(w: Scope, positions: Value, widths: tuple[int, ...], theta: float) -> Value:
    """Compute RoPE's cosines and sines. Each position axis has a share of a head, with all the frequencies."""
    frequencies: list[float] = []
    axes: list[int] = []
    for axis, width in enumerate(widths):
        frequencies += rope_frequencies(theta, width)
        axes += [axis] * (width // 2)
    return sinusoids(w, positions, tuple(frequencies), tuple(axes))


def _periods(theta: float, width: int) -> Floats:
    """Compute the positions per radian of each pair of channels.

    The power is taken in float64 and then rounded, so it is the same on every CPU. Torch's own depends on the CPU,
    and is one bit off in about one value of a hundred.
    """
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    return np.power(np.float32(theta), exponents, dtype=np.float64).astype(np.float32)


def rope_section(config: Config) -> Config:
    """Find RoPE's settings. Published configs have `rope_scaling`, and transformers 5 saves `rope_parameters`."""
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def rope_kind(rope: Config) -> str:
    return rope.get("rope_type", str, rope.get("type", str, "default"))


def rope_theta(config: Config) -> float:
    return rope_section(config).positive("rope_theta", config.positive("rope_theta", 1e4))


def read_rotary(config: Config, head_width: int, context: int, rotated: float = 1) -> Rotary:
    """Read RoPE's frequencies. Where it turns only a `rotated` share of each head, `head_width` is that part's.

    A GGUF file may also give `divisors`, one for each frequency, in place of the settings that made them.
    """
    rope_section(config).insist(partial_rotary_factor=rotated)
    rotary = _scaled_rotary(config, head_width, context)
    divisors = rope_section(config).items("divisors", float, ())
    if not divisors:
        return rotary
    if len(divisors) != len(rotary.frequencies) or min(divisors) < 1e-6:
        raise config.fault(f"RoPE needs {len(rotary.frequencies)} divisors, all above 0")
    frequencies = np.divide(rotary.frequencies, divisors).astype(np.float32)
    return rotary._replace(frequencies=tuple(frequencies.tolist()))


def read_long_rope(config: Config, head_width: int, context: int) -> tuple[Rotary, LongRope]:
    """Read LongRoPE: its frequencies for short texts, with the scale that all texts take, and those for long ones."""
    rope = rope_section(config)
    periods = _periods(rope_theta(config), head_width)
    trained_context = _trained_context(config, context)
    if trained_context < 2:
        raise config.fault("original_max_position_embeddings must be at least 2")

    def slowed_by(key: str) -> tuple[float, ...]:
        factors = rope.items(key, float)
        if len(factors) != len(periods) or not all(1e-6 <= factor <= 1e6 for factor in factors):
            raise rope.fault(f"{key} must hold {len(periods)} numbers, each from 1e-06 to 1e+06")
        return tuple((1 / (np.array(factors, np.float32) * periods)).tolist())

    stretch = max(rope.positive("factor", context / trained_context), 1)
    scale = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained_context)))
    return Rotary(slowed_by("short_factor"), scale), LongRope(slowed_by("long_factor"), trained_context)


def _trained_context(config: Config, context: int) -> int:
    key = "original_max_position_embeddings"
    return config.size(key, rope_section(config).size(key, context))


def _scaled_rotary(config: Config, head_width: int, context: int) -> Rotary:
    rope = rope_section(config)
    rope.insist(full_attention=None, sliding_attention=None)
    kind = rope_kind(rope)
    theta = rope_theta(config)
    # Dynamic scaling starts only past the context, where no request may go.
    if kind in ("default", "dynamic"):
        return Rotary(rope_frequencies(theta, head_width))

    periods = _periods(theta, head_width)
    if kind == "linear":
        return Rotary(tuple((1 / periods / rope.positive("factor")).tolist()))

    trained_context = _trained_context(config, context)
    if kind == "llama3":
        return _by_wavelength(rope, 1 / periods, trained_context)
    if kind == "yarn":
        factor = rope.positive("factor", context / trained_context)
        kept = _yarn_kept_shares(rope, theta, head_width, trained_context)
        frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
        return Rotary(tuple(frequencies.tolist()), _yarn_scale(rope, factor))
    raise rope.fault(f"RoPE scaling with rope_type {kind!r} is not supported")


def _by_wavelength(rope: Config, plain: Floats, trained_context: int) -> Rotary:
    """Slow the frequencies that turn few times in the trained context, keep the fast ones, and blend between."""
    factor = rope.positive("factor")
    fewest_turns = rope.positive("low_freq_factor")
    most_turns = rope.positive("high_freq_factor")
    if most_turns < fewest_turns:
        raise rope.fault("high_freq_factor must be at least low_freq_factor")
    wavelengths = 1 / plain * (2 * math.pi)
    turns = 1 / wavelengths * trained_context
    kept = np.clip((turns - fewest_turns) / max(most_turns - fewest_turns, 1e-9), 0, 1)
    return Rotary(tuple(((1 - kept) * plain / factor + kept * plain).tolist()))


def _yarn_kept_shares(rope: Config, theta: float, head_width: int, trained_context: int) -> Floats:
    """Give the share of each frequency that is left unscaled: 1 if it is fast, 0 if it is slow, and a ramp between."""
    if theta <= 1:
        raise rope.fault("YaRN needs a rope_theta above 1")

    def pair_that_turns(times: float) -> float:
        return head_width * math.log(trained_context / (times * 2 * math.pi)) / (2 * math.log(theta))

    first = pair_that_turns(rope.positive("beta_fast", 32.0))
    last = pair_that_turns(rope.positive("beta_slow", 1.0))
    if rope.values.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_width - 1)
    ramp = (np.arange(head_width // 2, dtype=np.float32) - first) / (last - first or 0.001)
    kept: Floats = 1 - np.clip(ramp, 0, 1)
    return kept


def _yarn_scale(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    numerator_weight = rope.get("mscale", float, 0.0)
    denominator_weight = rope.get("mscale_all_dim", float, 0.0)
    usual = 1 + growth
    if numerator_weight and denominator_weight:
        usual = (1 + numerator_weight * growth) / (1 + denominator_weight * growth)
    return rope.positive("attention_factor", usual)
