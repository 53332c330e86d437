"""Elementwise operations that lazy tensors record as a formula, for a later gather or sum."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.base.snapshot import Autocast
from leantrainer.head.formula import Formula, formula
from leantrainer.head.lazy import (
    ANYTHING,
    FORMULA,
    LAZY,
    LazyLogits,
    handles,
    make_lazy,
    sources_of,
)
from leantrainer.head.padded import Padded
from leantrainer.head.row_ops import one_a_row
from leantrainer.head.sweeps import saves_memory
from leantrainer.head.token_ops import reduce_all
from leantrainer.ops.operands import FLOAT_DTYPES

_LARGEST_FORMULA = 200  # nodes, which a loop could otherwise double at each turn

_SPELLINGS = {
    "add": ("add", "__add__", "__radd__"),
    "sub": ("sub", "subtract", "__sub__", "__rsub__"),
    "mul": ("mul", "multiply", "__mul__", "__rmul__"),
    "div": ("div", "divide", "true_divide", "__truediv__", "__rtruediv__"),
    "pow": ("pow", "__pow__"),
    "neg": ("neg", "negative", "__neg__"),
    **{name: (name,) for name in ("exp", "log", "log1p", "xlogy", "logaddexp")},
}
_NAMES = {
    getattr(owner, spelling): name
    for name, spellings in _SPELLINGS.items()
    for spelling in spellings
    for owner in (torch, Tensor)
    if hasattr(owner, spelling)
} | {torch.special.xlogy: "xlogy"}
_REFLECTED = (Tensor.__rsub__, Tensor.__rtruediv__)


class _Call:
    """The operands of an elementwise call, if a formula can hold them all."""

    def __init__(self, operands: Any) -> None:
        self.lazies = [item for item in operands if isinstance(item, LazyLogits)]
        if self.lazies and self.lazies[0].dim():
            operands = [one_a_row(item, self.lazies[0].shape[-1]) for item in operands]
        self.is_recordable = (
            bool(self.lazies)
            and all(lazy.kind and lazy.description.has_rows for lazy in self.lazies)
            and all(saves_memory(leaf) for lazy in self.lazies for leaf in lazy.description.leaves)
            and all(map(self._fits, operands))
        )
        if self.is_recordable:
            # A constant may be changed in place before it is needed.
            self._given = [item.clone() if self._is_constant(item) else item for item in operands]
            self.operands = [self._described(item) for item in self._given]

    @staticmethod
    def _is_constant(item: Any) -> bool:
        return type(item) in (Tensor, torch.nn.Parameter, Padded)

    def _fits(self, item: Any) -> bool:
        shape, device = self.lazies[0].shape, self.lazies[0].device
        if isinstance(item, LazyLogits):
            return (item.shape, item.device) == (shape, device)
        if not self._is_constant(item):
            return item is None or isinstance(item, int | float)
        lengths = zip(reversed(item.shape), (1, *reversed(shape[:-1])), strict=False)
        return (
            item.layout == torch.strided
            and not item.is_complex()
            and item.dim() <= len(shape)
            and all(own in (1, full) for own, full in lengths)
            and (item.device == device or (item.dim() == 0 and item.is_cpu))
        )

    def _described(self, item: Any) -> Any:
        if isinstance(item, LazyLogits):
            return item.description
        if not self._is_constant(item):
            return item
        item = item.to(self.lazies[0].device)
        if item.numel() == 1:
            return item.reshape(())
        return item.expand(*self.lazies[0].shape[:-1], 1)

    def record(self, compute: Any, made: Formula) -> Any:
        """A lazy tensor for `compute(*operands)`, whose values `made` describes."""
        # Empty tensors show the dtype that torch would choose, and the errors that it would raise.
        probes = (
            torch.empty(0, dtype=item.dtype, device=item.device)
            if isinstance(item, Tensor) and item.dim()
            else item
            for item in self._given
        )
        dtype = compute(*probes).dtype
        if dtype not in FLOAT_DTYPES or made.size > _LARGEST_FORMULA:
            return NotImplemented
        autocast = Autocast()
        # Holding the lazy operands would make them look still wanted by the user.
        given = [... if isinstance(item, LazyLogits) else item for item in self._given]

        def replay(*values: Tensor) -> Any:
            real = iter(values)
            with autocast.replayed():
                return compute(*(next(real) if item is ... else item for item in given))

        parents = tuple(lazy.replay for lazy in self.lazies)
        return make_lazy(sources_of(self.lazies), replace(made, dtype=dtype), replay, parents)


@handles(*_NAMES, on=(ANYTHING,))
def _elementwise(func: Any, *operands: Any, **unknown: Any) -> Any:
    call, name = _Call(operands), _NAMES[func]
    count = 1 if name in ("neg", "exp", "log", "log1p") else 2
    if unknown or len(operands) != count or not call.is_recordable:
        return NotImplemented
    ordered = call.operands[::-1] if func in _REFLECTED else call.operands
    return call.record(func, formula(name, *ordered))


@handles(Tensor.clamp, torch.clamp, Tensor.clip, torch.clip, on=(ANYTHING,))
def _clamp(func: Any, value: Any, min: Any = None, max: Any = None, **unknown: Any) -> Any:
    call = _Call((value, min, max))
    if unknown or not isinstance(value, LazyLogits) or not call.is_recordable:
        return NotImplemented
    return call.record(func, formula("clamp", *call.operands))


@handles(Tensor.clamp_min, torch.clamp_min, on=LAZY)
def _clamp_min(func: Any, lazy: LazyLogits, min: Any, **unknown: Any) -> Any:
    return _clamp(torch.clamp, lazy, min, None, **unknown)


@handles(Tensor.clamp_max, torch.clamp_max, on=LAZY)
def _clamp_max(func: Any, lazy: LazyLogits, max: Any, **unknown: Any) -> Any:
    return _clamp(torch.clamp, lazy, None, max, **unknown)


@handles(Tensor.masked_fill, torch.masked_fill, on=(ANYTHING,))
def _masked_fill(func: Any, lazy: Any, mask: Any, value: Any) -> Any:
    call = _Call((lazy, mask, value))
    if not call.is_recordable or len(call.lazies) > 1 or call.lazies[0] is not lazy:
        return NotImplemented
    kept, mask, value = call.operands
    return call.record(func, formula("where", mask, value, kept))


@handles(torch.where, on=(ANYTHING,))
def _where(func: Any, *operands: Any, **unknown: Any) -> Any:
    call = _Call(operands)
    if unknown or len(operands) != 3 or not call.is_recordable:
        return NotImplemented
    return call.record(func, formula("where", *call.operands))


@handles(F.softmax, Tensor.softmax, torch.softmax, torch.special.softmax)
def _softmax(
    func: Any,
    lazy: LazyLogits,
    dim: Any = None,
    dtype: Any = None,
    _stacklevel: int = 0,
    **unknown: Any,
) -> Any:
    call = _Call((lazy,))
    if unknown or not call.is_recordable or dim not in (-1, lazy.dim() - 1):
        return NotImplemented
    if dtype not in (None, torch.float32, lazy.form.projection.dtype):
        return NotImplemented
    made = formula("exp", replace(lazy.form, is_normalized=True))
    return call.record(lambda real: real.softmax(-1, dtype=dtype), made)


@handles(torch.stack, on=(ANYTHING,))
def _stack(func: Any, tensors: Any, dim: Any = 0, **unknown: Any) -> Any:
    """Only as the first half of a mixture's logsumexp."""
    call = _Call(tensors)
    if unknown or dim != 0 or len(tensors) != 2 or len(call.lazies) != 2 or not call.is_recordable:
        return NotImplemented
    made = formula("stack", *call.operands)
    return call.record(lambda *parts: func(parts), replace(made, shape=(2, *made.shape)))


@handles(Tensor.logsumexp, torch.logsumexp, on=(FORMULA,))
def _mix(func: Any, lazy: LazyLogits, dim: Any, keepdim: bool = False, **unknown: Any) -> Any:
    stack = lazy.description
    if unknown or keepdim or stack.has_rows or dim not in (0, -lazy.dim()):
        return NotImplemented
    assert isinstance(stack, Formula)
    dtype = func(torch.empty(2, 0, dtype=stack.dtype, device=stack.device), 0).dtype
    autocast = Autocast()

    def replay(real: Tensor) -> Any:
        with autocast.replayed():
            return func(real, 0)

    return lazy.record(replace(formula("logaddexp", *stack.operands), dtype=dtype), replay)


@handles(F.kl_div, on=(ANYTHING,))
def _kl_div(
    func: Any,
    input: Any,
    target: Any,
    reduction: str = "mean",
    log_target: bool = False,
    **older: Any,
) -> Any:
    call = _Call((input, target))
    is_known = reduction in ("none", "sum", "mean", "batchmean")
    if not (is_known and call.is_recordable and len(call.lazies) == 2) or any(
        value is not None for value in older.values()
    ):
        return NotImplemented
    log_q, p = call.operands
    if log_target:
        made = formula("mul", formula("exp", p), formula("sub", p, log_q))
    else:
        made = formula("sub", formula("xlogy", p, p), formula("mul", p, log_q))
    each = call.record(lambda *both: func(*both, reduction="none", log_target=log_target), made)
    if each is NotImplemented or reduction == "none":
        return each
    count = {"sum": 1, "mean": input.numel(), "batchmean": len(input)}[reduction]
    return reduce_all(func, each, 1 / count)


@handles(F.cross_entropy)
def _soft_cross_entropy(
    func: Any,
    lazy: LazyLogits,
    target: Any,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Any:
    if (
        not isinstance(target, LazyLogits)
        or lazy.dim() != 2
        or not _Call((lazy, target)).is_recordable
    ):
        return NotImplemented
    if (
        any(value is not None for value in others.values())
        or ignore_index >= 0
        or not 0 <= label_smoothing <= 1
        or reduction not in ("none", "sum", "mean")
    ):
        return NotImplemented
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / lazy.shape[1]
    each = -(target * lazy.log_softmax(-1))
    if reduction == "none":
        return each.sum(-1)
    return reduce_all(func, each, 1 if reduction == "sum" else 1 / len(lazy))
