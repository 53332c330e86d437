"""Lets each of DataParallel's replicas add its share of a gradient as soon as it has made it.

Stock reduces all gradients in one node at the end of backward. Until then each GPU holds a whole
set, and the first then needs room for their sum as well.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.compat import paging as compat
from leantrainer.compat import pytorch
from leantrainer.compat.rebinding import swapped
from leantrainer.ops.gradient_shares import has_hooks
from leantrainer.paging.gradients import PagedGradient

_lock = threading.RLock()  # a backward pass that comes after its step has a thread for each GPU


def _takes_shares(accumulator: Any) -> bool:
    """Whether this backward pass adds to the node's weight, and nobody waits to see the sum."""
    weight = accumulator.variable
    owners = (getattr(hook, "__self__", None) for hook in pytorch.gradient_hooks([weight]))
    return (
        not torch.is_grad_enabled()
        and weight.requires_grad
        and getattr(weight, "grad_dtype", weight.dtype) == weight.dtype
        and (weight.grad is None or weight.grad.layout == torch.strided)
        and all(isinstance(owner, PagedGradient) for owner in owners)
        and pytorch.will_accumulate(accumulator)
        and not has_hooks(accumulator)
    )


def _add(weight: Tensor, share: Tensor) -> None:
    """What autograd does with a whole gradient."""
    with _lock:
        if weight.grad is None:
            weight.grad = share
        else:
            weight.grad.add_(share)
        for send in pytorch.gradient_hooks([weight]):
            send(weight)
        if weight.grad is share:  # other nodes may read the same memory
            weight.grad = torch.empty_like(weight).copy_(share)
            for send in pytorch.gradient_hooks([weight]):
                send(weight)


class _Weights(torch.autograd.Function):
    """Takes the shares that were not added at once. As in stock, an unused weight gets zeros."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return weights

    @staticmethod
    def backward(ctx: Any, *sums: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = list(sums)
        for index, (accumulator, _) in enumerate(ctx.next_functions):
            if sums[index] is None:
                weight = accumulator.variable
                if not _takes_shares(accumulator):
                    gradients[index] = torch.zeros_like(weight)
                elif weight.grad is None:
                    _add(weight, torch.zeros_like(weight))
        return tuple(gradients)


class _Copy(torch.autograd.Function):
    """One module's weight in one replica. `source` is that weight's output of `_Weights`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, copy: Tensor) -> Tensor:
        return copy

    @staticmethod
    def backward(ctx: Any, share: Tensor) -> tuple[Tensor | None, None]:
        weights, index = ctx.next_functions[0]
        accumulator = weights.next_functions[index][0]
        share = share.to(accumulator.variable.device)
        if share.layout != torch.strided or not _takes_shares(accumulator):
            return share, None
        _add(accumulator.variable, share)
        return None, None


def _replicate(model: nn.Module, devices: Sequence[int]) -> list[nn.Module]:
    replicas = nn.parallel.replicate(model, devices, not torch.is_grad_enabled())
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return replicas
    sources = dict(zip(trained, _Weights.apply(*trained), strict=True))
    for replica in replicas:
        for module, twin in zip(model.modules(), replica.modules(), strict=True):
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if weight in sources:
                    # The schedule knows a view of a parameter for a weight, and leaves it alone.
                    values = nn.Parameter(getattr(twin, name).detach(), requires_grad=False)
                    copy = _Copy.apply(sources[weight], values)
                    compat.run_when_ready(copy.grad_fn)
                    setattr(twin, name, copy)
    return replicas


def adding_shares(parallel: nn.DataParallel[Any]) -> contextlib.ExitStack:
    """For one step. One thread queues backward for all GPUs, so the shares add in a fixed order."""
    stack = contextlib.ExitStack()
    stack.enter_context(swapped(parallel, "replicate", _replicate))
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    return stack
