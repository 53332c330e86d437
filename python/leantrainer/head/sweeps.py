"""Runs the sweeps that per-token quantities need, and shares them among related rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.formula import Description
from leantrainer.head.lazy import LazyLogits
from leantrainer.head.lazy_projection import LazyProjection, Rows, Take
from leantrainer.head.padded import Padded
from leantrainer.head.real_rows import RealRows
from leantrainer.ops.operands import Projection
from leantrainer.ops.self_check import failed_self_check
from leantrainer.ops.tokens import Tokens, sweep_tokens

# Rows that are this much of their parent's are swept with it, so that its other uses come free.
_MOST_ROWS = 7 / 8


def identity(form: LazyProjection) -> tuple[Any, ...]:
    """Equal for forms whose rows have the same logits and the same gradients."""
    return form.rows, _values(form.projection), _gradients(form.projection)


def _values(projection: Projection) -> tuple[Any, ...]:
    places = (t if t is None else (t.data_ptr(), t.shape) for t in projection.tensors[1:])
    return *places, projection.scale, projection.softcap


def _gradients(projection: Projection) -> tuple[bool, ...]:
    is_recorded = torch.is_grad_enabled()
    return tuple(is_recorded and t is not None and t.requires_grad for t in projection.operands)


def saves_memory(form: LazyProjection) -> bool:
    """Logits that are no wider than their input are better made real, which allows any use."""
    return form.has_rows and form.projection.classes > form.projection.weight.shape[1]


@dataclass(frozen=True)
class _Side:
    """One head's part in a sweep that passes over skipped padding."""

    sweep: RealRows
    index: int

    @property
    def known(self) -> Tokens:
        """Of the rows that were swept."""
        return self.sweep.result[self.index]

    def quantity(self, name: str) -> Tensor:
        index = self.index
        return self.sweep.spread(lambda found: getattr(found[index], name))

    def pick(self, rows: Tensor, classes: Tensor, normalized: bool) -> Tensor:
        index = self.index
        return self.sweep.pick(lambda found, *at: found[index].pick(*at, normalized), rows, classes)


@dataclass(frozen=True)
class _Record:
    values: tuple[Any, ...]
    gradients: tuple[bool, ...]
    tokens: _Side
    operands: Any  # kept alive, since `values` holds their addresses


@dataclass(frozen=True)
class Swept:
    """A sweep, as it concerns one form."""

    form: LazyProjection
    tokens: _Side
    places: Tensor  # of the form's rows among the sweep's
    has_gradient: bool

    def quantity(self, name: str) -> Tensor:
        """With a last axis of one, which broadcasts over the classes."""
        values = self.tokens.quantity(name)
        values = values if self.has_gradient else values.detach()
        return values[self.places].reshape(*self.form.shape[:-1], 1).to(self.form.device)

    def pick(self, rows: Tensor, classes: Tensor) -> Tensor:
        device = self.places.device
        with torch.set_grad_enabled(self.has_gradient):
            rows, classes = self.places[rows.to(device)], classes.to(device)
            return self.tokens.pick(rows, classes, self.form.is_normalized).to(self.form.device)


class Sweeper:
    """Sweeps for one call on one lazy tensor, and reports them."""

    def __init__(self, lazy: LazyLogits, operation: str) -> None:
        self._sources, self._operation = lazy.sources, operation
        self._leaves = lazy.description.leaves
        self._head = lazy.source.head
        self._plan = "shared sweep"
        self._pairs: dict[Any, list[Swept]] = {}

    def can_run(self, form: Description | None = None) -> bool:
        """By default, on the lazy tensor's own description."""
        leaves = self._leaves if form is None else form.leaves
        for source in self._sources:
            source.check_fresh()
        heads = [leaf.projection for leaf in leaves]
        return (
            all(saves_memory(leaf) and 0 not in leaf.shape for leaf in leaves)
            and len({head.input.device for head in heads}) == 1
            and not any(
                failed_self_check(head.input.device, "tokens", head.dtype) for head in heads
            )
        )

    def report(self, result: Tensor) -> Any:
        """The result, or NotImplemented if it may be infinite where stock's is only huge."""
        overflows = [flag for source in self._sources for flag in source.overflows]
        if any(overflows) and not result.isfinite().all():
            return NotImplemented
        self._sources[0].note_fused(self._operation, self._plan)
        for source in self._sources:
            source.is_bypassed |= result.requires_grad
        return result

    def _sweep(self, heads: list[tuple[Rows, Projection]], **options: Any) -> list[_Side]:
        head, self._plan = self._head, "sweep"
        for source in self._sources:
            source.check_unedited()
        inputs = [item.input.reshape(-1, item.input.shape[-1]) for _, item in heads]
        projections = [item.without_input() for _, item in heads]

        def run(*inputs: Tensor) -> list[Tokens]:
            given = list(map(Projection.with_input, projections, inputs))
            return sweep_tokens(
                given, head.scratch, on_unfused=head.note_unfused_backward, **options
            )

        sweep = RealRows(run, inputs, [t for item in projections for t in item.operands[1:]])
        found = [_Side(sweep, index) for index in range(len(heads))]
        for (rows, item), tokens in zip(heads, found, strict=True):
            rows.sweeps.append(_Record(_values(item), _gradients(item), tokens, item.tensors[1:]))
        return found

    def earlier(self, form: LazyProjection) -> Swept | None:
        """A sweep that has already covered these rows."""
        values, gradients = _values(form.projection), _gradients(form.projection)
        for rows, input, takes in _lineage(form):
            for record in rows.sweeps:
                if record.values == values and (
                    record.gradients == gradients or not any(gradients)
                ):
                    return _swept(form, record.tokens, input, takes)
        return None

    def one(self, form: LazyProjection, likelihoods_only: bool = False) -> Swept:
        if swept := self.earlier(form):
            return swept
        rows, input, takes = _widest(list(_lineage(form)))
        is_detached = not form.projection.input.requires_grad
        projection = replace(form.projection, input=input.detach() if is_detached else input)
        (tokens,) = self._sweep([(rows, projection)], likelihoods_only=likelihoods_only)
        return _swept(form, tokens, input, takes)

    def pair(
        self, first: LazyProjection, second: LazyProjection, second_weight: float
    ) -> list[Swept]:
        """The weight is the second's part in a mixture of the two, or 0 for no mixture."""
        key = (identity(first), identity(second), second_weight)
        mirrored = (key[1], key[0], second_weight and 1 - second_weight)
        for known, swept in self._pairs.items():
            if known[:2] == mirrored[:2] and math.isclose(known[2], mirrored[2], rel_tol=1e-12):
                return swept[::-1]
        if key not in self._pairs:
            forms = (first, second)
            heads = [(form.rows, form.projection) for form in forms]
            found = self._sweep(heads, second_weight=second_weight)
            self._pairs[key] = [
                replace(_swept(form, tokens, form.projection.input, []), has_gradient=True)
                for form, tokens in zip(forms, found, strict=True)
            ]
        return self._pairs[key]


_Ancestor = tuple[Rows, Tensor, list[tuple[Tensor, Take]]]  # with the steps from it to a form


def _lineage(form: LazyProjection) -> Any:
    rows, input, takes = form.rows, form.projection.input, []  # type: ignore[var-annotated]
    yield rows, input, takes
    while rows.parent is not None and rows.parent_input is not None:
        input, takes = rows.parent_input, [(rows.parent_input, rows.take), *takes]
        rows = rows.parent
        yield rows, input, takes


def _widest(lineage: list[_Ancestor]) -> _Ancestor:
    """The ancestor that is worth sweeping for the sake of the first one and its siblings."""
    chosen = lineage[0]
    wanted = chosen[1].shape[:-1].numel()
    for parent in lineage[1:]:
        count = parent[1].shape[:-1].numel()
        adds_padding = type(parent[1]) is Padded and type(chosen[1]) is not Padded
        if adds_padding or not (chosen[0].is_piece or wanted >= count * _MOST_ROWS):
            break
        wanted, chosen = count if chosen[0].is_piece else wanted, parent
    return chosen


def _swept(
    form: LazyProjection, tokens: _Side, input: Tensor, takes: list[tuple[Tensor, Take]]
) -> Swept:
    places = torch.arange(input.shape[:-1].numel(), device=input.device)
    for before, take in takes:
        places = take(places.reshape(*before.shape[:-1], 1))
    return Swept(form, tokens, places.reshape(-1), any(_gradients(form.projection)))
