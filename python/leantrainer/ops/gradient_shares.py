"""Lets a backward pass add straight to a weight's `.grad`, with no second buffer of that size."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leantrainer.compat import pytorch

_allowed: list[int] = []  # ids of weights. Autograd's threads would not see a context variable.


@contextlib.contextmanager
def allowed_for(weight: Tensor) -> Iterator[None]:
    """The caller vouches that nothing relies on this weight's gradient arriving whole."""
    _allowed.append(id(weight))
    try:
        yield
    finally:
        _allowed.remove(id(weight))


def takes_shares(weight: Tensor) -> bool:
    """Whether the weight is allowed, and its gradient is or will be ordinary and unwatched."""
    if id(weight) not in _allowed or pytorch.gradient_hook_tables(weight):
        return False
    gradient = weight if weight.grad is None else weight.grad
    return (
        getattr(weight, "grad_dtype", weight.dtype) == gradient.dtype == weight.dtype
        and (gradient is weight or (type(gradient) is Tensor and not gradient.requires_grad))
        and gradient.layout == torch.strided
        and gradient.is_contiguous()
    )


def has_hooks(node: Any) -> bool:
    """A node shows its hooks only to the handle of a new one."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def receiver(node: Any) -> Tensor | None:
    """In backward, the weight to whose `.grad` `node` is about to add, if that may be done now."""
    weight: Tensor | None = getattr(node, "variable", None)
    if weight is None or torch.is_grad_enabled() or not takes_shares(weight):
        return None
    return weight if pytorch.will_accumulate(node) and not has_hooks(node) else None


def hand_over(weight: Tensor, share: Tensor) -> None:
    """Autograd would hold a share apart until the weight's last use had been differentiated."""
    if weight.grad is None:
        weight.grad = share
    elif share is weight.grad:  # the extension has added to it
        torch.autograd.graph.increment_version(share)
    else:
        weight.grad.add_(share)
