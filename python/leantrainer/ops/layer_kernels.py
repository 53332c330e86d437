"""RMSNorm, the gated activation and the rotary embedding, each as one pass over memory.

Ask `takes` first. Each function computes in fp32, and gives the dtype that PyTorch's formula does.
"""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from leantrainer.compat import pytorch
from leantrainer.ops import layer_formulas
from leantrainer.ops.devices import opened
from leantrainer.ops.layer_functions import Gate, JoinedGate, RmsNorm, Rotary
from leantrainer.ops.operands import FLOAT_DTYPES
from leantrainer.ops.self_check import compile_ahead, failed_self_check

_CHECKS = ("RMSNorm", "gated activation", "rotary embedding")


def compile_for_layers(device: torch.device) -> None:
    """Returns at once, while a GPU's kernels are compiled side by side."""
    for check in _CHECKS:
        compile_ahead(device, check)


def _passes_checks(device: torch.device, dtype: torch.dtype) -> bool:
    backend = opened.get(device)
    if backend is not None and not backend.needs_checking:
        return True
    if backend is None or (_CHECKS[0], dtype) not in backend.verdicts:
        compile_for_layers(device)
    return not any(failed_self_check(device, check, dtype) for check in _CHECKS)


def takes(*tensors: Tensor | None) -> bool:
    """Whether the kernels can run on these, here and now. A GPU that fails its check says so.

    A compiler, `torch.func` and forward-mode gradients must see PyTorch's own operations.
    """
    if torch.compiler.is_compiling() or pytorch.in_func_transform():
        return False
    places = set()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        if tensor.dtype not in FLOAT_DTYPES or tensor.is_nested or not tensor.dim():
            return False
        if unpack_dual(tensor).tangent is not None:
            return False
        places.add((tensor.device, tensor.dtype))
    if len(places) > 1 and len({device for device, _ in places}) > 1:
        return False
    return all(_passes_checks(*place) for place in places)


def rms_norm(
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    rounds_before_weight: bool = True,
) -> Tensor:
    """Over the last axis. Llama rounds to the input's dtype before the weight, and Gemma after."""
    if weight is not None and weight.shape != input.shape[-1:]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but input has {tuple(input.shape)}"
        )
    settings = (eps, weight_offset, rounds_before_weight)
    if input.dim() == 4 and not input.is_contiguous() and input.stride(1) < input.stride(2):
        # Heads that were transposed for attention need no copy, and keep their layout.
        return RmsNorm.apply(input.transpose(1, 2), weight, settings).transpose(1, 2)
    return RmsNorm.apply(input, weight, settings)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for "silu", "gelu" or "gelu_tanh"."""
    if gate.shape != up.shape:
        raise ValueError(f"up has shape {tuple(up.shape)}, but gate has {tuple(gate.shape)}")
    return Gate.apply(gate, up, activation)


def joined_gated_activation(both: Tensor, activation: str, gate_first: bool = True) -> Tensor:
    """The same, on the two halves of the last axis."""
    if both.shape[-1] % 2:
        raise ValueError(f"a last axis of {both.shape[-1]} has no two halves")
    return JoinedGate.apply(both, activation, gate_first)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x * cos + rotate_half(x) * sin` on the start of each head, in the layout of `input`.

    `input` is (batch, heads, length, dim). `cos` and `sin` are (batch or 1, length, up to dim).
    Angles that are being learned need the input for their gradient, and take PyTorch's formula.
    """
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return layer_formulas.rotary(input, cos, sin).to(dtype=dtype)
    return Rotary.apply(input, cos, sin, dtype)
