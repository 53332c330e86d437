"""The batches of one array among an evaluation's outputs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer.base.nested import stored_dtype
from leantrainer.base.progress import setting_aside
from leantrainer.evaluation.storage import Storage
from leantrainer.head.fused_ops import is_runnable
from leantrainer.head.head_call import HeadCall
from leantrainer.head.lazy import LazyLogits
from leantrainer.ops.accumulator import SLOT_BYTES, Column, Sink
from leantrainer.ops.fused import predict
from leantrainer.ops.operands import FLOAT_DTYPES, Projection
from leantrainer.ops.self_check import failed_self_check
from leantrainer.report import Fallback


class Series:
    """Owns the columns of one output, from its first batch until `finish`."""

    def __init__(self, storage: Storage, path: str, joins: bool) -> None:
        self._storage = storage
        self._path = path
        self._joins = joins
        # Batches kept apart start a new one when their type changes.
        self._columns: list[Column] = []
        self._shapes: list[tuple[int, ...]] = []
        self._has_row_per_example = True
        self._largest_file = 0
        self._early: tuple[Projection | None, tuple[int, ...]] | None = None

    def _expected_rows(self, shape: tuple[int, ...]) -> int:
        self._has_row_per_example &= shape[0] == self._storage.batch_examples
        return self._storage.total_examples if self._has_row_per_example else 0

    def _column_for(self, dtype: torch.dtype, ndim: int) -> Column:
        dtype = stored_dtype(dtype)
        last = self._columns[-1] if self._columns else None
        if last and self._joins:
            if last.ndim != ndim:
                raise ValueError(
                    f"{self._path} has {ndim} dimensions in one batch and {last.ndim} in another; "
                    "set eval_do_concat_batches=False to keep the batches apart"
                )
            dtype = torch.promote_types(last.dtype, dtype)
        if last and (last.dtype, last.ndim) == (dtype, ndim):
            return last
        column = Column(self._storage.accumulator, dtype, ndim, self._joins)
        if last and self._joins:
            earlier = self._columns.pop().finish()
            step = max(SLOT_BYTES // max(earlier[:1].nbytes, 1), 1)
            for start in range(0, max(len(earlier), 1), step):
                column.append(earlier[start : start + step])
        self._columns.append(column)
        return column

    def add(self, batch: Tensor | np.ndarray) -> None:
        shape = tuple(batch.shape)
        with setting_aside(self._larger_file(shape or (1,), batch.dtype.itemsize)):
            if not (isinstance(batch, LazyLogits) and self._stream(batch)):
                self._drop_early()
                real = batch.real_for("collecting") if isinstance(batch, LazyLogits) else batch
                self._append(real)
        self._shapes.append(shape)

    def _larger_file(self, shape: tuple[int, ...], item_bytes: int) -> int:
        """The size that this batch reserves on disk for all the rows, or 0."""
        size = self._expected_rows(shape) * math.prod(shape[1:]) * item_bytes
        if size <= max(self._largest_file, self._storage.accumulator.host_memory):
            return 0
        self._largest_file = size
        return size

    def _append(self, batch: Tensor | np.ndarray) -> None:
        batch = batch.reshape(1) if batch.ndim == 0 else batch
        if isinstance(batch, Tensor):
            dtype, batch = batch.dtype, self._within_reach(batch)
        else:
            dtype = torch.from_numpy(np.empty(0, batch.dtype)).dtype
        self._column_for(dtype, batch.ndim).append(batch, self._expected_rows(batch.shape))

    def _within_reach(self, batch: Tensor) -> Tensor | np.ndarray:
        """The batch as it is if the ring can carry it, or else copied to the host by torch."""
        dtype = batch.dtype if batch.dtype in FLOAT_DTYPES else torch.float32
        cause = failed_self_check(batch.device, "predictions", dtype)
        if cause:
            self._storage.report.add_fallback(Fallback("copying predictions", cause))
        elif self._storage.ring_serves(batch.device):
            return batch
        return batch.detach().cpu().to(stored_dtype(batch.dtype)).numpy()

    def _stream(self, lazy: LazyLogits) -> bool:
        if not lazy.is_pending or lazy.form.classes_first:
            return False
        form, source = lazy.form, lazy.source
        shape = form.shape or (1,)
        if self._early == (form.projection, shape) and self._columns[-1].dtype == stored_dtype(
            form.dtype
        ):
            self._early = None
            source.note_fused("predictions", "with the loss")
            return True
        self._drop_early()
        device = form.projection.input.device
        if not is_runnable(lazy, "predictions") or not self._storage.ring_serves(device):
            return False
        column = self._column_for(form.dtype, len(shape))
        if column.dtype not in FLOAT_DTYPES:
            return False
        predict(
            form.for_kernels(form.projection.input.shape[:-1]),
            source.head.scratch,
            sink=column.sink(shape, self._expected_rows(shape)),
        )
        source.note_fused("predictions", "sweep")
        ahead = source.lookahead
        if ahead and source.scored is form.projection and shape == source.shape:
            name = source.head.name
            ahead.sink_for = lambda later: (
                self._early_sink(later) if later.head.name == name else None
            )
            ahead.on_streamed = self._note_early
        return True

    def _early_sink(self, source: HeadCall) -> "Sink | None":
        """Lets the next batch's loss write its logits here, before it is known they are wanted."""
        self._drop_early()
        column, storage = self._columns[-1] if self._columns else None, self._storage
        if not column or column.ndim != len(source.shape) or column.dtype not in FLOAT_DTYPES:
            return None
        if storage.total_with(math.prod(source.shape) * column.dtype.itemsize) > storage.room:
            return None  # they may be about to turn lazy
        return column.sink(source.shape, self._expected_rows(source.shape))

    def _note_early(self, source: HeadCall) -> None:
        self._early = (source.scored, source.shape)

    def _drop_early(self) -> None:
        if self._early is not None:
            self._columns[-1].retract()
            self._early = None

    def discard(self) -> None:
        self._drop_early()
        while self._columns:
            self._columns.pop().discard()

    def finish(self) -> Any:
        self._drop_early()
        arrays: list[np.ndarray] = []
        for column in self._columns:
            finished = [column.finish()] if self._joins else column.finish()
            size = sum(array.nbytes for array in finished)
            self._storage.disk_bytes += size if column.on_disk else 0
            self._storage.memory_bytes += 0 if column.on_disk else size
            arrays += finished
        if self._joins and len(self._shapes) > 1:
            return arrays[0]
        # Stock leaves a 0-d output as it is unless it has others to be joined to.
        arrays = [array.reshape(shape) for array, shape in zip(arrays, self._shapes, strict=True)]
        return arrays[0] if self._joins else arrays
