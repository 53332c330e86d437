"""Logits times a tensor with one value in all or one a row, as the logits of a scaled input."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.head.formula import OPERATIONS, Formula
from leantrainer.head.lazy import FORMULA, LazyLogits, handles
from leantrainer.head.lazy_projection import LazyProjection, Rows

_FP16_ROOM = 64  # a further factor could take the input or the logits out of fp16's range


def _as_form(item: Any) -> LazyProjection | None:
    if isinstance(item, LazyProjection):
        return None if item.is_normalized or item.projection.softcap is not None else item
    if not isinstance(item, Formula) or item.name not in ("mul", "div"):
        return None
    logits, factor = item.operands
    if item.name == "mul" and not isinstance(logits, LazyProjection | Formula):
        logits, factor = factor, logits
    form = None if isinstance(factor, LazyProjection | Formula) else _as_form(logits)
    if form is None or item.dtype not in (torch.float32, form.projection.dtype):
        return None
    head, apply = form.with_rows(form.shape[:-1]), OPERATIONS[item.name]
    is_by_row = isinstance(factor, Tensor) and factor.dim() > 0
    if head.input.device != form.device or (is_by_row and head.bias is not None):
        return None
    if head.dtype == torch.float16:
        size = apply(torch.ones((), device=form.device), factor).abs()
        if not ((size == 0) | ((size >= 1 / _FP16_ROOM) & (size <= _FP16_ROOM))).all():
            return None
    input = apply(head.input.float(), factor).float()
    bias = None if head.bias is None else apply(head.bias.float(), factor)
    head = replace(head, input=input, bias=bias)
    return replace(form, projection=head, dtype=item.dtype, rows=Rows())


@handles(
    *(F.softmax, Tensor.softmax, torch.softmax, F.log_softmax, Tensor.log_softmax),
    *(torch.log_softmax, Tensor.logsumexp, torch.logsumexp, F.cross_entropy),
    on=(FORMULA,),
)
def _normalize(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """Until now they stay a formula, which can share the sweep of the unscaled logits."""
    has_added_bias = any(source.overflows for source in lazy.sources)
    form = None if has_added_bias else _as_form(lazy.description)
    if form is None:
        return NotImplemented
    return func(lazy.record(form, lambda real: real), *args, **kwargs)
