"""Keeps one copy of each large gradient: a head's, an embedding's, or that of the two when tied.

Autograd makes each use's share of a gradient apart, at the weight's full size, and then adds it.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leantrainer.base.overrides import ForwardOverride
from leantrainer.compat import pytorch
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.config import LeanConfig
from leantrainer.head.heads import find_heads
from leantrainer.ops import gradient_shares

_dense_gradient = torch.ops.aten.embedding_dense_backward


class _Lookup(torch.autograd.Function):
    """An embedding whose backward adds only the rows that were used to a gradient that exists."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.entries, ctx.padding = len(weight), padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        (ids,) = ctx.saved_tensors
        weight = gradient_shares.receiver(ctx.next_functions[0][0])
        if weight is None or weight.grad is None:
            return _dense_gradient(upstream, ids, ctx.entries, ctx.padding, False), None, None
        # Each entry is summed in the first of its slots, as stock sums it. The others hold zeros,
        # so a GPU's atomic additions give the same bits in any order, and no count is waited for.
        ids = ids.contiguous()
        entries = ids.view(-1).sort().values
        sums = _dense_gradient(upstream, torch.searchsorted(entries, ids), len(entries), -1, False)
        sums.masked_fill_((entries == ctx.padding).unsqueeze(1), 0)
        weight.grad.index_add_(0, entries, sums)
        return None, None, None


class _Lookups(TorchFunctionMode):
    """Goes around an embedding's own forward, which may scale or shift what it looks up."""

    def __call__(self, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and len(args) == 2 and torch.is_grad_enabled():
            ids, weight = args
            padding = kwargs.get("padding_idx")
            is_plain = kwargs.get("max_norm") is None and not (
                kwargs.get("sparse") or kwargs.get("scale_grad_by_freq")
            )
            is_short = type(ids) is Tensor and 0 < ids.numel() < len(weight)
            if is_plain and is_short and gradient_shares.takes_shares(weight):
                return _Lookup.apply(weight, ids, -1 if padding is None else padding % len(weight))
        return func(*args, **kwargs)


class SingleGradients:
    """Knows one model's heads and embeddings, for as long as it is trained or counted."""

    def __init__(self, model: nn.Module, config: LeanConfig) -> None:
        self._layers: list[nn.Module] = []
        self._scratch = config.scratch_bytes
        if config.fuse_head and not unsupported_reason(Feature.FUSION):
            self._layers += (part for part in model.modules() if isinstance(part, nn.Embedding))
            self._layers += (head.module for head in find_heads(model))

    def summing(self) -> contextlib.ExitStack:
        """For a step of library code that, if it fails, is run again from no gradients.

        A copy that fits the scratch is left to autograd.
        """
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                weight = vars(layer)[pytorch.PARAMETERS].get("weight")
                if weight is not None and weight.requires_grad and weight.nbytes > self._scratch:
                    stack.enter_context(gradient_shares.allowed_for(weight))
                    if isinstance(layer, nn.Embedding):
                        stack.enter_context(ForwardOverride(layer, _Lookups()))
            return stack.pop_all()
