"""The map from a batch's positions to the rows that are computed for them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from leantrainer.compat.pytorch import version_of

SKIPPED = -1
_FILLING = 1.0  # for skipped positions. A zero would turn into NaN more easily

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Each device's way to gather whose backward adds repeated rows in a fixed order."""
    return rows[index] if rows.is_cuda else rows.index_select(0, index)


class RowMap:
    """Positions with one `identity` hold the same values, and share a row."""

    def __init__(self, identities: Integers) -> None:
        self.identities, self.shape = identities, identities.shape
        self.is_computed: Flags = identities != SKIPPED
        self._targets = np.flatnonzero(self.is_computed)
        _, first, self._copies = np.unique(
            identities.flat[self._targets], return_index=True, return_inverse=True
        )
        self.sources: Integers = self._targets[first]  # for each row, the position that it is from
        self.rows: Integers = np.full(self.shape, SKIPPED)  # for each position
        self.rows.flat[self._targets] = self._copies
        self._indices = functools.cache(functools.partial(_moved, self.sources, self.rows))

    @classmethod
    def of(cls, is_computed: Flags) -> "RowMap":
        positions = np.arange(is_computed.size).reshape(is_computed.shape)
        return cls(np.where(is_computed, positions, SKIPPED))

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def saves_nothing(self) -> bool:
        return len(self) == self.identities.size

    def pack(self, states: Tensor) -> Tensor:
        """[batch, length, ...] -> [1, rows, ...]"""
        sources, _, _ = self._indices(states.device)
        return states.flatten(0, 1).index_select(0, sources).unsqueeze(0)

    def unpack(self, packed: Tensor) -> Tensor:
        """[1, rows, ...] -> [batch, length, ...]"""
        sources, targets, copies = self._indices(packed.device)
        rows = packed.squeeze(0)
        states = rows.new_full((self.identities.size, *rows.shape[1:]), _FILLING)
        # A recomputation goes on to the last tensor that it has to save. These need not count.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            if len(targets) > len(sources):
                rows, sources = take(rows, copies), targets
            return states.index_put_((sources,), rows).unflatten(0, self.shape)


def _moved(sources: Integers, rows: Integers, device: torch.device) -> tuple[Tensor, ...]:
    targets = np.flatnonzero(rows != SKIPPED)
    indices = on_device(np.concatenate([sources, targets, rows.flat[targets]]), device)
    return tuple(indices.split([len(sources), len(targets), len(targets)]))


class Layout:
    """The maps of one call of a backbone, or of those of its rows that a layer takes at a time."""

    def __init__(
        self, own: RowMap, encoder: RowMap | None, is_read: Flags | None, is_causal: bool
    ) -> None:
        self.own = own
        self.encoder = encoder  # of the states that a decoder attends to
        self.is_read = is_read  # the outputs that the last layer must give, if not all
        self.is_causal = is_causal
        self._known: dict[Any, Any] = {}

    def remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        """What all the layers share is made once."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def made_from(self, tensor: Tensor, purpose: Any, make: Callable[[], Any]) -> Any:
        if tensor.requires_grad or tensor.is_inference():  # a recomputation must save the same
            return make()
        key = purpose, tensor.data_ptr(), tensor.shape, tensor.stride(), version_of(tensor)
        return self.remembered(key, lambda: (make(), tensor))[0]  # which keeps the address taken

    def _part(self, rows: Any, length: int | None = None, encoder_length: Any = None) -> "Layout":
        encoder = self.encoder and RowMap(self.encoder.identities[rows, :encoder_length])
        is_read = None if self.is_read is None else self.is_read[rows, :length]
        return Layout(RowMap(self.own.identities[rows, :length]), encoder, is_read, self.is_causal)

    def of_rows(self, rows: list[int]) -> "Layout":
        if rows == list(range(self.own.shape[0])):
            return self
        return self.remembered(("rows", *rows), lambda: self._part(rows))

    @functools.cached_property
    def cropped(self) -> "Layout":
        """Without the columns at the end that no row needs."""
        sides = (side for side in (self.own, self.encoder) if side)
        return self._part(slice(None), *(side.is_computed.nonzero()[1].max() + 1 for side in sides))

    @functools.cached_property
    def read_positions(self) -> RowMap:
        return RowMap(np.where(self.is_read, self.own.identities, SKIPPED))  # type: ignore[arg-type]

    @functools.cached_property
    def read_rows(self) -> RowMap:
        """The same, for states that are packed already."""
        return RowMap.of(self.read_positions.is_computed.flat[self.own.sources][None])

    @property
    def is_given(self) -> Flags:
        """Where the backbone's output has stock's values."""
        return self.own.is_computed if self.is_read is None else self.is_read
