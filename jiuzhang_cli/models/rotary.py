"""RoPE frequencies, with the scalings that stretch a model's context."""

from math import ceil, floor, log, pi

import torch

from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.layers import rope_frequencies


def rope_section(config: Config) -> Config:
    """Published configs have `rope_scaling`, and transformers 5 saves `rope_parameters`."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def read_rotary(config: Config, head_width: int, context: int) -> tuple[tuple[float, ...], float]:
    """The frequencies, and the factor on every cosine and sine."""
    rope = rope_section(config)
    rope.insist(partial_rotary_factor=1)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    theta = rope.positive("rope_theta", config.positive("rope_theta", 1e4))
    if kind == "dynamic" and "alpha" in rope and head_width > 2:  # Hunyuan's, which is static despite its name
        return rope_frequencies(theta * rope.positive("alpha") ** (head_width / (head_width - 2)), head_width), 1.0
    if kind == "default":
        return rope_frequencies(theta, head_width), 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise rope.fault(f"RoPE scaling of type {kind!r} is not supported")

    plain, trained = (
        torch.tensor(rope_frequencies(theta, head_width)),
        rope.size("original_max_position_embeddings", context),
    )
    factor, scale = rope.positive("factor", context / trained if kind == "yarn" else None), 1.0
    # Each scaling slows some frequencies by `factor`, and keeps a share of the others as they were.
    kept = torch.zeros(())
    if kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        kept = ((trained / (2 * pi / plain) - low) / max(high - low, 1e-9)).clamp(0, 1)
    elif kind == "yarn":
        kept, scale = yarn_shares(rope, theta, head_width, trained), yarn_scale(rope, factor)
    return tuple(((1 - kept) * plain / factor + kept * plain).tolist()), scale


def yarn_shares(rope: Config, theta: float, head_width: int, trained: int) -> torch.Tensor:
    if theta <= 1:
        raise rope.fault("YaRN needs a rope_theta above 1")
    turns = rope.positive("beta_fast", 32.0), rope.positive("beta_slow", 1.0)
    first, last = (head_width * log(trained / (2 * pi * count)) / (2 * log(theta)) for count in turns)
    if rope.get("truncate", bool, True):
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, head_width - 1)
    return 1 - ((torch.arange(head_width // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def yarn_scale(rope: Config, factor: float) -> float:
    growth = 0.1 * log(max(factor, 1))
    upper, lower = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    return rope.positive(
        "attention_factor", (1 + upper * growth) / (1 + lower * growth) if upper and lower else 1 + growth
    )
