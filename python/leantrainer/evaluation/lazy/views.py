"""Arrays that are described row by row, where a row runs along the classes.

An array is an index into a table of rows. Slices, masks and reshapes act on that index, which is
as small as the labels. All else is a new table, whose rows are computed from its operands' rows.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leantrainer.base.progress import progress
from leantrainer.evaluation.lazy.loans import Loan, Loans, strides_like
from leantrainer.evaluation.lazy.stored import COMPUTING, HeadCopy, StoredLogits
from leantrainer.ops.temporaries import in_plain_memory

Reader = Callable[[np.ndarray], Tensor]  # row numbers -> a block with a row for each


class Edit(NamedTuple):
    """An assignment to some columns of some rows."""

    rows: np.ndarray  # sorted
    places: np.ndarray  # of each of them, for `values`
    columns: np.ndarray | None  # None is all; with two axes, each place has its own
    values: Reader

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `rows` it changes, and their places. Of two values for a row, the last wins."""
        at = np.searchsorted(self.rows, rows, "right") - 1
        hits = np.flatnonzero(self.rows[at] == rows)
        return hits, self.places[at[hits]]


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's values. They never change, so what was derived from them cannot go stale."""

    compute: Reader
    template: Tensor  # a block of no rows
    stored: StoredLogits
    origins: np.ndarray  # the stored row that each is computed from
    is_plain: bool = False  # whether each simply equals that row
    edits: tuple[Edit, ...] = ()

    def read(self, rows: np.ndarray) -> Tensor:
        block, later = None, []
        for edit in reversed(self.edits):
            hits, places = edit.find(rows)
            if len(hits) == len(rows) and edit.columns is None:
                block = edit.values(places).to(self.template).expand(-1, self.template.shape[1])
                break
            if len(hits):
                later.append((edit, hits, places))
        block = self.compute(rows) if block is None else block
        block = block.clone() if later else block
        for edit, hits, places in reversed(later):
            columns = edit.columns
            columns = columns[places] if columns is not None and columns.ndim == 2 else columns
            where = hits if columns is None else (hits[:, None], columns)
            block[where] = edit.values(places).to(self.template)
        return block


@dataclass(eq=False)
class Table:
    """What an array shares with its views. An assignment replaces its `rows`."""

    rows: Rows
    loans: Loans = field(default_factory=Loans)

    def edit(self, edit: Edit) -> None:
        self.rows = replace(self.rows, edits=(*self.rows.edits, edit), is_plain=False)

    def current(self, rows: np.ndarray, columns: range) -> Rows:
        """Its values, with what real views have written to these rows and columns."""
        head = self.rows.stored.head
        for loan, places in self.loans.overlapping(rows, columns):
            _collect(self, head, loan, places)
        head.raise_if_spoiled()
        return self.rows

    def refresh(self, rows: np.ndarray) -> None:
        """Passes an assignment to these rows on to the real views."""
        for loan, places in self.loans.overlapping(rows, range(self.rows.template.shape[1])):
            self.fill(loan, places)

    def fill(self, loan: Loan, places: np.ndarray) -> None:
        values, kept = self.rows, _key_of(loan.columns)
        with values.stored.computing():
            for group in by_tile(values.stored, values.origins[loan.rows[places]]):
                loan.write(places[group], values.read(loan.rows[places[group]])[:, kept])


def _key_of(columns: range) -> Any:
    if columns.step < 0:
        return np.array(columns, np.int64)
    return slice(columns.start, columns.stop, columns.step)


def _collect(table: Table | None, head: HeadCopy, loan: Loan, places: np.ndarray) -> None:
    """Turns the writes to a real view into an assignment to its table."""
    with in_plain_memory():
        changed = np.unique(loan.take_changes(places))
    if any(len(rival.places_of(loan.rows[changed])) for rival in tuple(loan.rivals)):
        head.spoiled = (
            "a view of lazy predictions was changed while another view of the same values was "
            "held, which did not follow. Take one of them with a copy"
        )
    if table is not None and len(changed):
        shape, like = (len(changed), len(loan.columns)), table.rows.template
        with torch.inference_mode(False), in_plain_memory():
            kept = head.allocate(shape, like, "changing a view")
            for piece in loan.pieces(np.arange(len(changed))):
                kept[piece] = loan.read(changed[piece])
        columns = None if loan.columns == range(like.shape[1]) else np.array(loan.columns)
        table.edit(Edit(loan.rows[changed], np.arange(len(changed)), columns, kept.__getitem__))


def _take_back(table: Any, head: Any, loans: Loans, loan: Loan) -> None:
    """The last real array over a loan's memory is gone. `table` and `head` are weak references."""
    table, head = table(), head()
    try:
        if head is not None and (table is not None or loan.rivals):
            for other in (loan, *loan.rivals):
                _collect(table, head, other, other.places_of(loan.rows))
    except MemoryError as error:  # a finalizer cannot raise
        head.spoiled = str(error)
    finally:
        loans.remove(loan)


@dataclass(frozen=True, eq=False)
class View:
    table: Table
    index: np.ndarray  # the table's row at each position; it has every axis but the classes'
    columns: range
    axis: int = -1  # of the classes, counted from the end

    @classmethod
    def of(cls, rows: Rows, positions: tuple[int, ...], axis: int = -1) -> "View":
        index = np.arange(len(rows.origins)).reshape(positions)
        return cls(Table(rows), index, range(rows.template.shape[1]), axis)

    @property
    def stored(self) -> StoredLogits:
        return self.table.rows.stored

    @property
    def shape(self) -> tuple[int, ...]:
        at = self.index.ndim + 1 + self.axis
        return (*self.index.shape[:at], len(self.columns), *self.index.shape[at:])

    @property
    def template(self) -> Tensor:
        return self.table.rows.template.new_empty(0, len(self.columns))

    @property
    def nbytes(self) -> int:
        return self.index.size * len(self.columns) * self.table.rows.template.element_size()

    @property
    def has_whole_rows(self) -> bool:
        return self.columns == range(self.table.rows.template.shape[1])

    @property
    def is_contiguous(self) -> bool:
        return self.axis == -1 and self.has_whole_rows and self.index.flags.c_contiguous

    @property
    def is_plain(self) -> bool:
        """Whether its rows are the head's own logits."""
        return self.has_whole_rows and self.table.current(self.index, self.columns).is_plain

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, with the classes last, if the table were real."""
        width = self.table.rows.template.shape[1]
        steps = (step // self.index.itemsize * width for step in self.index.strides)
        return (*steps, self.columns.step)

    def origins(self, positions: tuple[int, ...] | None = None) -> np.ndarray:
        index = self.index if positions is None else np.broadcast_to(self.index, positions)
        return self.table.rows.origins[index.reshape(-1)]

    def reader(self, positions: tuple[int, ...] | None = None) -> Reader:
        """Reads today's values, by their flat place once they are broadcast to `positions`."""
        index = self.index if positions is None else np.broadcast_to(self.index, positions)
        rows, flat = self.table.current(self.index, self.columns), index.reshape(-1)
        kept = _key_of(self.columns)
        return lambda places: rows.read(flat[places])[:, kept]

    def copy(self) -> "View":
        rows = Rows(self.reader(), self.template, self.stored, self.origins(), self.is_plain)
        return View.of(rows, self.index.shape, self.axis)

    def with_index(self, index: np.ndarray) -> "View":
        """A view if `index` is a view of this one's, as real arrays would be, and else a copy."""
        view = replace(self, index=index)
        return view if np.may_share_memory(index, self.index) else view.copy()

    def reshaped(self, shape: tuple[int, ...]) -> "View | None":
        if self.axis != -1 or shape[-1:] != (len(self.columns),):
            return None
        return self.with_index(self.index.reshape(shape[:-1]))

    def permuted(self, order: list[int]) -> "View":
        classes = len(order) + self.axis
        others = [axis - 1 if axis > classes else axis for axis in order if axis != classes]
        axis = order.index(classes) - len(order)
        return replace(self, index=self.index.transpose(others), axis=axis)

    def build(self, use: str) -> Tensor:
        shape = (*self.index.shape, len(self.columns))
        result = self.stored.head.allocate(shape, self.template, use)
        flat, read = result.view(self.index.size, len(self.columns)), self.reader()
        with self.stored.computing():
            for places in by_tile(self.stored, self.origins()):
                flat[places] = read(places)
        return result.movedim(-1, self.axis)

    def _lend(self, use: str) -> tuple[Tensor, Loan | None]:
        if not self.nbytes:
            return self.build(use), None
        table, head = self.table, self.stored.head
        shape = (*self.index.shape, len(self.columns))
        strides, span = strides_like(shape, self.strides)
        table.current(self.index, self.columns)
        with torch.inference_mode(False), in_plain_memory():
            values = head.allocate(shape, self.template, use, span).as_strided(shape, strides)
            loan = Loan(self.index, self.columns, values)
            table.fill(loan, np.arange(self.index.size))
            # The same memory in a storage of its own, which dies with the borrower's last view.
            lent = torch.from_dlpack(values).movedim(-1, self.axis)
        table.loans.add(loan)
        owners = weakref.ref(table), weakref.ref(head)
        weakref.finalize(
            lent.untyped_storage(), _take_back, *owners, table.loans, loan
        ).atexit = False
        return lent, loan

    def lend_tensor(self, use: str) -> Tensor:
        """Real values that act as this view: a change to either reaches the other."""
        return self._lend(use)[0]

    def lend_array(self, use: str, drops_classes: bool = False) -> np.ndarray:
        lent, loan = self._lend(use)
        array = lent.numpy().view()  # NumPy unlocks an array only if its base is an array
        array = array[..., 0] if drops_classes else array
        if loan:
            loan.guard(array)
        return array


def view_of(stored: StoredLogits, positions: tuple[int, ...]) -> View:
    head, row_at = stored.head, stored.row_at
    template = torch.empty(0, head.classes, dtype=head.dtype, device="cpu")
    rows = Rows(lambda at: stored.read(row_at[at]), template, stored, row_at, is_plain=True)
    return View.of(rows, positions)


def by_tile(stored: StoredLogits, origins: np.ndarray) -> Iterator[np.ndarray]:
    """The places in `origins` in small groups, such that each tile is computed only once."""
    size = stored.head.tile_rows
    tiles = origins // size
    order = np.argsort(tiles, kind="stable")
    with progress(COMPUTING, len(origins)) as advance:
        for group in np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1):
            for start in range(0, len(group), size):
                places = group[start : start + size]
                yield places
                advance(len(places))
