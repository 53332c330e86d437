"""Autograd over the extension's kernels inside a layer. Each node saves only its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.ops import layer_formulas
from leantrainer.ops.devices import Device, device_for
from leantrainer.ops.layer_formulas import NormSettings, gate_and_up
from leantrainer.ops.operands import is_misaligned

Gradients = tuple[Tensor | None, ...]


def _with_dense_rows(tensor: Tensor) -> Tensor:
    if tensor.stride(-1) == 1 and not is_misaligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_rows(tensor: Tensor) -> Tensor:
    """The rows lie at equal steps, and do not overlap. It copies only if it must."""
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, tensor.shape[-1])
        tensor = tensor if tensor.stride(0) >= tensor.shape[1] else tensor.contiguous()
    return _with_dense_rows(tensor)


def _empty_rows(backend: Device, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    rows = torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return backend.prepared(rows)


def _needs_formula(upstream: Tensor) -> bool:
    """For a double backward, and for a gradient that is not plain memory."""
    try:
        return torch.is_grad_enabled() or type(upstream) is not Tensor or not upstream.data_ptr()
    except RuntimeError:  # it stands for a batch of gradients
        return True


def _formula_gradients(
    formula: Callable[..., Tensor], operands: Sequence[Any], needs: Sequence[bool], upstream: Tensor
) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop the search here: one operand may also lie upstream of another.
        aliases = [t.view_as(t) if need else t for t, need in zip(operands, needs, strict=True)]
        result = formula(*aliases)
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needs)


def _norm_operands(input: Tensor, weight: Tensor | None, settings: NormSettings) -> "_C._RmsNorm":
    return (_as_rows(input), None if weight is None else _with_dense_rows(weight), *settings)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, settings: NormSettings) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.settings = _, _, rounds_before_weight = settings
        backend, dtype = device_for(input.device), input.dtype
        if rounds_before_weight and weight is not None and weight.dtype != dtype:
            dtype = torch.float32
        result = _empty_rows(backend, input, dtype)
        backend.run(_C.rms_norm, _norm_operands(input, weight, settings), result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (input, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        operands = (input, weight, ctx.settings)
        if _needs_formula(upstream):
            return _formula_gradients(layer_formulas.rms_norm, operands, needs, upstream)
        backend = device_for(input.device)
        grad_input = _empty_rows(backend, input) if needs[0] else None
        grad_weight = _empty_rows(backend, weight) if needs[1] else None
        norm = _norm_operands(*operands)
        backend.run(_C.rms_norm_backward, norm, _as_rows(upstream), grad_input, grad_weight)
        return grad_input, grad_weight, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        backend = device_for(gate.device)
        result = _empty_rows(backend, gate, None if gate.dtype == up.dtype else torch.float32)
        backend.run(_C.gate, (_as_rows(gate), _as_rows(up), activation), result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (gate, up), needs = ctx.saved_tensors, ctx.needs_input_grad
        if _needs_formula(upstream):
            operands = (gate, up, ctx.activation)
            return _formula_gradients(layer_formulas.gate, operands, needs, upstream)
        backend = device_for(gate.device)
        grad_gate = _empty_rows(backend, gate) if needs[0] else None
        grad_up = _empty_rows(backend, up) if needs[1] else None
        gating = (_as_rows(gate), _as_rows(up), ctx.activation)
        backend.run(_C.gate_backward, gating, _as_rows(upstream), grad_gate, grad_up)
        return grad_gate, grad_up, None


class JoinedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: str, gate_first: bool) -> Tensor:
        ctx.save_for_backward(both)
        ctx.settings = activation, gate_first
        backend = device_for(both.device)
        result = backend.allocate((*both.shape[:-1], both.shape[-1] // 2), both.dtype)
        backend.run(_C.gate, (*gate_and_up(_as_rows(both), gate_first), activation), result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (both,), (activation, gate_first) = ctx.saved_tensors, ctx.settings
        if _needs_formula(upstream):
            operands, needs = (both, activation, gate_first), ctx.needs_input_grad
            return _formula_gradients(layer_formulas.joined_gate, operands, needs, upstream)
        backend = device_for(both.device)
        gradient = _empty_rows(backend, both)
        gating = (*gate_and_up(_as_rows(both), gate_first), activation)
        halves = gate_and_up(gradient, gate_first)
        backend.run(_C.gate_backward, gating, _as_rows(upstream), *halves)
        return gradient, None, None


class Rotary(torch.autograd.Function):
    """`cos` and `sin` are constants."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        backend, heads = device_for(input.device), _with_dense_rows(input)
        dtype = dtype or (input.dtype if input.dtype == cos.dtype == sin.dtype else torch.float32)
        result = backend.prepared(torch.empty_like(heads, dtype=dtype))
        if result.stride(-1) != 1:  # overlapping heads have no order to keep
            result = _empty_rows(backend, heads, dtype)
        ctx.layout = result.stride(), input.dtype
        backend.run(_C.rotate, heads, _with_dense_rows(cos), _with_dense_rows(sin), False, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (cos, sin), (strides, dtype) = ctx.saved_tensors, ctx.layout
        if _needs_formula(upstream):
            # The transpose of a rotation is one too, with the sines of the other half.
            sines = -sin.roll(sin.shape[-1] // 2, -1)
            return layer_formulas.rotary(upstream, cos, sines), None, None, None
        backend = device_for(upstream.device)
        # In the input's layout, the views that made the input turn it back with no copy.
        gradient = backend.prepared(
            upstream.new_empty_strided(upstream.shape, strides, dtype=dtype)
        )
        operands = map(_with_dense_rows, (upstream, cos, sin))
        backend.run(_C.rotate, *operands, True, gradient)
        return gradient, None, None, None
