"""Real arrays that stand for views of a lazy one, and how a change to them gets back to it.

Nothing tells us of a write to real memory, so each row has a checksum. It is compared when the lazy
array next reads that row, and when the real array is dropped.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ROWS_IN_BUCKET = 64
_PIECE = 2**17  # values that are summed at once
_WORDS = {1: torch.uint8, 2: torch.int16}


def strides_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[list[int], int]:
    """Compact strides with a gap wherever `strides` have one, and the elements that they span.

    NumPy and torch then copy just when they would have copied the view itself.
    """
    compact, span, adjacent = [1] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if shape[axis] > 1:
            compact[axis] = span if strides[axis] == adjacent else span + 1
            span, adjacent = compact[axis] * shape[axis], strides[axis] * shape[axis]
    return compact, span


@functools.lru_cache(4)
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**62, size=count) * 2 + 1


def _checksums(block: Tensor) -> np.ndarray:
    flat = block.to("cpu", memory_format=torch.contiguous_format, copy=True).flatten()
    words = flat.view(_WORDS.get(block.element_size(), torch.int32)).numpy().reshape(len(block), -1)
    return words @ _multipliers(words.shape[1])


def _meet(first: range, second: range) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return any(column in longer for column in shorter)


class Loan:
    """The memory behind one real array, which has some columns of some of a table's rows."""

    def __init__(self, index: np.ndarray, columns: range, values: Tensor) -> None:
        """`values` has the axes of `index`, and then the columns."""
        self.columns, self._values = columns, values[None]
        self._order = np.argsort(index, axis=None)
        self.rows = index.reshape(-1)[self._order]  # a place is a position in these
        self.sums = np.zeros(len(self.rows), np.int64)
        self.rivals: set[Loan] = set()  # those with some of the same values
        self._array: Any = lambda: None

    def _key(self, places: np.ndarray) -> tuple[Tensor, ...]:
        found = np.unravel_index(self._order[places], self._values.shape[:-1])
        return tuple(map(torch.from_numpy, found))

    def read(self, places: np.ndarray) -> Tensor:
        return self._values[self._key(places)]

    def write(self, places: np.ndarray, block: Tensor) -> None:
        self._values[self._key(places)] = block
        self.sums[places] = _checksums(block)

    def pieces(self, places: np.ndarray) -> Iterator[np.ndarray]:
        step = max(_PIECE // len(self.columns), 1)
        return (places[start : start + step] for start in range(0, len(places), step))

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.rows, rows, "right") - 1
        return at[self.rows[at] == rows]

    def take_changes(self, places: np.ndarray) -> np.ndarray:
        """Those of `places` that were written to since the last look."""
        before = self.sums[places]
        for piece in self.pieces(places):
            self.sums[piece] = _checksums(self.read(piece))
        return places[self.sums[places] != before]

    def guard(self, array: np.ndarray | None = None) -> None:
        """NumPy refuses a change that a rival would miss."""
        if array is not None:
            self._array = weakref.ref(array)
        if (held := self._array()) is not None:
            held.flags.writeable = not self.rivals


class Loans:
    """A table's loans, by row, since a loop may hold one for each token."""

    def __init__(self) -> None:
        self._buckets: dict[int, set[Loan]] = defaultdict(set)

    def __bool__(self) -> bool:
        return bool(self._buckets)

    @staticmethod
    def _buckets_of(rows: np.ndarray) -> list[int]:
        return np.unique(rows // _ROWS_IN_BUCKET).tolist()

    def overlapping(self, rows: np.ndarray, columns: range) -> list[tuple[Loan, np.ndarray]]:
        """Each loan with some of these values, and their places in it."""
        if not self or not rows.size:
            return []
        near = set().union(*(self._buckets.get(key, ()) for key in self._buckets_of(rows)))
        first, last = rows.min(), rows.max()
        return [
            (loan, places)
            for loan in near
            if loan.rows[0] <= last and first <= loan.rows[-1] and _meet(loan.columns, columns)
            if len(places := loan.places_of(rows.reshape(-1)))
        ]

    def add(self, loan: Loan) -> None:
        for rival, _ in self.overlapping(loan.rows, loan.columns):
            loan.rivals.add(rival)
            rival.rivals.add(loan)
            rival.guard()
        for key in self._buckets_of(loan.rows):
            self._buckets[key].add(loan)

    def remove(self, loan: Loan) -> None:
        for key in self._buckets_of(loan.rows):
            self._buckets[key].discard(loan)
            if not self._buckets[key]:
                del self._buckets[key]
        while loan.rivals:
            rival = loan.rivals.pop()
            rival.rivals.discard(loan)
            rival.guard()
