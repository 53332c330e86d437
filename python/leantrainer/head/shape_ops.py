"""Operations that take lazy logits only as a pattern of shape, dtype and device."""

from typing import Any

import torch
from torch import Tensor

from leantrainer.head.lazy import ANYTHING, LAZY, LazyLogits, handles


def _pattern(lazy: LazyLogits) -> Tensor:
    return torch.empty((), dtype=lazy.dtype, device=lazy.device).expand(lazy.shape)


@handles(
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor),
    *(torch.zeros_like, torch.ones_like, torch.full_like, torch.empty_like),
    on=LAZY,
)
def _new(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    return func(_pattern(lazy), *args, **kwargs)


@handles(
    Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.type_as, Tensor.to, on=(ANYTHING,)
)
def _like(func: Any, tensor: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, LazyLogits) or not (isinstance(other, LazyLogits) and other.kind):
        return NotImplemented
    return func(tensor, _pattern(other), *args, **kwargs)
