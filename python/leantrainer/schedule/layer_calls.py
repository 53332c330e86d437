"""One call of a layer: how to run it again, cut it into rows, and join what the parts give."""

import contextlib
import functools
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.overrides import with_innermost
from leantrainer.base.trees import NotJoinableError, as_it_is_now, combined, flattened, is_array
from leantrainer.compat.hugging_face import is_cache, is_cache_part, is_growing_cache
from leantrainer.compat.pytorch import name_of, subclasses_off, version_of

Arguments = dict[int | str, Any]  # by place or by name
Recorded = dict[str, Any]  # transformers' lists of the attentions and router logits seen so far

_HOLD_NO_TABLE = frozenset((Tensor, type(None), bool, int, tuple))  # most of any call's arguments


class JoinedCacheEntry(Tensor):
    """Keys or values of a layer that ran in parts. The layer itself used the parts, and not this.

    So its own gradient lacks a share, though the gradients that it passes on are right.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclasses_off():
            is_read = name_of(func) == "grad" and isinstance(args[0], cls) and args[0].retains_grad
            is_asked = func is torch.autograd.grad and cls in map(type, flattened(args[1]))
            if is_read or is_asked or func in (Tensor.register_hook, Tensor.retain_grad):
                raise RuntimeError(
                    "memory was short, so a layer took a few rows at a time, and the gradient of "
                    "its key-value cache would lack the layer's own use. Lower the batch size"
                )
            return func(*args, **kwargs or {})


def _table_of(value: Any) -> Any:
    """The list or dict that a layer could change in it, if any."""
    if is_cache_part(value):
        return vars(value)
    if isinstance(value, UserDict):
        return value.data
    return value if isinstance(value, list | dict) else None


def _tables_in(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) not in _HOLD_NO_TABLE and (table := _table_of(value)) is not None:
            yield table
            yield from _tables_in(table.values() if isinstance(table, dict) else table)


def _refill(table: Any, contents: Any) -> None:
    table.clear()
    table.update(contents) if isinstance(table, dict) else table.extend(contents)


def call_with(forward: Callable[..., Any], arguments: Arguments) -> Any:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return forward(
        *args, **{key: value for key, value in arguments.items() if isinstance(key, str)}
    )


def _call_again(forward: Any, arguments: Arguments, fill: Callable[[Any], Any]) -> Any:
    return call_with(forward, as_it_is_now(combined(fill, arguments)))


class LayerCall:
    """`main` is the argument under `key`: the hidden states, whose first axis is the rows."""

    def __init__(
        self, forward: Callable[..., Any], arguments: Arguments, key: int | str, recorded: Recorded
    ) -> None:
        self._forward, self._arguments = forward, arguments
        self._key, self._recorded = key, recorded
        self.main: Tensor = arguments[key]
        self.rows = self.main.shape[0] if self.main.dim() > 2 else 1
        self._tables = self._copy_tables()
        self._given = [v for v in arguments.values() if type(v) is Tensor and not v.is_inference()]
        self._versions = list(map(version_of, self._given))

    def _copy_tables(self) -> list[tuple[Any, Any]]:
        values = (*self._arguments.values(), *self._recorded.values())
        is_plain = _HOLD_NO_TABLE.issuperset(map(type, values))
        tables = (self._recorded,) if is_plain else (self._recorded, *_tables_in(values))
        return [(table, table.copy()) for table in tables]

    def run(self) -> Any:
        return call_with(self._forward, self._arguments)

    def plain_tensors(self) -> list[Tensor]:
        leaves = flattened(self._arguments)
        return [leaf for leaf in leaves if type(leaf) is Tensor and leaf.layout == torch.strided]

    def is_unchanged(self) -> bool:
        return self._versions == list(map(version_of, self._given))

    @property
    def can_rewind(self) -> bool:
        caches = filter(is_cache, self._arguments.values())
        return self.is_unchanged() and all(map(is_growing_cache, caches))

    def rewind(self) -> None:
        """Takes back what a run has added to a cache or a record."""
        for table, contents in self._tables:
            _refill(table, contents)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """As before any run, and afterwards as it is now."""
        later = self._copy_tables()
        self.rewind()
        try:
            yield
        finally:
            for table, contents in later:
                _refill(table, contents)

    def repeatable(self, empty: Callable[[Any], Any]) -> Callable[[Callable[[Any], Any]], Any]:
        """The call as it is now. `empty` replaces each leaf, and the result takes its inverse."""
        arguments = combined(empty, as_it_is_now(self._arguments))
        return functools.partial(_call_again, self._forward, arguments)

    def _row_axis(self, tensor: Any) -> int | None:
        """A guess by shape, for a probe to confirm. An image's positions have 3 rows first."""
        if not is_array(tensor) or tensor.dim() < 2 or tensor.layout != torch.strided:
            return None
        if tensor.shape[:3] == (3, *self.main.shape[:2]) and tensor is not self.main:
            return 1
        return 0 if len(tensor) == self.rows else None

    @property
    def kind(self) -> tuple[Any, ...]:
        """What a probe's finding holds for."""
        leaves = flattened(self._arguments)
        arrays = dict.fromkeys((x.dim(), self._row_axis(x)) for x in leaves if is_array(x))
        return *self._arguments, *self._recorded, *arrays, *(x for x in leaves if type(x) is bool)

    @property
    def is_unambiguous(self) -> bool:
        """Whether no other axis of the hidden states could be taken for the rows."""
        return self.main.dim() == 3 and self.rows not in self.main.shape[1:]

    def around_forward(self, wrapper: Callable[..., Any]) -> "LayerCall":
        forward = with_innermost(self._forward, wrapper)
        return LayerCall(forward, self._arguments, self._key, self._recorded)

    def with_leaves(self, change: Callable[[Any], Any]) -> "LayerCall":
        return LayerCall(
            self._forward, combined(change, self._arguments), self._key, self._recorded
        )

    def copy_of_rows(self, rows: list[int]) -> "LayerCall":
        def take(leaf: Any) -> Any:
            axis = self._row_axis(leaf)
            return (
                leaf
                if axis is None
                else leaf.index_select(axis, leaf.new_tensor(rows, dtype=torch.long))
            )

        return self.with_leaves(take)

    def _records(self) -> list[tuple[str, Any]]:
        return [item for item in self._recorded.items() if isinstance(item[1], list | tuple)]

    def _new_outputs_with_gradient(self, outputs: Any) -> set[int]:
        found = {id(leaf) for leaf in flattened(outputs) if is_array(leaf) and leaf.requires_grad}
        return found - set(map(id, flattened(self._arguments)))

    def run_in_parts(
        self,
        rows: int,
        run_each: Callable[[list["LayerCall"]], Iterator[Any]],
        joins_inner: bool = True,
    ) -> Any:
        """`run_each` gives the parts' outputs in turn. Caches and records end as after one run.

        Without `joins_inner`, only one of the outputs may have a gradient.
        """
        views: dict[int, tuple[Tensor, ...]] = {}
        wholes: dict[int, Tensor] = {}  # by their first part, which may come back unchanged

        def part_of(place: int, leaf: Any) -> Any:
            if (axis := self._row_axis(leaf)) is None:
                return leaf
            if id(leaf) not in views:
                views[id(leaf)] = leaf.split(rows, axis)
                wholes[id(views[id(leaf)][0])] = leaf
            return views[id(leaf)][place]

        count = -(-self.rows // rows)
        parts = [self.with_leaves(functools.partial(part_of, place)) for place in range(count)]
        lengths = {name: len(items) for name, items in self._records()}
        results = []
        for part, output in zip(parts, run_each(parts), strict=True):
            added = {name: items[lengths.get(name, 0) :] for name, items in self._records()}
            changed = {k: v for k, v in part._arguments.items() if _table_of(v) is not None}
            results.append((output, changed, added))
            self.rewind()
            if not joins_inner and len(part._new_outputs_with_gradient((output, added))) > 1:
                raise NotJoinableError
        sizes = [part.rows for part in parts]
        output, changed, added = combined(functools.partial(_joined, sizes, wholes), *results)
        if not joins_inner and (entries := self._new_outputs_with_gradient(changed)):
            changed = combined(
                lambda x: x.as_subclass(JoinedCacheEntry) if id(x) in entries else x, changed
            )
        for key, value in changed.items():
            _refill(_table_of(self._arguments[key]), _table_of(value))
        for name, items in added.items():
            self._recorded[name] += items
        return output


def _joined(sizes: list[int], wholes: dict[int, Tensor], first: Any, *others: Any) -> Any:
    if id(first) in wholes or all(other is first for other in others):
        return wholes.get(id(first), first)
    leaves = [first, *others]
    if not all(map(is_array, leaves)):
        is_same = torch.equal if isinstance(first, Tensor) else lambda a, b: a == b
        if getattr(first, "requires_grad", False) or not all(is_same(first, x) for x in others):
            raise NotJoinableError  # a figure of the whole batch
        return first
    row_shapes = {(len(x) / size, x.shape[1:]) for x, size in zip(leaves, sizes, strict=True)}
    if len(row_shapes) == 1 and len(first) % sizes[0] == 0:
        wholes[id(first)] = torch.cat(leaves)  # one tensor may be two outputs
        return wholes[id(first)]
    if len(first) == 1 and all(other.shape == first.shape for other in others):
        return first  # it is the same for all rows, as a position bias is
    raise NotJoinableError
