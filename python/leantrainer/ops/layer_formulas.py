"""What the kernels inside a layer compute, in PyTorch: for double backward, and to check them."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

NormSettings: TypeAlias = tuple[float, float, bool]  # eps, weight_offset, rounds_before_weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def rms_norm(input: Tensor, weight: Tensor | None, settings: NormSettings) -> Tensor:
    eps, weight_offset, rounds_before_weight = settings
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(input.dtype)
    if rounds_before_weight:
        return (weight + weight_offset) * normed.to(input.dtype)
    return (normed * (weight.to(wide.dtype) + weight_offset)).to(input.dtype)


def gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def gate_and_up(both: Tensor, gate_first: bool) -> tuple[Tensor, Tensor]:
    first, second = both.chunk(2, -1)
    return (first, second) if gate_first else (second, first)


def joined_gate(both: Tensor, activation: str, gate_first: bool) -> Tensor:
    return gate(*gate_and_up(both, gate_first), activation)


def rotary(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = input.split([half, half, input.shape[-1] - 2 * half], -1)
    turned = torch.cat([low, high], -1) * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
    return torch.cat([turned, rest], -1)
