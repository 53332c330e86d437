"""Follows each tensor from its allocation to its release, and finds the peaks."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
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


class NotAlikeError(Exception):
    """The layers that ran cannot stand for those that did not."""


@dataclass
class Repeat:
    """Two like layers in a row, the later of which stands for `times` more."""

    times: int
    # The events at which they begin and end: three in forward, and three more in any backward.
    marks: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Block:
    size: int
    part: str


_Event = tuple[_Block, int]  # and how many of it were allocated, or freed if negative


def _with_repeats(events: list[_Event], repeats: list[Repeat]) -> list[_Event]:
    copies: dict[int, list[_Event]] = {}  # by the event that they come before
    outliving: dict[_Block, int] = {}
    for repeat in repeats:
        marks = repeat.marks
        if len(marks) not in (0, 3, 6):
            raise NotAlikeError
        inside, twins = set(), []
        for start, middle, end in zip(marks[::3], marks[1::3], marks[2::3], strict=True):
            one, other = events[start:middle], events[middle:end]
            if _sizes(one) != _sizes(other):
                raise NotAlikeError
            copies[end] = other * repeat.times
            inside |= {block for block, count in one + other if count < 0}
            twins += [(a, b) for (a, count), (b, _) in zip(one, other, strict=True) if count > 0]
        # What no layer frees, such as autocast's copy of a weight, goes for all of them at once.
        outliving |= {b: repeat.times + 1 for a, b in twins if inside.isdisjoint((a, b))}
    whole: list[_Event] = []
    for index, (block, count) in enumerate(events):
        whole += copies.pop(index, ())
        whole.append((block, count * outliving.get(block, 1) if count < 0 else count))
    return whole + copies.get(len(events), [])


def _sizes(events: list[_Event]) -> list[tuple[str, int]]:
    return [(block.part, count * block.size) for block, count in events]


class MemoryTracker:
    """The allocations and releases of one phase of a dry run."""

    def __init__(self) -> None:
        self.part = "activations"  # what new tensors count as
        self.in_backward = False
        self.repeats: list[Repeat] = []
        self._blocks: dict[weakref.ref[torch.UntypedStorage], _Block] = {}
        self._events: list[_Event] = []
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

    def mark(self, repeat: Repeat) -> None:
        repeat.marks.append(len(self._events))

    def _block_of(self, tensor: Tensor, on_new: Any) -> _Block:
        storage = tensor.untyped_storage()
        key = weakref.ref(storage, self._free)
        if (block := self._blocks.get(key)) is None:
            block = self._blocks[key] = _Block(storage.nbytes(), self.part)
            on_new(block)
        return block

    def _free(self, key: "weakref.ref[torch.UntypedStorage]") -> None:
        if block := self._blocks.pop(key, None):
            self._events.append((block, -1))

    def _allocate(self, block: _Block) -> None:
        self._events.append((block, 1))

    def _settle_sums(self) -> None:
        while self._pending_sums:
            self._allocate(self._pending_sums.pop())

    def usage(self) -> Usage:
        """It follows no tensor after this."""
        self._settle_sums()
        self._blocks.clear()
        live: Counter[str] = Counter()
        largest: Counter[str] = Counter()
        for block, count in _with_repeats(list(self._events), self.repeats):
            for name in (block.part, "peak"):
                live[name] += count * block.size
                largest[name] = max(largest[name], live[name])
        return Usage(**largest)
