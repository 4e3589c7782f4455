"""Machines that multiply by, or look up in, a weight matrix."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from jiuzhang_cli.engine.machine import machine, require
from jiuzhang_cli.engine.plan import Spec


def embedding_rule(ids: Spec, table: Spec) -> Spec:
    require(ids.dtype == "int64" and len(table.shape) == 2, "it takes integer ids and a matrix")
    return Spec((*ids.shape, table.shape[1]))


@machine(embedding_rule, traffic=lambda out, ids, table: out.nbytes + Spec(out.shape, table.dtype).nbytes)
def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table).float()


def product_flops(out: Spec, x: Spec, weight: Spec, *_: Spec, **__: Any) -> int:
    return 2 * out.level * weight.level // weight.shape[0]


def linear_rule(x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
    port = weight.level // weight.shape[0]
    require(x.shape[-1] == port, f"a {x.shape[-1]}-wide input cannot feed a {port}-wide port")
    require(bias is None or bias.shape == weight.shape[:1], "the bias is not as wide as the output")
    return Spec((*x.shape[:-1], weight.shape[0]))


@machine(linear_rule, product_flops)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight's later axes count as one, so a 1x1 convolution is a linear too."""
    return F.linear(x, weight.flatten(1).float(), None if bias is None else bias.float())


def conv2d_rule(x: Spec, weight: Spec, bias: Spec, *, stride: int, padding: tuple[int, int]) -> Spec:
    require(len(x.shape) == len(weight.shape) == 4, "it takes [batch, height, width, channels] and a 2D kernel")
    require(x.shape[3] == weight.shape[1], f"{x.shape[3]} channels cannot feed a {weight.shape[1]}-channel port")
    require(bias.shape == weight.shape[:1], "the bias is not as wide as the output")
    height, width = ((x.shape[1 + axis] + sum(padding) - weight.shape[2 + axis]) // stride + 1 for axis in (0, 1))
    require(min(height, width) > 0, "the picture is smaller than the kernel")
    return Spec((x.shape[0], height, width, weight.shape[0]))


@machine(conv2d_rule, product_flops)
def conv2d(x: Tensor, weight: Tensor, bias: Tensor, *, stride: int, padding: tuple[int, int]) -> Tensor:
    """`padding` is the zeros before and after, on both axes."""
    planes, shared = x.permute(0, 3, 1, 2), min(padding)
    if padding[0] != padding[1]:
        planes = F.pad(planes, [side - shared for side in padding] * 2)
    return F.conv2d(planes, weight.float(), bias.float(), stride, shared).permute(0, 2, 3, 1)
