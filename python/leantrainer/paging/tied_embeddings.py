"""Lets the head's share of a tied weight's gradient leave before the embedding's share exists.

Autograd holds a gradient back until every use of the weight has added to it. For a tied embedding
that keeps the model's largest gradient on the device for all of backward, and two at its end.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from leantrainer.base.overrides import ForwardOverride
from leantrainer.paging.gradients import PagedGradient


def tied_embeddings(model: nn.Module) -> Iterator[nn.Embedding]:
    layers = (part for part in model.modules() if isinstance(part, nn.Linear))
    heads = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    for part in model.modules():
        if isinstance(part, nn.Embedding) and not part.sparse:
            own = dict(part.named_parameters(recurse=False))
            if own.get("weight") in heads:
                yield part


def _hand_over(weight: Tensor, paged: PagedGradient, twin: Tensor) -> None:
    share, twin.grad = twin.grad, None
    assert share is not None
    if weight.grad is None:
        weight.grad = share
    else:
        weight.grad.add_(share)
    paged.send(weight)


def _with_a_twin(
    weight: Tensor,
    paged: PagedGradient,
    module: nn.Module,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if module.weight is not weight or not weight.requires_grad:  # such as DataParallel's replica
        return forward(*args, **kwargs)
    module.weight = twin = nn.Parameter(weight.detach())
    try:
        twin.register_post_accumulate_grad_hook(functools.partial(_hand_over, weight, paged))
        return forward(*args, **kwargs)
    finally:
        module.weight = weight


def untied(embeddings: dict[nn.Embedding, PagedGradient]) -> contextlib.ExitStack:
    """Only for library code: a hook on the weight, or `autograd.grad`, would miss a share."""
    with contextlib.ExitStack() as stack:
        for module, paged in embeddings.items():
            wrapper = functools.partial(_with_a_twin, module.weight, paged)
            stack.enter_context(ForwardOverride(module, wrapper))
        return stack.pop_all()
