"""What a projection can absorb: casts, scaling, tanh, a bias, an adapter and log_softmax."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.head.adapters import summed
from leantrainer.head.formula import detached
from leantrainer.head.lazy import LAZY, LOGITS, LazyLogits, handles, make_lazy, sources_of
from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.ops.operands import FLOAT_DTYPES


@handles(Tensor.contiguous, Tensor.clone, torch.clone, on=LAZY)
def _same_values(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    return lazy.record(lazy.description, func, *args, **kwargs)


@handles(Tensor.detach, torch.detach, on=LAZY)
def _detach(func: Any, lazy: LazyLogits) -> Any:
    return lazy.record(detached(lazy.description), func)


@handles(
    Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.to, Tensor.type, Tensor.type_as, on=LAZY
)
def _cast(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    form = lazy.description
    if "memory_format" in kwargs:
        return NotImplemented
    args = tuple(_empty_like(arg) if isinstance(arg, LazyLogits) else arg for arg in args)
    probe = func(_empty_like(lazy), *args, **kwargs)
    if not isinstance(probe, Tensor):
        return probe
    dtypes = (torch.float32, *(leaf.projection.dtype for leaf in form.leaves))
    is_moved = probe.device != form.device
    if probe.dtype not in dtypes or probe.device.type != form.device.type:
        return NotImplemented
    if is_moved and not isinstance(form, LazyProjection):
        return NotImplemented
    return lazy.record(replace(form, dtype=probe.dtype, device=probe.device), func, *args, **kwargs)


def _empty_like(lazy: LazyLogits) -> Tensor:
    return torch.empty(0, dtype=lazy.dtype, device=lazy.device)


def _scaled(form: LazyProjection, operand: Any, divides: bool) -> LazyProjection | None:
    if not (isinstance(operand, int | float) and math.isfinite(operand) and operand != 0):
        return None
    projection, factor = form.projection, 1 / operand if divides else operand
    scale = projection.scale * factor
    softcap = None if projection.softcap is None else projection.softcap * abs(factor)
    if not 1e-12 < abs(scale) < 1e12 or not 1e-12 < (softcap or 1) < 1e12:
        return None
    if factor == 1:
        return form
    return replace(form, projection=replace(projection, scale=scale, softcap=softcap))


_DIVISIONS = (Tensor.div, Tensor.__truediv__, Tensor.true_divide, torch.div, torch.true_divide)
_DIVISIONS_IN_PLACE = (Tensor.div_, Tensor.__itruediv__)


@handles(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul, *_DIVISIONS)
def _scale(func: Any, lazy: LazyLogits, other: Any, **unknown: Any) -> Any:
    form = None if unknown else _scaled(lazy.form, other, func in _DIVISIONS)
    return NotImplemented if form is None else lazy.record(form, func, other)


@handles(Tensor.mul_, Tensor.__imul__, *_DIVISIONS_IN_PLACE)
def _scale_in_place(func: Any, lazy: LazyLogits, other: Any, **unknown: Any) -> Any:
    divides = func in _DIVISIONS_IN_PLACE
    form = None if unknown else _scaled(lazy.form, other, divides)
    apply = operator.truediv if divides else operator.mul
    is_done = form is not None and (
        (type(other) in (int, float) and other == 1)  # the usual temperature
        or lazy.rescale(form, lambda real: apply(real, other))
    )
    return lazy if is_done else NotImplemented


@handles(Tensor.tanh, torch.tanh, F.tanh)
def _cap(func: Any, lazy: LazyLogits, **unknown: Any) -> Any:
    form = lazy.form
    if unknown or form.projection.softcap is not None:
        return NotImplemented
    return lazy.record(replace(form, projection=replace(form.projection, softcap=1.0)), func)


@handles(Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
def _add_bias(func: Any, lazy: LazyLogits, other: Any, *more: Any, **unknown: Any) -> Any:
    form = lazy.form
    projection = form.projection
    if (
        more
        or unknown
        or type(other) not in (Tensor, torch.nn.Parameter)
        or not form.has_rows
        or projection.softcap is not None
        or other.dtype not in FLOAT_DTYPES
        or other.device != form.device
        or other.shape[-1:] != (other.numel(),)
        or other.numel() != projection.classes
        or other.dim() > len(form.shape)
    ):
        return NotImplemented
    other = other.clone()  # a buffer may change before the logits are made real
    bias = other.reshape(-1).to(projection.input.device) / projection.scale
    is_lost = bias.detach().to(projection.dtype).isinf() & other.to(bias.device).isfinite()
    lazy.source.overflows.append(is_lost.any())  # as a mask of -1e9 is in fp16
    projection = replace(
        projection, bias=bias if projection.bias is None else projection.bias + bias
    )
    dtype = torch.promote_types(form.dtype, other.dtype)
    return lazy.record(replace(form, projection=projection, dtype=dtype), func, other)


@handles(Tensor.add, Tensor.__add__, torch.add)
def _add_head(func: Any, lazy: LazyLogits, other: Any, *more: Any, **unknown: Any) -> Any:
    if more or unknown or not isinstance(other, LazyLogits) or other.kind != LOGITS:
        return NotImplemented
    widest_first = sorted((lazy, other), key=lambda item: -item.form.projection.weight.shape[1])
    sources = sources_of(widest_first)
    for source in sources:
        source.check_unedited()
    form = summed(*(item.form for item in widest_first))
    if form is None:
        return NotImplemented
    return make_lazy(sources, form, func, (lazy.replay, other.replay))


@handles(F.log_softmax, Tensor.log_softmax, torch.log_softmax, torch.special.log_softmax)
def _log_softmax(
    func: Any,
    lazy: LazyLogits,
    dim: Any = None,
    dtype: Any = None,
    _stacklevel: int = 0,
    **unknown: Any,
) -> Any:
    form = lazy.form
    ndim = len(form.shape)
    axis = 1 if form.classes_first else ndim - 1
    if (
        unknown
        or not (form.has_rows or form.classes_first)
        or type(dim) is not int
        or dim not in (axis, axis - ndim)
    ):
        return NotImplemented
    # Autocast may choose the dtype, and may be off by the time the values are wanted.
    probe = torch.empty(0, dtype=form.dtype, device=form.projection.input.device)
    dtype = probe.log_softmax(0, dtype=dtype).dtype
    if dtype not in (torch.float32, form.projection.dtype):
        return NotImplemented
    normalized = replace(form, dtype=dtype, is_normalized=True)
    return lazy.record(normalized, Tensor.log_softmax, dim, dtype=dtype)
