"""The extension's eval accumulator: batches go in from any device, NumPy arrays come out."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.base.nested import PADDING, stored_dtype
from leantrainer.ops.devices import Device, device_for, host_device
from leantrainer.ops.pages import UNBOUNDED

Sink: TypeAlias = "_C._Sink"
SLOT_BYTES = 8 * 2**20
RING_BYTES = _C.RING_SLOTS * SLOT_BYTES  # on the GPU, and as much again pinned


class Accumulator:
    """Columns that share one pinned ring and one budget of host memory."""

    def __init__(
        self,
        host_memory: int,
        spill_dir: Path | None,
        slot_bytes: int = SLOT_BYTES,
        disk: int = UNBOUNDED,
    ) -> None:
        self.host_memory, self.spill_dir = host_memory, spill_dir
        directory = b"" if spill_dir is None else os.fsencode(spill_dir)
        self.handle = _C.accumulator_create(host_memory, disk, directory, slot_bytes)

    def opened_on(self, device: torch.device) -> "Accumulator":
        Column(self, torch.uint8, 1).append(torch.zeros(1, dtype=torch.uint8, device=device))
        return self

    def close(self) -> None:
        """Frees the ring and every unfinished column. Finished arrays own their memory."""
        _C.accumulator_close(self.handle)


class Column:
    """One output. Its batches are joined on axis 0 and padded on the others, or kept apart."""

    def __init__(
        self, accumulator: Accumulator, dtype: torch.dtype, ndim: int, joins: bool = True
    ) -> None:
        self.dtype = stored_dtype(dtype)
        self.ndim = ndim
        self.on_disk = False
        padding = torch.tensor([PADDING], device="cpu").to(self.dtype).numpy()
        self._handle = accumulator.handle
        self._index = _C.accumulator_add_column(self._handle, padding, ndim, joins)

    def sink(self, shape: tuple[int, ...], expected_rows: int = 0) -> Sink:
        """Where a kernel writes the next batch. `expected_rows` is the column's final length."""
        return self._handle, self._index, tuple(shape), expected_rows

    def append(self, batch: Tensor | np.ndarray, expected_rows: int = 0) -> None:
        backend: Device
        if isinstance(batch, np.ndarray):
            shareable = np.require(batch, requirements=("C", "A", "W"))
            batch, backend = torch.from_numpy(shareable), host_device()
        else:
            backend = device_for(batch.device)
        if stored_dtype(batch.dtype) != self.dtype:
            batch = batch.to(self.dtype)
        batch = batch.detach().resolve_conj().resolve_neg().contiguous()
        backend.run(_C.accumulator_append, self.sink(batch.shape, expected_rows), batch)

    def retract(self) -> None:
        """Drops the last batch."""
        _C.accumulator_retract(self._handle, self._index)

    def discard(self) -> None:
        """Drops every batch, and gives their room back."""
        _C.accumulator_discard(self._handle, self._index)

    def finish(self) -> Any:
        """The array, or the list of batches. Nothing is copied."""
        arrays, self.on_disk = _C.accumulator_finish(self._handle, self._index)
        return arrays
