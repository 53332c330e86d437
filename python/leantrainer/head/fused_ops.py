"""Operations that run fused on lazy logits: three losses, argmax and top-k."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.head.lazy import ANYTHING, LAZY, LOG_PROBABILITIES, LazyLogits, handles
from leantrainer.head.padded import Padded, Recipe, completed, own_call, padding_of
from leantrainer.head.padded_ops import sent
from leantrainer.head.real_rows import RealRows, guarded
from leantrainer.head.token_ops import adapted_cross_entropy
from leantrainer.ops.fused import Ranking, empty_ranking, fused_loss, top_k
from leantrainer.ops.operands import FLOAT_DTYPES, Objective, Projection, autocast_dtype
from leantrainer.ops.self_check import failed_self_check, loss_check

# Each further class can cost a pass over a tile, so a long ranking is better left to PyTorch.
_LONGEST_RANKING = 256


def _is_constant(tensor: Any, lazy: LazyLogits, dtypes: Any = FLOAT_DTYPES) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dtype in dtypes
        and tensor.layout == torch.strided
        and tensor.device == lazy.form.device
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def is_runnable(lazy: LazyLogits, operation: str) -> bool:
    for source in lazy.sources:
        source.check_fresh()
    projection = lazy.form.projection
    return failed_self_check(projection.input.device, operation, projection.dtype) is None


def _loss_beside_gaps(
    score: Callable[..., tuple[Tensor, str]], projection: Projection, objective: Objective
) -> tuple[Tensor, str]:
    """A cross-entropy of a Padded input. The kernels pass over ignored rows by themselves."""
    input: Any = projection.input
    skipped, target, ignored = padding_of([input]), objective.target.long(), objective.ignore_index
    if skipped is None:
        return score(projection.with_input(completed(input)), objective)
    input.recipe()
    with own_call():
        gaps = sent(input.gaps.any(-1), target.device) & (target != ignored)
        known = projection.with_input(input.view_as(input))
    if objective.reduction != "none":
        # The kernels wait for their check of the labels, and so that answers for the gaps too.
        refused = projection.classes + (ignored == projection.classes)
        try:
            return score(known, replace(objective, target=target.masked_fill(gaps, refused)))
        except ValueError:
            pass
        return score(projection.with_input(completed(input)), objective)
    gaps &= (target >= 0) & (target < projection.classes)  # a bad label must still be refused
    given = target.masked_fill(gaps, ignored) if skipped.compute else target
    losses, plan = score(known, replace(objective, target=given))
    if not gaps.is_cpu or gaps.any():
        head = projection.without_input()
        in_full = guarded(lambda rows: score(head.with_input(rows), objective)[0], head.tensors[1:])
        given_again = ([input], (*head.tensors[1:], objective.target, objective.class_weight))
        skipped.adopt(losses := losses.clone(), gaps, Recipe(in_full, given_again))
    return losses, plan


def _run_loss(func: Any, lazy: LazyLogits, objective: Objective, dtype: torch.dtype) -> Any:
    form, source = lazy.form, lazy.source
    rows = (
        objective.target.shape if objective.kind == "cross_entropy" else objective.target.shape[:-1]
    )
    size = (objective.kind, rows.numel(), form.projection.classes, source.head.scratch)
    checks = {loss_check(*size), loss_check(*size, is_plain=source.lookahead is None)}
    if not all(is_runnable(lazy, check) for check in checks):
        return NotImplemented

    objective = objective.to(form.projection.input.device)
    ranking = sink = None
    ahead = source.lookahead
    may_skip = objective.kind == "cross_entropy" and not (ahead and (ahead.k or ahead.sink_for))
    projection = (form.with_rows(rows) if may_skip else form.for_kernels(rows)).merged()
    if ahead and not (torch.is_grad_enabled() and projection.requires_grad):
        ranking = empty_ranking(projection, ahead.k) if 0 < ahead.k <= projection.classes else None
        is_whole = rows.numel() * projection.classes == torch.Size(source.shape).numel()
        sink = ahead.sink_for(source) if ahead.sink_for and is_whole else None
    head = source.head
    source.check_unedited()
    score = functools.partial(
        fused_loss,
        scratch=head.scratch,
        ranking=ranking,
        sink=sink,
        on_unfused=head.note_unfused_backward,
    )
    if type(projection.input) is Padded:
        loss, plan = _loss_beside_gaps(score, projection, objective)
    else:
        loss, plan = score(projection, objective)
    source.scored, source.ranking = form.projection, ranking
    for item in lazy.sources:
        item.is_bypassed |= loss.requires_grad
    if ahead and ahead.on_streamed and sink:
        ahead.on_streamed(source)
    # Stock's backward holds the log-probabilities, their gradient and that of the logits.
    copies = 3 if objective.kind == "cross_entropy" else 1
    source.note_fused(func.__name__, plan, copies * torch.Size(form.shape).numel() * dtype.itemsize)
    return loss.to(form.device, loss.dtype if autocast_dtype(loss.device) else dtype)


@handles(F.nll_loss, on=(LOG_PROBABILITIES,))
@handles(F.cross_entropy)
def _cross_entropy(
    func: Any,
    lazy: LazyLogits,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **unknown: Any,
) -> Any:
    form = lazy.form
    classes = form.projection.classes
    if form.classes_first:
        rows = (form.shape[0], *form.shape[2:])
    elif form.has_rows and len(form.shape) <= 2:
        rows = form.shape[:-1]
    else:
        return NotImplemented
    if (
        any(value is not None for value in unknown.values())
        or not (_is_constant(target, lazy, (torch.int64, torch.uint8)) and target.shape == rows)
        or not (weight is None or (_is_constant(weight, lazy) and weight.shape == (classes,)))
    ):
        return NotImplemented
    objective = Objective(
        "cross_entropy", target, reduction, weight, None, ignore_index, label_smoothing
    )
    if form.projection.trains_adapter:
        loss = adapted_cross_entropy(func, lazy, objective)
        if loss is not NotImplemented:
            return loss
    return _run_loss(func, lazy, objective, form.dtype)


def _per_class(tensor: Any, lazy: LazyLogits) -> Tensor | None:
    """`tensor` as one value a class, if that is how it broadcasts."""
    form = lazy.form
    classes = form.projection.classes
    if not _is_constant(tensor, lazy) or tensor.dim() > len(form.shape):
        return None
    is_row = form.has_rows and tensor.shape[-1:] == (classes,) and tensor.numel() == classes
    return tensor.reshape(-1).expand(classes) if is_row or tensor.numel() == 1 else None


@handles(F.binary_cross_entropy_with_logits, F.mse_loss)
def _elementwise_loss(
    func: Any, lazy: LazyLogits, target: Any, reduction: str = "mean", **options: Any
) -> Any:
    form = lazy.form
    is_binary = func is F.binary_cross_entropy_with_logits
    given = {name: value for name, value in options.items() if value is not None}
    weights = {name: _per_class(value, lazy) for name, value in given.items()}
    if (
        form.classes_first
        or reduction not in ("mean", "sum")
        or not (_is_constant(target, lazy) and target.shape == form.shape)
        or not set(given).issubset(("weight", "pos_weight") if is_binary else ())
        or any(weight is None for weight in weights.values())
    ):
        return NotImplemented
    objective = Objective(
        "binary" if is_binary else "squared", target.reshape(-1, form.projection.classes), reduction
    )
    objective = replace(
        objective, class_weight=weights.get("weight"), pos_weight=weights.get("pos_weight")
    )
    return _run_loss(func, lazy, objective, torch.promote_types(form.dtype, target.dtype))


def _rank(func: Any, lazy: LazyLogits, k: Any, dim: Any, needs_values: bool) -> Ranking | None:
    form, source = lazy.form, lazy.source
    if (
        not form.has_rows
        or type(dim) is not int
        or dim not in (-1, len(form.shape) - 1)
        or type(k) is not int
        or not 1 <= k <= min(form.projection.classes, _LONGEST_RANKING)
        or (needs_values and torch.is_grad_enabled() and form.projection.requires_grad)
        or not is_runnable(lazy, "predictions")
    ):
        return None
    was_scored = source.scored is form.projection
    if was_scored and source.ranking and source.ranking[0].shape[-1] >= k:
        values, indices = (part[:, :k].clone() for part in source.ranking)
        source.note_fused(func.__name__, "with the loss")
    else:
        source.check_unedited()
        input, head, scratch = (
            form.projection.input,
            form.projection.without_input(),
            source.head.scratch,
        )
        ranked = RealRows(
            lambda rows: top_k(head.with_input(rows), k, scratch),
            [input.reshape(-1, input.shape[-1])],
            head.tensors[1:],
        )
        values, indices = (ranked.spread(operator.itemgetter(part)) for part in range(2))
        source.note_fused(func.__name__, "sweep")
    if was_scored and source.lookahead:
        source.lookahead.k = max(source.lookahead.k, k)
    shape = (*form.shape[:-1], k)
    return values.reshape(shape).to(form.device, form.dtype), indices.reshape(shape).to(form.device)


@handles(Tensor.argmax, torch.argmax, Tensor.max, torch.max)
def _best(
    func: Any,
    lazy: LazyLogits,
    dim: Any = None,
    keepdim: bool = False,
    axis: Any = None,
    **unknown: Any,
) -> Any:
    is_max = func.__name__ == "max"
    ranking = None if unknown else _rank(func, lazy, 1, axis if dim is None else dim, is_max)
    if ranking is None:
        return NotImplemented
    values, indices = ranking if keepdim else (part.squeeze(-1) for part in ranking)
    return torch.return_types.max((values, indices)) if is_max else indices


@handles(Tensor.topk, torch.topk)
def _top_k(
    func: Any,
    lazy: LazyLogits,
    k: Any,
    dim: Any = -1,
    largest: bool = True,
    sorted: bool = True,
    **unknown: Any,
) -> Any:
    ranking = None if unknown or not largest else _rank(func, lazy, k, dim, True)
    return NotImplemented if ranking is None else torch.return_types.topk(ranking)


def _refuse_if_bypassed(func: Any, tensor: Any) -> None:
    if isinstance(tensor, LazyLogits) and any(item.is_bypassed for item in tensor.sources):
        raise RuntimeError(
            f"{func.__name__} came after the loss of {tensor.source.head.name} was fused, so these "
            "logits get no gradient. Call retain_grad() on them before the loss, or use "
            "LeanConfig(fuse_head=False)"
        )


@handles(Tensor.register_hook, Tensor.retain_grad, on=LAZY)
def _watch_gradient(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    _refuse_if_bypassed(func, lazy)
    return NotImplemented


@handles(torch.autograd.grad, on=(ANYTHING,))
def _ask_gradient(func: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in inputs:
        _refuse_if_bypassed(func, tensor)
    return NotImplemented
