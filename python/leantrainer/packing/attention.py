"""Attention over packed rows: the model's own function, run on a few groups of like length.

A packed layer gets a `Pairs` in place of its mask. That reaches the attention function, and brings
the call here.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leantrainer.packing.row_maps import Flags, Integers, Layout, RowMap, on_device, take

# What one more call of attention costs, as pairs of tokens times the width.
_CALL_COSTS = {"cpu": 4e5, "cuda": 1.6e8}


def _rows_by_group(queries: Integers, keys: Integers, call_cost: float) -> list[list[int]]:
    """A group takes smaller rows until what it wastes on them would pay for another call."""
    groups: list[list[int]] = []
    most_queries = most_keys = pairs = 0
    for row in sorted(np.flatnonzero(queries).tolist(), key=lambda row: -queries[row] * keys[row]):
        most_queries, most_keys = max(most_queries, queries[row]), max(most_keys, keys[row])
        pairs += queries[row] * keys[row]
        if groups and (len(groups[-1]) + 1) * most_queries * most_keys - pairs <= call_cost:
            groups[-1].append(row)
        else:
            groups.append([row])
            most_queries, most_keys = queries[row], keys[row]
            pairs = most_queries * most_keys
    return sorted(map(sorted, groups))


class _Side:
    """A group's queries or its keys. A row that has fewer than the others repeats its last."""

    def __init__(self, rows: list[int], is_used: Flags, row_map: RowMap) -> None:
        is_used, counts = is_used[rows], is_used[rows].sum(1, keepdims=True)
        places = np.arange(counts.max())
        in_order = np.argsort(~is_used, axis=1, kind="stable")
        self.columns = np.take_along_axis(in_order, np.minimum(places, counts - 1), 1)
        self.is_own = places < counts
        self.is_leading = bool((self.columns == places)[self.is_own].all())
        self.rows = np.take_along_axis(row_map.rows[rows], self.columns, 1)


class _Group:
    def __init__(self, rows: list[int], queries: _Side, keys: _Side) -> None:
        self.rows, self.queries, self.keys = np.array(rows), queries, keys

    def block_of(self, pairs: Tensor) -> Tensor:
        """[batch, heads, queries, keys] -> this group's. The first three may be broadcast."""
        queries, keys, device = self.queries, self.keys, pairs.device
        if queries.is_leading and keys.is_leading:
            block = pairs[:, :, : queries.rows.shape[1], : keys.rows.shape[1]]
            return block[on_device(self.rows, device)] if len(block) > 1 else block
        wanted = self.rows[:, None, None], queries.columns[:, :, None], keys.columns[:, None]
        heads_last = pairs.movedim(1, -1)
        index = tuple(
            on_device(np.minimum(places, size - 1), device)
            for places, size in zip(wanted, heads_last.shape, strict=False)
        )
        return heads_last[index].movedim(-1, 1).contiguous()

    def mask_from(self, mask: Tensor) -> Tensor:
        block = self.block_of(mask)
        if self.keys.is_own.all():
            return block
        hidden = False if block.dtype == torch.bool else torch.finfo(block.dtype).min
        return block.where(on_device(self.keys.is_own[:, None, None], block.device), hidden)

    def implied_mask(self, is_causal: bool, like: Tensor) -> Tensor:
        """For a call that had none."""
        is_seen = on_device(self.keys.is_own[:, None, None], like.device)
        if is_causal:
            queries, keys = (on_device(s.columns, like.device) for s in (self.queries, self.keys))
            is_seen = is_seen & (queries[:, None, :, None] >= keys[:, None, None])
        return like.new_zeros(()).where(is_seen, torch.finfo(like.dtype).min)


class _Groups:
    """Moves packed rows into the groups, and back."""

    def __init__(self, own: RowMap, keys: RowMap, width: int, device: torch.device) -> None:
        is_query = np.zeros(own.shape, bool)
        is_query.flat[own.sources] = True  # a shared prefix asks once, and is seen by all its rows
        call_cost = _CALL_COSTS["cpu" if device.type == "cpu" else "cuda"] / width
        self.members = [
            _Group(rows, _Side(rows, is_query, own), _Side(rows, keys.is_computed, keys))
            for rows in _rows_by_group(is_query.sum(1), keys.is_computed.sum(1), call_cost)
        ]
        self._shapes, self._slots = {}, {}
        for name in ("queries", "keys"):
            sides = [getattr(group, name) for group in self.members]
            self._shapes[name] = [side.rows.shape for side in sides]
            self._slots[name] = np.concatenate([side.rows.ravel() for side in sides])
        _, self._slots["results"] = np.unique(self._slots["queries"], return_index=True)
        counts = {"queries": len(own), "keys": len(keys), "results": len(self._slots["queries"])}
        self._indices = {
            name: on_device(slots, device)
            for name, slots in self._slots.items()
            if not np.array_equal(slots, np.arange(counts[name]))
        }

    def _gathered(self, name: str, rows: Tensor) -> Tensor:
        return take(rows, self._indices[name]) if name in self._indices else rows

    def split(self, name: str, packed: Tensor) -> Iterator[Tensor]:
        """[1, heads, rows, size] -> each group's [batch, heads, length, size]"""
        rows, shapes = self._gathered(name, packed.squeeze(0).transpose(0, 1)), self._shapes[name]
        parts = rows.split([count * length for count, length in shapes]) if shapes[1:] else [rows]
        for part, shape in zip(parts, shapes, strict=True):
            yield part.unflatten(0, shape).transpose(1, 2)

    def join(self, results: list[Tensor]) -> Tensor:
        """Each group's [batch, length, heads, size] -> [1, rows, heads, size]"""
        parts = [result.flatten(0, 1) for result in results]
        return self._gathered("results", torch.cat(parts) if parts[1:] else parts[0]).unsqueeze(0)


class Pairs:
    """Stands for a mask or a bias of [batch, heads, queries, keys], or for the lack of a mask.

    It is no tensor, so a layer that does anything else with it raises, and is not packed.
    """

    ndim = 4

    def __init__(self, whole: Tensor | None, layout: Layout, is_cross: bool) -> None:
        self.whole, self._layout, self._is_cross = whole, layout, is_cross

    def __getitem__(self, index: Any) -> "Pairs":
        """transformers 4 cuts a mask to the number of keys."""
        if index != (*[slice(None)] * 3, slice(len(self._keys))):
            raise TypeError("a packed layer's mask cannot be indexed")
        return self

    @property
    def _keys(self) -> Any:
        return self._layout.encoder if self._is_cross else self._layout.own

    def _masks(self, groups: _Groups, query: Tensor) -> list[Tensor]:
        layout, mask, members = self._layout, self.whole, groups.members
        if mask is not None:
            return layout.made_from(mask, groups, lambda: [g.mask_from(mask) for g in members])
        is_causal = layout.is_causal and not self._is_cross
        return layout.remembered(
            (groups, query.dtype), lambda: [g.implied_mask(is_causal, query) for g in members]
        )

    def attend(
        self,
        function: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """`function` takes a group's query, key, value and mask, and puts the heads third."""
        own, keys, device = self._layout.own, self._keys, query.device
        found = [(len(item), item.shape[-2]) for item in (query, key, value)]
        if found != [(1, len(side)) for side in (own, keys, keys)]:
            raise TypeError("the attention of a packed layer is not over its packed rows")
        width = query.shape[1] * query.shape[3]
        groups = self._layout.remembered(
            (self._is_cross, width, device), lambda: _Groups(own, keys, width, device)
        )
        biases = {name: item.whole for name, item in options.items() if isinstance(item, Pairs)}
        results = []
        for group, *operands in zip(
            groups.members,
            groups.split("queries", query),
            groups.split("keys", key),
            groups.split("keys", value),
            self._masks(groups, query),
            strict=True,
        ):
            blocks = {name: group.block_of(bias) for name, bias in biases.items()}
            results.append(function(*operands, **options | blocks))
        return groups.join(results)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For a layer that calls PyTorch's attention itself."""
        if func.__name__ != "scaled_dot_product_attention":
            return NotImplemented
        options = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
        query, key, value, mask = map(options.pop, SDPA_ARGUMENTS[:4])
        return mask.attend(
            functools.partial(_heads_third, func), query, key, value, **options
        ).transpose(1, 2)


SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _heads_third(function: Callable[..., Tensor], /, *operands: Tensor, **options: Any) -> Tensor:
    return function(*operands, **options).transpose(1, 2)


def ragged(function: Callable[..., Any], module: nn.Module, /, *args: Any, **options: Any) -> Any:
    """Stands in for one of transformers' attention functions, and changes only a packed call."""
    mask = args[3] if len(args) == 4 else options.get("attention_mask")
    if not isinstance(mask, Pairs):
        return function(module, *args, **options)
    options.pop("attention_mask", None)
    return mask.attend(functools.partial(_first, function, module), *args[:3], **options), None


def _first(function: Callable[..., Any], /, *args: Any, **options: Any) -> Tensor:
    return function(*args, **options)[0]
