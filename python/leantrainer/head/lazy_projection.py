"""What lazy logits stand for: a projection, and the shape that its logits have been given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.padded import completed
from leantrainer.ops.operands import Projection
from leantrainer.ops.unfused import unfused_logits

Take = Callable[[Tensor], Tensor]  # picks whole rows, whatever their width


@dataclass(eq=False)
class Rows:
    """Some of a head's rows: where they were taken from, and the sweeps made over them."""

    parent: "Rows | None" = None
    parent_input: Tensor | None = None
    take: Take | None = None
    is_piece: bool = False  # the parent was cut up, and its other pieces are likely to follow
    sweeps: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class LazyProjection:
    """The projection's logits, reshaped to `shape`, or with their classes moved to axis 1."""

    projection: Projection
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device  # another than the projection's, once they have been moved
    classes_first: bool = False
    is_normalized: bool = False  # these are log-probabilities instead
    rows: Rows = field(default_factory=Rows)  # of the projection's input

    @property
    def has_rows(self) -> bool:
        """Whether the last axis is the classes."""
        return not self.classes_first and self.shape[-1:] == (self.projection.classes,)

    @property
    def leaves(self) -> tuple["LazyProjection", ...]:
        return (self,)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.projection.operands

    def with_tensors(self, tensors: Iterator[Any], keeps_rows: bool = True) -> "LazyProjection":
        """Takes as many from `tensors` as it has."""
        # dataclasses.replace takes several times as long, at every step.
        old, rows = self.projection, self.rows if keeps_rows else Rows()
        input, weight, bias, adapter = next(tensors), next(tensors), next(tensors), next(tensors)
        new = Projection(input, weight, bias, old.compute_dtype, old.scale, old.softcap, adapter)
        return LazyProjection(
            new, self.shape, self.dtype, self.device, self.classes_first, self.is_normalized, rows
        )

    def with_rows(self, rows: tuple[int, ...]) -> Projection:
        input = self.projection.input
        if input.shape[:-1] == rows:
            return self.projection
        return replace(self.projection, input=input.reshape(*rows, input.shape[-1]))

    def for_kernels(self, rows: tuple[int, ...]) -> Projection:
        """Like `with_rows`, with any skipped padding computed."""
        projection = self.with_rows(rows)
        input = completed(projection.input)
        return projection if input is projection.input else replace(projection, input=input)

    def take_rows(self, take: Take, is_piece: bool = False, taken: Any = None) -> "LazyProjection":
        """Forms that are given the same dictionary as `taken` go on sharing their rows."""
        projection = self.with_rows(self.shape[:-1])
        taken, key = {} if taken is None else taken, (self.rows, projection.input.requires_grad)
        if key not in taken:
            taken[key] = take(projection.input), Rows(self.rows, projection.input, take, is_piece)
        input, rows = taken[key]
        shape = (*input.shape[:-1], projection.classes)
        return replace(self, projection=replace(projection, input=input), shape=shape, rows=rows)

    def dense(self) -> Tensor:
        logits = unfused_logits(self.projection).to(self.device, self.dtype)
        if self.is_normalized:
            logits = logits.log_softmax(-1, dtype=self.dtype)
        if self.classes_first:
            return logits.reshape(self.shape[0], *self.shape[2:], -1).movedim(-1, 1)
        return logits.reshape(self.shape)
