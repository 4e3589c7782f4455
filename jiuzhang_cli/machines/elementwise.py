"""Machines that treat each element alone."""

from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, per_element, require
from jiuzhang_cli.engine.plan import Spec


def same(x: Spec, **_: Any) -> Spec:
    return Spec(x.shape)


def broadcast(*operands: Spec, **_: Any) -> Spec:
    axes = list(zip_longest(*(reversed(operand.shape) for operand in operands), fillvalue=1))
    require(all(len({*sizes, 1}) <= 2 for sizes in axes), "the shapes do not broadcast")
    return Spec(tuple(max(sizes) for sizes in reversed(axes)))


@machine(broadcast, per_element(1))
def add(a: Tensor, b: Tensor) -> Tensor:
    return a.float() + b.float()


@machine(broadcast, per_element(1))
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a.float() * b.float()


def affine_rule(x: Spec, *, scale: tuple[float, ...], shift: tuple[float, ...]) -> Spec:
    require({len(scale), len(shift)} <= {1, x.shape[-1]}, "there must be one scale and shift, or one per channel")
    return Spec(x.shape)


@machine(affine_rule, per_element(2))
def affine(x: Tensor, *, scale: tuple[float, ...], shift: tuple[float, ...]) -> Tensor:
    return x.float() * torch.as_tensor(scale, device=x.device) + torch.as_tensor(shift, device=x.device)


@machine(same, per_element(4))
def silu(x: Tensor) -> Tensor:
    return F.silu(x)


@machine(same, per_element(8))
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x, approximate=approximate)


@machine(same, per_element(5))
def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def halved(x: Spec) -> Spec:
    require(x.shape[-1] % 2 == 0, "the channels do not split in two")
    return Spec((*x.shape[:-1], x.shape[-1] // 2))


@machine(halved, per_element(9))
def geglu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=-1)
    return values * F.gelu(gates)


@machine(halved, per_element(5))
def swiglu(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, dim=-1)
    return F.silu(gates) * values


@machine(same, per_element(4))
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)
