"""Runs a function that treats each row by itself on the rows that are not padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.fingerprints import fingerprint
from leantrainer.base.snapshot import apart_from_saved_hooks
from leantrainer.head import padded_ops
from leantrainer.head.padded import (
    Padded,
    PaddingNeededError,
    Recipe,
    completed,
    decide,
    own_call,
    padding_of,
)
from leantrainer.ops.held_weights import is_guarded


def guarded(function: Callable[..., Any], weights: Sequence[Any]) -> Callable[..., Any]:
    """For a later call, before which the user's code may change the weights past their versions."""
    known = [
        (weight, fingerprint(weight)) for weight in weights if weight is not None and is_guarded()
    ]

    def call(rows: Sequence[Any], _: Any) -> Any:
        if not all(torch.equal(fingerprint(weight), old) for weight, old in known):
            raise PaddingNeededError("the loss reads the padding after changing the head")
        return function(*rows)

    return call


class RealRows:
    """The `result` of `function(*rows)`, where `rows` are tensors with equally many, or None.

    `function` must hold no Padded, and must list the tensors that it holds as `weights`.
    """

    def __init__(
        self, function: Callable[..., Any], rows: Sequence[Any], weights: Sequence[Any]
    ) -> None:
        decide(rows)
        padded = [item for item in rows if type(item) is Padded]
        self._skipped = padding_of(padded)
        self._kept: Tensor | None = None
        if self._skipped is None:
            self.result = function(*map(completed, rows))
            return
        is_skipping = self._skipped.compute is not None
        self._recipe = Recipe(guarded(function, weights if is_skipping else ()), (rows, weights))
        with own_call():
            count, device = len(padded[0]), padded[0].device
            masks = (item.gaps.reshape(len(item.gaps), -1).any(1).cpu() for item in padded)
            self._gaps = torch.stack([mask.expand(count) for mask in masks]).any(0)
            if is_skipping and not self._gaps.all():
                self._kept = padded_ops.sent((~self._gaps).nonzero().view(-1), device)
            taken = [item if item is None else self._taken(item) for item in rows]
        self.result = function(*taken)

    def _taken(self, rows: Tensor) -> Tensor:
        return rows.view_as(rows) if self._kept is None else rows.index_select(0, self._kept)

    def _whole(self) -> Any:
        """The result for every row, or None while the padding has not been read."""
        skipped = self._skipped
        if skipped is None or (skipped.is_read and skipped.compute is None):
            return self.result
        if not skipped.is_read:
            return None
        with apart_from_saved_hooks(), own_call():
            return self._recipe.follow()

    def _marked(self, values: Tensor, gaps: Tensor, get: Callable[..., Any], *args: Any) -> Tensor:
        assert self._skipped is not None
        gaps = gaps.view(*gaps.shape, *[1] * (values.dim() - gaps.dim()))
        self._skipped.adopt(values, gaps, Recipe(get, (self._recipe, *args)))
        return values

    def spread(self, get: Callable[[Any], Tensor]) -> Tensor:
        """`get(result)`, which has an entry for each row, with gaps for the rows left out."""
        if (whole := self._whole()) is not None:
            return get(whole)
        values = get(self.result)
        if self._kept is None:
            return self._marked(values.clone(), self._gaps, get)
        every = values.new_ones((len(self._gaps), *values.shape[1:]))
        return self._marked(every.index_copy(0, self._kept, values), self._gaps, get)

    def pick(self, get: Callable[..., Tensor], rows: Tensor, classes: Tensor) -> Tensor:
        """`get(result, rows, classes)`, which must pass over a class of -1."""
        if (whole := self._whole()) is not None:
            return get(whole, rows, classes)
        by_row = padded_ops.sent(self._gaps, rows.device)
        gaps = by_row[rows]
        if self._kept is None:
            values = get(self.result, rows, classes)
        else:
            places = ((~by_row).cumsum(0) - 1).clamp(min=0)
            values = get(self.result, places[rows], classes.masked_fill(gaps, -1))
            values = values.masked_fill(gaps, 1)
        has_gaps = not gaps.is_cpu or gaps.any()
        return self._marked(values, gaps, get, rows, classes) if has_gaps else values
