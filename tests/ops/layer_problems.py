"""The kernels inside a layer, each beside the code that transformers has for it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from leantrainer.ops import layer_kernels

EPS = 1e-5
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
FP32_TOLERANCE = 1e-6


class Problem(NamedTuple):
    ours: Callable
    stock: Callable
    operands: list  # those that need a gradient get one

    def with_operands(self, change):
        changed = [change(t.detach()).requires_grad_(t.requires_grad) for t in self.operands]
        return self._replace(operands=changed)


def random(device, dtype, *shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (2 * values).to(device, dtype).requires_grad_()


def widened(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def norm(device, dtype=torch.float32, shape=(3, 7, 43), style="llama", weight_dtype=None):
    def stock(input, weight=None):
        wide = widened(input)
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
        if style == "llama":
            return weight * normed.to(input.dtype)
        return (normed if weight is None else normed * (1.0 + widened(weight))).to(input.dtype)

    def ours(input, weight=None):
        gemma = {"weight_offset": 1.0, "rounds_before_weight": False} if style == "gemma" else {}
        return layer_kernels.rms_norm(input, weight, EPS, **gemma)

    weights = [random(device, weight_dtype or dtype, shape[-1], seed=1)] * (style != "unweighted")
    return Problem(ours, stock, [random(device, dtype, *shape), *weights])


def gate(device, dtype=torch.float32, shape=(3, 7, 43), activation="silu", up_dtype=None):
    return Problem(
        lambda gate, up: layer_kernels.gated_activation(gate, up, activation),
        lambda gate, up: ACTIVATIONS[activation](gate) * up,
        [random(device, dtype, *shape), random(device, up_dtype or dtype, *shape, seed=1)],
    )


def joined(device, dtype=torch.float32, shape=(3, 7, 86), activation="silu", gate_first=True):
    def stock(both):
        gate, up = both.chunk(2, -1)[:: 1 if gate_first else -1]
        return ACTIVATIONS[activation](gate) * up

    return Problem(
        lambda both: layer_kernels.joined_gated_activation(both, activation, gate_first),
        stock,
        [random(device, dtype, *shape)],
    )


def rotary(device, dtype=torch.float32, shape=(2, 3, 5, 44), angles=None, angle_dtype=None):
    """`angles` is their batch and width. Their halves differ, so that a mix-up shows."""

    def stock(input, cos, sin):
        turned, rest = input[..., : cos.shape[-1]], input[..., cos.shape[-1] :]
        low, high = turned.chunk(2, -1)
        turned = turned * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
        return torch.cat([turned, rest], -1)

    batch, heads, length, dim = shape
    input = random(device, dtype, batch, length, heads, dim).detach().transpose(1, 2)
    rows, width = angles or (batch, dim)
    cos, sin = random(device, angle_dtype or dtype, 2, rows, length, width, seed=1).detach()
    return Problem(layer_kernels.rotary, stock, [input.requires_grad_(), cos, sin])


KINDS = [norm, gate, joined, rotary]


def outcome(function, operands):
    """The result and the gradients. The upstream gradient is exact in every dtype."""
    result = function(*operands)
    upstream = (random("cpu", torch.float32, *result.shape, seed=2).detach() * 8).round() / 8
    leaves = [operand for operand in operands if operand.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, leaves, upstream.to(result))]


def error_of(found, exact):
    return float((found.cpu().double() - exact).norm() / exact.norm().clamp_min(1e-300))


def check(problem):
    """Shapes and dtypes are stock's, and no error is larger than stock's or than fp32's."""
    ours, stock = (outcome(function, problem.operands) for function in problem[:2])
    exact = outcome(problem.stock, problem.with_operands(lambda t: t.cpu().double()).operands)
    for index, (found, usual, expected) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (found.shape, found.dtype) == (usual.shape, usual.dtype)
        error, allowed = error_of(found, expected), error_of(usual, expected) + FP32_TOLERANCE
        assert error <= allowed, f"tensor {index} is off by {error:.3g}, and may be {allowed:.3g}"
