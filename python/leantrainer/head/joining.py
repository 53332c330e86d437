"""Joins the lazy logits of a batch's parts, by joining the head's inputs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from leantrainer.compat.pytorch import gather_wrapped
from leantrainer.head.head_call import HeadCall
from leantrainer.head.lazy import LazyLogits, make_lazy
from leantrainer.head.lazy_projection import Rows
from leantrainer.head.padded import Padded


def _has_own_bias(part: LazyLogits) -> bool:
    called = part.source.projection
    return called is not None and part.form.projection.bias is called.bias


def _is_like(part: Any, first: LazyLogits) -> bool:
    """Whether the first part's weight and bias would give this part's logits too."""
    if not (isinstance(part, LazyLogits) and part.is_pending and part.source.is_fresh):
        return False
    form, called = part.form, part.source.projection
    own, other = form.projection, first.form.projection
    if not (
        called is not None
        and own.weight is called.weight
        and part.source.head is first.source.head
        and form.has_rows
        and (form.shape[1:], form.dtype) == (first.form.shape[1:], first.form.dtype)
        and (own.dtype, own.scale, own.softcap) == (other.dtype, other.scale, other.softcap)
    ):
        return False
    if own.bias is None or other.bias is None:
        return own.bias is other.bias
    if _has_own_bias(part) and _has_own_bias(first):
        return True
    return not own.bias.requires_grad and torch.equal(own.bias.to(other.bias), other.bias)


def join_rows(
    parts: Sequence[Any], join: Callable[[list[Tensor]], Tensor] = torch.cat
) -> LazyLogits | None:
    """The parts one after another on axis 0, or None if that needs their values."""
    first = parts[0]
    if not all(_is_like(part, first) for part in parts) or first.dim() < 2:
        return None
    if not first.source.head.has_plain_weight:
        return None
    for part in parts:
        part.source.check_unedited()
    inputs = [part.form.with_rows(part.form.shape[:-1]).input for part in parts]
    projection = replace(first.form.projection, input=join(inputs))
    source = HeadCall(first.source.head, projection)
    form = replace(first.form, projection=projection, shape=source.shape, rows=Rows())
    return make_lazy((source,), form, form.dense)


def _gather(gather: Callable[..., Tensor], device: int, dim: int, *parts: Any) -> Tensor:
    def join(tensors: list[Tensor]) -> Tensor:
        if any(type(tensor) is Padded for tensor in tensors):  # these operations pass gaps on
            return torch.cat([tensor.to(torch.device("cuda", device)) for tensor in tensors], dim)
        return gather(device, dim, *tensors)

    is_joinable = dim == 0 and parts[0].get_device() == device
    if is_joinable and (joined := join_rows(parts, join)) is not None:
        return joined
    real = (p.real_for("DataParallel's gather") if isinstance(p, LazyLogits) else p for p in parts)
    return join(list(real))


def gathering_lazily() -> contextlib.AbstractContextManager[None]:
    """DataParallel then moves the replicas' hidden states to the first GPU, not their logits."""
    return gather_wrapped(_gather)
