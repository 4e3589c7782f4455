"""Normalisations over the channels, and the weighting of a prompt's tokens that keeps their mean."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jiuzhang_cli.engine.machine import machine, no_halo, per_element, require
from jiuzhang_cli.engine.plan import Spec

if TYPE_CHECKING:
    from torch import Tensor


def rms_norm_rule(x: Spec, weight: Spec, *, eps: float, offset: float = 0.0) -> Spec:
    require(x.shape[-1] % weight.level == 0, "the weight does not divide the width")
    return Spec(x.shape)


@machine(rms_norm_rule, per_element(4), rowwise=True, halo=no_halo)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise, and scale by `offset` plus the weight.

    A narrower weight normalises each run of that many channels by itself.
    """
    groups = x.reshape(*x.shape[:-1], -1, weight.numel())
    scales = (groups.square().mean(-1, keepdim=True) + eps).rsqrt()
    gains = weight.flatten().float()
    return (groups * scales * (gains + offset if offset else gains)).flatten(-2)


def bare_rms_norm_rule(x: Spec, *, width: int, eps: float) -> Spec:
    return rms_norm_rule(x, Spec((width,)), eps=eps)


@machine(bare_rms_norm_rule, per_element(3), rowwise=True, halo=no_halo)
def bare_rms_norm(x: Tensor, *, width: int, eps: float) -> Tensor:
    """Normalise each run of `width` channels, with no weight."""
    return rms_norm(x, x.new_ones(width), eps=eps)


def layer_norm_rule(x: Spec, *weight_and_bias: Spec, eps: float) -> Spec:
    require(all(spec.shape == x.shape[-1:] for spec in weight_and_bias), "the weight is not as wide as the input")
    return Spec(x.shape)


@machine(layer_norm_rule, per_element(6), rowwise=True, halo=no_halo)
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float) -> Tensor:
    import torch.nn.functional as F

    weight = None if weight is None else weight.float()
    bias = None if bias is None else bias.float()
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def standardise_rule(x: Spec, mean: Spec, variance: Spec, *, eps: float, inverse: bool) -> Spec:
    return layer_norm_rule(x, mean, variance, eps=eps)


@machine(standardise_rule, per_element(2), rowwise=True, halo=no_halo)
def standardise(x: Tensor, mean: Tensor, variance: Tensor, *, eps: float, inverse: bool) -> Tensor:
    """Take each channel from a stored mean and variance to 0 and 1, or with `inverse`, back."""
    deviation = (variance.float() + eps).sqrt()
    return x * deviation + mean.float() if inverse else (x - mean.float()) / deviation


def group_norm_rule(x: Spec, weight: Spec, bias: Spec, *, groups: int, eps: float) -> Spec:
    require(len(x.shape) == 4 and x.shape[3] % groups == 0, f"the channels do not split into {groups} groups")
    return layer_norm_rule(x, weight, bias, eps=eps)


@machine(group_norm_rule, per_element(6), rowwise=True)
def group_norm(x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, eps: float) -> Tensor:
    import torch

    # Channels first, because Torch's channels-last kernel loses the variance of a group whose mean is large.
    # The pixels share one axis, or Torch would take a picture of one pixel to be channels last all the same.
    planes = x.flatten(1, 2).transpose(1, 2).contiguous()
    normed = torch.group_norm(planes, groups, weight.float(), bias.float(), eps)
    return normed.transpose(1, 2).reshape(x.shape)


MOST_RESCALING = 2


def emphasis_rule(x: Spec, weights: Spec) -> Spec:
    require(len(x.shape) == 3 and weights.shape == (*x.shape[:2], 1), "each token needs a weight")
    return Spec(x.shape)


@machine(emphasis_rule, per_element(4))
def emphasis(x: Tensor, weights: Tensor) -> Tensor:
    """Scale each token by its weight, and then each row as a whole so that its mean is what it was.

    That second factor is bounded, since weights that bring the mean near zero would flip the row or blow it up.
    """
    weighted = x.float() * weights
    factor = x.float().mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)
    return weighted * factor.nan_to_num(1).clamp(1 / MOST_RESCALING, MOST_RESCALING)
