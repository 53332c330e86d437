"""Operations that lazy tensors record by rearranging their rows: reshapes, selections and cuts."""

import itertools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.formula import Description
from leantrainer.head.lazy import FORMS, LAZY, LazyLogits, handles, make_lazy
from leantrainer.head.lazy_projection import LazyProjection, Take
from leantrainer.head.replay import Replay


def _stand_in(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


@handles(
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
    on=LAZY,
)
def _reshape(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    form = lazy.description
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return NotImplemented
    shape = tuple(func(_stand_in(form.shape), *args, **kwargs).shape)
    if isinstance(form, LazyProjection) and not form.classes_first:
        return lazy.record(replace(form, shape=shape), func, *args, **kwargs)
    if not form.has_rows or shape[-1:] != form.shape[-1:]:
        return NotImplemented
    reshaped = form.take_rows(lambda rows: rows.reshape(*shape[:-1], rows.shape[-1]))
    return lazy.record(reshaped, func, *args, **kwargs)


@handles(
    *(Tensor.transpose, Tensor.permute, Tensor.movedim, Tensor.mT.__get__),  # type: ignore[attr-defined]
    *(torch.transpose, torch.permute, torch.movedim),
    on=LAZY,
)
def _reorder(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    form = lazy.description
    if not form.has_rows:
        return NotImplemented
    # Axes of distinct lengths show where each one went.
    ndim = len(form.shape)
    probe = func(_stand_in(tuple(range(2, ndim + 2))), *args, **kwargs)
    order = [length - 2 for length in probe.shape]
    if order[-1] == ndim - 1:
        return lazy.record(form.take_rows(lambda rows: rows.permute(order)), func, *args, **kwargs)
    if isinstance(form, LazyProjection) and order == [0, ndim - 1, *range(1, ndim - 1)]:
        shape = tuple(form.shape[axis] for axis in order)
        return lazy.record(replace(form, shape=shape, classes_first=True), func, *args, **kwargs)
    return NotImplemented


def _axes_indexed(item: Any) -> int | None:
    if item is None or item is Ellipsis:
        return 0
    if type(item) is Tensor:
        return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) in (int, slice, range) else None


def _beside(rows: Tensor, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """The logits may have been moved to another GPU than the head's, and their index with them."""
    return tuple(item.to(rows.device) if type(item) is Tensor else item for item in items)


def _with_classes(form: LazyProjection, classes: slice) -> LazyProjection:
    _, weight, bias, adapter = (t if t is None else t[classes] for t in (None, *form.tensors[1:]))
    assert weight is not None
    projection = replace(form.projection, weight=weight, bias=bias, adapter=adapter)
    return replace(form, projection=projection, shape=(*form.shape[:-1], len(weight)))


def _no_rows(lazy: LazyLogits, taken: Description) -> Tensor:
    """A batch with nothing to score must not be the one that runs out of memory."""
    for source in lazy.sources:
        source.check_fresh()
    empty = taken.dense()
    for source in lazy.sources:
        source.is_bypassed |= empty.requires_grad
    lazy.source.note_fused("getitem", "no rows")
    return empty


@handles(Tensor.__getitem__, on=LAZY)
def _select(func: Any, lazy: LazyLogits, index: Any) -> Any:
    form = lazy.description
    items = index if isinstance(index, tuple) else (index,)
    counts = [_axes_indexed(item) for item in items]
    if not form.has_rows or None in counts or not items:
        return NotImplemented
    # The index may be changed in place before the logits are made real.
    items = tuple(item.clone() if type(item) is Tensor else item for item in items)
    classes, row_items = slice(None), items
    has_ellipsis = any(item is Ellipsis for item in items[:-1])
    if has_ellipsis or sum(count or 0 for count in counts) >= len(form.shape):
        if type(items[-1]) is not slice:
            return NotImplemented
        classes, row_items = items[-1], (*items[:-1], slice(None))

    taken = form.take_rows(lambda rows: rows[_beside(rows, row_items)])
    kept = range(form.shape[-1])[classes]
    if kept.step != 1 or not kept:
        return NotImplemented
    if 0 in taken.shape:
        return _no_rows(lazy, taken)[..., classes]
    if len(kept) < form.shape[-1]:
        if not isinstance(taken, LazyProjection) or taken.is_normalized:
            return NotImplemented  # they were normalised over every class
        taken = _with_classes(taken, classes)
    if taken.shape == form.shape and all(item is Ellipsis or type(item) is slice for item in items):
        taken = form
    return lazy.record(taken, func, items)


def one_a_row(tensor: Any, classes: int) -> Any:
    """A constant that is the same for every class, as a column. Anything else as it is."""
    if type(tensor) is not Tensor or tensor.shape[-1:] != (classes,) or tensor.requires_grad:
        return tensor
    if tensor.layout != torch.strided:
        return tensor
    column = tensor[..., :1]
    is_repeated = tensor.stride(-1) == 0 or (
        tensor.dtype == torch.bool and torch.equal(tensor, column.expand_as(tensor))
    )
    return column if is_repeated else tensor


@handles(Tensor.masked_select, torch.masked_select, on=FORMS)
def _select_by_mask(func: Any, lazy: LazyLogits, mask: Any, **unknown: Any) -> Any:
    form = lazy.form
    if unknown or not form.has_rows or type(mask) is not Tensor or mask.dtype != torch.bool:
        return NotImplemented
    column, shape = one_a_row(mask, form.shape[-1]), (*form.shape[:-1], 1)
    fits = all(own in (1, full) for own, full in zip(column.shape[::-1], shape[::-1], strict=False))
    if not (fits and column.dim() <= len(shape) > 1 and column.device == form.device):
        return NotImplemented
    return lazy[column.expand(shape).squeeze(-1)].view(-1)


def _row_axis(form: Description, dim: Any) -> int | None:
    ndim = len(form.shape)
    is_valid = form.has_rows and type(dim) is int and -ndim <= dim < ndim
    return dim % ndim if is_valid and dim % ndim < ndim - 1 else None


def _with_rows_taken(lazy: LazyLogits, take: Take) -> LazyLogits:
    return lazy.record(lazy.description.take_rows(take), take)


@handles(Tensor.index_select, torch.index_select, on=LAZY)
def _select_by_index(func: Any, lazy: LazyLogits, dim: Any, index: Any, **unknown: Any) -> Any:
    axis = _row_axis(lazy.description, dim)
    if unknown or axis is None or type(index) is not Tensor or index.numel() == 0:
        return NotImplemented
    index = index.clone()
    return _with_rows_taken(lazy, lambda rows: rows.index_select(axis, index.to(rows.device)))


@handles(Tensor.gather, torch.gather, on=LAZY)
def _gather(func: Any, lazy: LazyLogits, dim: Any, index: Any, **unknown: Any) -> Any:
    axis = _row_axis(lazy.description, dim)
    if (
        unknown
        or axis is None
        or type(index) is not Tensor
        or index.numel() == 0
        or index.shape[-1:] != lazy.description.shape[-1:]
        # An index expanded over the classes takes whole rows, and its strides alone show it.
        or (index.stride(-1) != 0 and index.shape[-1] != 1)
    ):
        return NotImplemented
    column = index[..., :1].clone()
    return _with_rows_taken(
        lazy,
        lambda rows: rows.gather(
            axis, column.to(rows.device).expand(*column.shape[:-1], rows.shape[-1])
        ),
    )


def _pieces(lazy: LazyLogits, cut: Any, takes: list[Take]) -> tuple[LazyLogits, ...]:
    whole = Replay(cut, (lazy.replay,), None, torch.is_grad_enabled())
    forms = (lazy.description.take_rows(take, is_piece=True) for take in takes)
    return tuple(
        make_lazy(lazy.sources, form, operator.itemgetter(index), (whole,))
        for index, form in enumerate(forms)
    )


@handles(Tensor.unbind, torch.unbind, on=LAZY)
def _unbind(func: Any, lazy: LazyLogits, dim: Any = 0) -> Any:
    axis = _row_axis(lazy.description, dim)
    if axis is None or 0 in lazy.shape:
        return NotImplemented
    takes = [operator.methodcaller("select", axis, index) for index in range(lazy.shape[axis])]
    return _pieces(lazy, lambda real: real.unbind(axis), takes)  # type: ignore[arg-type]


@handles(Tensor.split, torch.split, Tensor.chunk, torch.chunk, on=LAZY)
def _cut(func: Any, lazy: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    axis = _row_axis(lazy.description, kwargs.get("dim", args[1] if len(args) > 1 else 0))
    if axis is None or 0 in lazy.shape:
        return NotImplemented
    lengths = [piece.shape[axis] for piece in func(_stand_in(lazy.shape), *args, **kwargs)]
    if 0 in lengths:
        return NotImplemented
    spans = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    takes = [operator.methodcaller("narrow", axis, *span) for span in spans]
    return _pieces(lazy, lambda real: real.split(lengths, axis), takes)  # type: ignore[arg-type]
