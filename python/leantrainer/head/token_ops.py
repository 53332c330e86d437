"""Operations that a sweep answers for a lazy tensor: single elements, and sums over the classes."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.head.formula import OPERATIONS, Formula
from leantrainer.head.lazy import FORMULA, LAZY, LazyLogits, handles
from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.head.sweeps import Sweeper
from leantrainer.head.terms import NotSummableError, sum_over_classes
from leantrainer.ops.operands import FLOAT_DTYPES, Objective

# Each pick is a dot product of its own, so more of them are better left to a matrix product.
MOST_PICKS_A_ROW = 256


def _elements(item: Any, rows: Tensor, classes: Tensor, sweeper: Sweeper) -> Any:
    if isinstance(item, LazyProjection):
        return sweeper.one(item, likelihoods_only=True).pick(rows, classes)
    if isinstance(item, Formula):
        operands = (_elements(operand, rows, classes, sweeper) for operand in item.operands)
        return OPERATIONS[item.name](*operands)
    return item.reshape(-1)[rows] if isinstance(item, Tensor) and item.dim() else item


def _result_dtype(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> torch.dtype:
    """Autocast may choose it."""
    return func(torch.empty(0, 1, dtype=lazy.dtype, device=lazy.device), *args, **kwargs).dtype


def _is_plain_index(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return all(map(_is_plain_index, item))
    return type(item) is Tensor or not isinstance(item, Tensor)


@handles(
    *(Tensor.gather, torch.gather, Tensor.take_along_dim, torch.take_along_dim),
    *(Tensor.__getitem__, Tensor.index_select, torch.index_select),
    on=LAZY,
)
def _pick(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    form, sweeper = lazy.description, Sweeper(lazy, func.__name__.strip("_"))
    if not form.has_rows or not _is_plain_index((*args, *kwargs.values())) or "out" in kwargs:
        return NotImplemented
    shape, count = form.shape, math.prod(form.shape[:-1])
    if not sweeper.can_run() or (func is Tensor.__getitem__ and _is_view(args[0])):
        return NotImplemented

    def places(numbers: Tensor) -> Tensor:
        """torch itself checks the index, and applies it to a tensor that repeats `numbers`."""
        return func(numbers.expand(shape), *args, **kwargs)

    picked = places(torch.zeros((), dtype=torch.uint8, device=form.device)).numel()
    if not picked <= count * min(MOST_PICKS_A_ROW, shape[-1] - 1):
        return NotImplemented
    rows = places(torch.arange(count, device=form.device).view(*shape[:-1], 1))
    classes = places(torch.arange(shape[-1], device=form.device))
    return sweeper.report(_elements(form, rows, classes, sweeper).to(form.dtype))


def _is_view(index: Any) -> bool:
    """A change in place must reach a view, and the logits through it."""
    items = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(item, list) or getattr(item, "ndim", 0) for item in items)


def _reduced(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _likelihood_loss(
    func: Any, lazy: LazyLogits, form: LazyProjection | Formula, objective: Objective
) -> Any:
    """Of a form whose rows are the target's, in order. The sweep skips ignored rows."""
    sweeper, classes = Sweeper(lazy, func.__name__), form.shape[-1]
    if objective.reduction not in ("none", "sum", "mean") or not sweeper.can_run(form):
        return NotImplemented
    labels = objective.target.reshape(-1).long()
    (places,) = (labels != objective.ignore_index).nonzero(as_tuple=True)
    objective.check_labels(classes)
    if len(places) < len(labels):
        form = form.take_rows(lambda rows: rows.reshape(-1, rows.shape[-1])[places.to(rows.device)])
    labels = labels[places]
    losses = -_elements(form, torch.arange(len(labels), device=labels.device), labels, sweeper)
    if smoothing := objective.label_smoothing:
        spread = sum_over_classes(form, sweeper).reshape(-1) / classes
        losses = losses * (1 - smoothing) - spread * smoothing
    weights = torch.ones_like(losses)
    if objective.class_weight is not None:
        weights = objective.class_weight[labels].float()
    slots = places.new_zeros(objective.target.numel())  # 0 for an ignored row
    slots[places] = torch.arange(1, len(places) + 1, device=places.device)
    every = F.pad(losses * weights, (1, 0))[slots]
    loss = _reduced(every.view(objective.target.shape), weights, objective.reduction)
    nothing = labels.new_zeros(0)
    return sweeper.report(loss.to(_result_dtype(func, lazy, nothing, reduction="sum")))


def adapted_cross_entropy(func: Any, lazy: LazyLogits, objective: Objective) -> Any:
    """Unlike the fused loss, a sweep can give an adapter's gradient without the whole weight's."""
    if objective.label_smoothing and (
        objective.class_weight is not None or not 0 < objective.label_smoothing <= 1
    ):
        return NotImplemented
    shape = (*objective.target.shape, lazy.form.projection.classes)
    form = replace(lazy.form, shape=shape, classes_first=False, is_normalized=True)
    return _likelihood_loss(func, lazy, form, objective)


@handles(F.nll_loss, on=(FORMULA,))
def _nll_loss(
    func: Any,
    lazy: LazyLogits,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **older: Any,
) -> Any:
    form = lazy.description
    if (
        any(value is not None for value in older.values())
        or len(form.shape) != 2
        or not form.has_rows
        or type(target) is not Tensor
        or (target.dtype, target.shape, target.device) != (torch.int64, form.shape[:1], form.device)
    ):
        return NotImplemented
    if weight is not None and (
        type(weight) is not Tensor
        or weight.requires_grad
        or (weight.shape, weight.device) != (form.shape[1:], form.device)
    ):
        return NotImplemented
    objective = Objective("cross_entropy", target, reduction, weight, None, ignore_index)
    return _likelihood_loss(func, lazy, form, objective)


def _row_sums(lazy: LazyLogits, sweeper: Sweeper) -> Tensor | None:
    if not lazy.description.has_rows or not sweeper.can_run():
        return None
    try:
        return sum_over_classes(lazy.description, sweeper)
    except NotSummableError:
        return None


def reduce_all(func: Any, lazy: Tensor, factor: float) -> Any:
    """`factor` times the sum of all elements, as the result of `func`."""
    if not (isinstance(lazy, LazyLogits) and lazy.kind):
        return lazy.sum() * factor
    sweeper = Sweeper(lazy, func.__name__)
    sums = _row_sums(lazy, sweeper)
    if sums is None:
        return NotImplemented
    return sweeper.report((sums.sum() * factor).to(_result_dtype(Tensor.sum, lazy)))


def _axes(lazy: LazyLogits, dim: Any) -> list[int] | None:
    """The axes of a reduction that takes in the classes, or None for any other."""
    ndim = lazy.dim()
    dims = range(ndim) if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    if not all(type(item) is int and -ndim <= item < ndim for item in dims):
        return None
    axes = [item % ndim for item in dims]
    return axes if ndim - 1 in axes and lazy.description.has_rows else None


@handles(Tensor.sum, torch.sum, Tensor.mean, torch.mean, Tensor.nansum, torch.nansum, on=LAZY)
def _sum(
    func: Any, lazy: LazyLogits, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    axes = _axes(lazy, options.pop("axis", dim))
    if axes is None or set(options) - {"dtype"}:
        return NotImplemented
    dtype, sweeper = _result_dtype(func, lazy, **options), Sweeper(lazy, func.__name__)
    sums = _row_sums(lazy, sweeper) if dtype in FLOAT_DTYPES else None
    if sums is None or (func.__name__ == "nansum" and sums.isnan().any()):
        return NotImplemented
    if func.__name__ == "mean":
        sums = sums / lazy.shape[-1]
    return sweeper.report(func(sums, axes, keepdim).to(dtype))


@handles(Tensor.argmax, torch.argmax)
def _known_best(
    func: Any, lazy: LazyLogits, dim: Any = None, keepdim: bool = False, **unknown: Any
) -> Any:
    """Without an earlier sweep, the ranking kernel is the quicker way."""
    form, sweeper = lazy.form, Sweeper(lazy, "argmax")
    if unknown or type(dim) is not int or _axes(lazy, dim) is None:
        return NotImplemented
    with torch.no_grad():
        swept = sweeper.earlier(form)
        if not (swept and sweeper.can_run() and swept.tokens.known.log_sum_exp.isfinite().all()):
            return NotImplemented
        best = swept.quantity("best")
    return sweeper.report(best if keepdim else best.squeeze(-1))


@handles(Tensor.isinf, torch.isinf, Tensor.isnan, torch.isnan, Tensor.isfinite, torch.isfinite)
def _all_finite(func: Any, lazy: LazyLogits) -> Any:
    """A row whose sum is finite has no other kind of logit."""
    form, sweeper = lazy.form, Sweeper(lazy, func.__name__)
    may_overflow = form.dtype == torch.float16 and abs(form.projection.scale) > 1
    if may_overflow or not sweeper.can_run():
        return NotImplemented
    if not sweeper.one(form).quantity("total").isfinite().all():
        return NotImplemented
    return sweeper.report(torch.full(form.shape, func.__name__ == "isfinite", device=form.device))


@handles(Tensor.logsumexp, torch.logsumexp, torch.special.logsumexp)
def _log_sum_exp(
    func: Any, lazy: LazyLogits, dim: Any, keepdim: bool = False, **unknown: Any
) -> Any:
    axes, sweeper = _axes(lazy, dim), Sweeper(lazy, "logsumexp")
    if unknown or axes is None or not sweeper.can_run():
        return NotImplemented
    values = sweeper.one(lazy.form, likelihoods_only=True).quantity("log_sum_exp")
    return sweeper.report(func(values, axes, keepdim).to(_result_dtype(func, lazy, 1)))
