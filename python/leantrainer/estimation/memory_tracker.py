"""Follows each tensor from its allocation to its release, and finds the peaks."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.compat.pytorch import tree_leaves


class Usage(NamedTuple):
    """Bytes. Each part is at its own largest, so together they can pass the peak."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    predictions: int = 0
    peak: int = 0

    def merged(self, other: "Usage") -> "Usage":
        """For two phases, one after the other."""
        return Usage(*map(max, self, other))


class Counts(NamedTuple):
    """Of a step that has failed."""

    usage: Usage  # without the optimizer
    rows_that_fit: int = 0
    length_that_fits: int = 0


@dataclass
class _Block:
    size: int
    part: str


class MemoryTracker:
    """The allocations and releases of one phase of a dry run."""

    def __init__(self) -> None:
        self.part = "activations"  # what new tensors count as
        self.in_backward = False
        self._blocks: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()
        self._events: list[tuple[_Block, int]] = []
        self._pending_sums: list[_Block] = []

    def count_as(self, part: str, tensors: Iterable[Any]) -> None:
        """Counts the tensors, if they are new, and puts their whole lives under `part`."""
        for tensor in tensors:
            if type(tensor) in (Tensor, torch.nn.Parameter):
                self._block_of(tensor, self._allocate).part = part

    def on_result(self, operation: Any, result: Any) -> None:
        self._settle_sums()
        # Autograd adds gradients up in place unless it is watched, so the old one goes first.
        is_sum = self.in_backward and operation is torch.ops.aten.add.Tensor
        for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if type(tensor) is Tensor and not operation.is_view:
                self._block_of(tensor, self._pending_sums.append if is_sum else self._allocate)

    def _block_of(self, tensor: Tensor, on_new: Any) -> _Block:
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            block = self._blocks[storage] = _Block(storage.nbytes(), self.part)
            weakref.finalize(storage, self._events.append, (block, -1))
            on_new(block)
        return self._blocks[storage]

    def _allocate(self, block: _Block) -> None:
        self._events.append((block, 1))

    def _settle_sums(self) -> None:
        while self._pending_sums:
            self._allocate(self._pending_sums.pop())

    def usage(self) -> Usage:
        self._settle_sums()
        live: Counter[str] = Counter()
        largest: Counter[str] = Counter()
        for block, sign in list(self._events):
            for name in (block.part, "peak"):
                live[name] += sign * block.size
                largest[name] = max(largest[name], live[name])
        return Usage(**largest)
