"""Autograd over the extension's fused losses."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.ops import gradient_shares
from leantrainer.ops.devices import Device, device_for
from leantrainer.ops.held_weights import HeldWeights
from leantrainer.ops.operands import Objective, Projection
from leantrainer.ops.unfused import unfused_logits, unfused_loss

if TYPE_CHECKING:
    from leantrainer._C import _Loss, _Sink

logger = logging.getLogger(__name__)

Ranking = tuple[Tensor, Tensor]  # float32 values and their classes, best first

_NO_GRADIENTS = (False, False, False)
_ADDING_PLANS = ("stored", "recompute")  # they take the weight's product in backward

# a weight's address -> the buffer that a loss keeps for its gradient, until that loss's backward
_awaiting_backward: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("The fused loss runs the stock way: %s.", reason)


@torch.compiler.disable
def fused_loss(
    projection: Projection,
    objective: Objective,
    scratch: int,
    ranking: Ranking | None = None,
    sink: "_Sink | None" = None,
    on_unfused: Callable[[str], None] = _warn_once,
) -> tuple[Tensor, str]:
    """The loss, and the name of the plan that made it.

    Without gradients, the same pass can fill `ranking` and stream the logits to `sink`.
    `on_unfused` is told why backward needs the real logits.
    """
    operands = projection.for_extension()
    loss = objective.for_extension(projection)
    shape = objective.target.shape if objective.reduction == "none" else ()
    if torch.is_grad_enabled() and projection.requires_grad:
        held = HeldWeights(operands[:3], [projection.dtype]), on_unfused
        result, plan = _FusedLoss.apply(*operands[:3], operands[3:], loss, shape, scratch, held)
        return result, plan
    backend = device_for(operands[0].device)
    result = torch.empty(shape, dtype=torch.float32, device=backend.device)
    arguments = (operands, loss, _flat(result), scratch, _NO_GRADIENTS, ranking, sink)
    return result, backend.run(_C.forward, *arguments)[0][0]


def empty_ranking(projection: Projection, k: int) -> Ranking:
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    shape = (projection.input.shape[:-1].numel(), k)
    device = projection.input.device
    return (
        torch.empty(shape, dtype=torch.float32, device=device),
        torch.empty(shape, dtype=torch.int64, device=device),
    )


def predict(
    projection: Projection,
    scratch: int,
    ranking: Ranking | None = None,
    sink: "_Sink | None" = None,
) -> None:
    """One pass over the logits that fills `ranking` and streams them to `sink`."""
    with torch.no_grad():
        operands = projection.for_extension()
    backend = device_for(operands[0].device)
    backend.run(_C.forward, operands, None, None, scratch, _NO_GRADIENTS, ranking, sink)


def top_k(projection: Projection, k: int, scratch: int) -> Ranking:
    """Each row's k greatest logits. Ties go to the lower class, and NaN is greatest."""
    values, indices = empty_ranking(projection, k)
    predict(projection, scratch, (values, indices))
    shape = (*projection.input.shape[:-1], k)
    return values.view(shape), indices.view(shape)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: tuple[str, float, float],
        loss: "_Loss",
        shape: tuple[int, ...],
        scratch: int,
        held: tuple[HeldWeights, Callable[[str], None]],
    ) -> tuple[Tensor, str]:
        backend = device_for(input.device)
        result = torch.empty(shape, dtype=torch.float32, device=backend.device)
        needs = ctx.needs_input_grad[:3]
        operands = (input, weight, bias, *options)
        has_gradient = weight.data_ptr() in _awaiting_backward or (
            gradient_shares.takes_shares(weight) and weight.grad is not None
        )
        facts, ledger, *sums = backend.run(
            _C.forward, operands, loss, _flat(result), scratch, needs, None, None, has_gradient
        )
        if sums[1] is not None:
            _awaiting_backward.setdefault(weight.data_ptr(), sums[1])
        # Parameters' sums become their gradients with no copy, so they are not saved tensors. The
        # rows' go with them, since a checkpoint's second run may take a plan that has none.
        is_single_use = sums[1] is not None or sums[2] is not None
        ctx.sums, row_sums = (sums, None) if is_single_use else (None, sums[0])
        kind, target, reduction, class_weight, pos_weight, *numbers = loss
        ctx.save_for_backward(
            input, weight, bias, target, class_weight, pos_weight, ledger, row_sums
        )
        ctx.settings = (options, kind, reduction, numbers, scratch)
        ctx.facts, (ctx.weights, ctx.on_unfused) = facts, held
        return result, facts[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        ctx.weights.check_versions()
        *operands, target, class_weight, pos_weight, ledger, row_sums = ctx.saved_tensors
        options, kind, reduction, numbers, scratch = ctx.settings
        loss = (kind, target, reduction, class_weight, pos_weight, *numbers)
        if reason := ctx.weights.why_unfused(operands):
            ctx.on_unfused(reason)
            results_of = functools.partial(_unfused_result, options, Objective(*loss), upstream)
            needs = ctx.needs_input_grad[:3]
            return *ctx.weights.unfused_gradients(operands, needs, results_of), *[None] * 5
        input, weight, bias = ctx.weights.as_they_were(operands)
        facts, (row_sums, weight_sums, bias_sums) = ctx.facts, ctx.sums or (row_sums, None, None)
        if ctx.sums:
            # They are about to be changed in place, so a second backward must start afresh.
            ctx.facts, ctx.sums = ("recompute", *facts[1:]), None
            if _awaiting_backward.get(weight.data_ptr()) is weight_sums:
                _awaiting_backward.pop(weight.data_ptr(), None)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        receiver = gradient_shares.receiver(ctx.next_functions[1][0])
        earlier = receiver.grad if receiver is not None and facts[0] in _ADDING_PLANS else None
        backend, grad_weight = device_for(input.device), earlier
        if needs_weight and earlier is None:
            grad_weight = _gradient_buffer(backend, weight, weight_sums)
        grad_input = _gradient_buffer(backend, input, None) if needs_input else None
        grad_bias = _gradient_buffer(backend, bias, bias_sums) if needs_bias else None
        backend.run(
            _C.backward,
            (input, weight, bias, *options),
            loss,
            _flat(upstream.contiguous()),
            scratch,
            (facts, ledger, row_sums, weight_sums, bias_sums),
            (grad_input, grad_weight, grad_bias),
            earlier is not None,
        )
        if receiver is not None and grad_weight is not None:
            gradient_shares.hand_over(receiver, grad_weight)
            grad_weight = None
        return grad_input, grad_weight, grad_bias, *[None] * 5


def _unfused_result(
    options: tuple[str, float, float], objective: Objective, upstream: Tensor, operands: list[Any]
) -> list[tuple[Tensor, Tensor | None]]:
    (dtype, scale, softcap), (input, weight, bias) = options, operands
    projection = Projection(input, weight, bias, getattr(torch, dtype), scale, softcap or None)
    loss = unfused_loss(unfused_logits(projection).float(), objective)
    return [(loss.view(upstream.shape), upstream)]


def _gradient_buffer(backend: Device, of: Tensor, sums: Tensor | None) -> Tensor:
    if sums is not None and (sums.dtype, sums.numel()) == (of.dtype, of.numel()):
        return sums if sums.shape == of.shape else sums.view(of.shape)
    return backend.allocate(of.shape, of.dtype)


def _flat(values: Tensor) -> Tensor:
    return values.view(-1) if values.dim() > 1 else values
