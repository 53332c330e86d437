"""Elementwise arithmetic on the logits of one or more heads, uncomputed."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.lazy_projection import LazyProjection, Take

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "exp": torch.exp,
    "log": torch.log,
    "log1p": torch.log1p,
    "clamp": torch.clamp,
    "where": torch.where,
    "xlogy": torch.xlogy,
    "logaddexp": torch.logaddexp,
    "stack": lambda *values: torch.stack(values),  # the one that changes the shape
}


@dataclass(frozen=True, eq=False)
class Formula:
    """An operation on forms, formulas, numbers, and tensors with one value in all or one a row."""

    name: str
    operands: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def has_rows(self) -> bool:
        return self.name != "stack"

    def _parts(self) -> Iterator[Any]:
        for operand in self.operands:
            yield from operand._parts() if isinstance(operand, Formula) else (operand,)

    @property
    def size(self) -> int:
        return 1 + sum(item.size if isinstance(item, Formula) else 1 for item in self.operands)

    @property
    def leaves(self) -> tuple[LazyProjection, ...]:
        return tuple(part for part in self._parts() if isinstance(part, LazyProjection))

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = []
        for part in self._parts():
            if isinstance(part, LazyProjection | Tensor):
                found += part.tensors if isinstance(part, LazyProjection) else [part]
        return tuple(found)

    def with_tensors(self, tensors: Iterator[Any], keeps_rows: bool = True) -> "Formula":
        def changed(item: Any) -> Any:
            if isinstance(item, LazyProjection | Formula):
                return item.with_tensors(tensors, keeps_rows)
            # `...` holds a tensor's place while autograd keeps the tensor.
            return next(tensors) if isinstance(item, Tensor) or item is ... else item

        return replace(self, operands=tuple(map(changed, self.operands)))

    def take_rows(self, take: Take, is_piece: bool = False, taken: Any = None) -> "Formula":
        taken = {} if taken is None else taken

        def changed(item: Any) -> Any:
            if isinstance(item, LazyProjection | Formula):
                return item.take_rows(take, is_piece, taken)
            return take(item) if isinstance(item, Tensor) and item.dim() else item

        operands = tuple(map(changed, self.operands))
        shape = next(item.shape for item in operands if isinstance(item, LazyProjection | Formula))
        return replace(self, operands=operands, shape=shape)

    def dense(self) -> Tensor:
        values = (
            item.dense() if isinstance(item, LazyProjection | Formula) else item
            for item in self.operands
        )
        return OPERATIONS[self.name](*values).to(self.dtype)


Description = LazyProjection | Formula


def formula(name: str, *operands: Any) -> Formula:
    """In float32, with the shape of its lazy operands."""
    like = next(item for item in operands if isinstance(item, LazyProjection | Formula))
    return Formula(name, operands, like.shape, torch.float32, like.device)


def needs_gradient(description: Description) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in description.tensors)


def detached(description: Description) -> Description:
    if not needs_gradient(description):
        return description
    return description.with_tensors(t if t is None else t.detach() for t in description.tensors)
