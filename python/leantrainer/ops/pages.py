"""Host memory for tensors that are off their device, and the rings that carry them both ways."""

import errno
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.base.oom import Attempt
from leantrainer.base.sizes import format_size
from leantrainer.ops.devices import device_for

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # what the kernels can scale and add
UNBOUNDED = 2**60  # bytes
_SLOT_UNIT = 4 * _C.PAGE_SPAN
_LARGEST_SLOT = 8 * 2**20
_SMALL_RING_BYTES = 2**19


class HostBuffer:
    """Bytes in RAM, or in a nameless file in `folder`. They go with their last reference.

    RAM that is written again and again should be shared, or each forked worker keeps a copy.
    """

    def __init__(self, size: int, folder: Path | None = None, is_shared: bool = False) -> None:
        self.size = size
        self.on_disk = folder is not None
        self.handle = _C.pages_create(size, os.fsencode(folder or ""), is_shared)

    def array(self) -> np.ndarray:
        """The bytes themselves. Flush the queue first, if it has carried any of them."""
        return _C.pages_array(self.handle)

    def evict(self) -> None:
        """Takes a file's pages out of this process's resident memory."""
        _C.pages_evict(self.handle)


@dataclass
class HostBudget:
    """The bytes that one trainer has left, for paging, offloading and predictions together."""

    ram: int = UNBOUNDED
    disk: int = UNBOUNDED


class HostSpace:
    """Hands out pages: in RAM while its own share and the budget last, and then on disk."""

    def __init__(self, ram: int, folder: Path | None, budget: HostBudget | None = None) -> None:
        self.folder = folder
        self.ram = self.disk = 0  # bytes in use
        self._share = ram
        self._budget = budget or HostBudget()

    def _count(self, size: int, on_disk: bool) -> None:
        if on_disk:
            self.disk += size
            self._budget.disk -= size
        else:
            self.ram += size
            self._budget.ram -= size

    def _on_disk(self, size: int) -> HostBuffer:
        cure = "Free some of it, or set LeanConfig(spill_dir=...) to a larger disk"
        try:
            if self.folder is None:
                raise OSError(errno.ENOSPC, "no folder on a disk was found")
            if size > self._budget.disk:
                cure = "Set LeanConfig(spill_dir=...) to a folder that has the room, even this one"
                raise OSError(errno.ENOSPC, "no more is used unasked")
            return HostBuffer(size, self.folder)
        except OSError as error:
            raise OSError(
                error.errno,
                f"paging has {format_size(self.ram)} in RAM and {format_size(self.disk)} on disk, "
                f"and {self.folder or 'the disk'} cannot take {format_size(size)} more "
                f"({error.strerror}). {cure}",
            ) from None

    @property
    def ram_left(self) -> int:
        return min(self._share - self.ram, self._budget.ram)

    def allocate(self, size: int, is_shared: bool = True) -> HostBuffer:
        fits = size <= self.ram_left
        pages = HostBuffer(size, None, is_shared) if fits else self._on_disk(size)
        self._count(size, pages.on_disk)
        weakref.finalize(pages, self._count, -size, pages.on_disk).atexit = False
        return pages


def empty_squares(elements: int, device: torch.device) -> Tensor:
    """Room for the sums of squares that a send takes on its way. Only `norm_of` can read them."""
    return torch.empty(-(-elements // _C.PAGE_SPAN), dtype=torch.int64, device=device)


def norm_of(squares: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The norm of what was sent times `factors`, and 1.0 if any of it is not finite, else 0.0."""
    result = torch.empty(2, dtype=torch.float32, device=squares.device)
    device_for(squares.device).run(_C.pages_norm, squares, factors, result)
    return result[0], result[1]


def as_tensors_name_it(device: torch.device) -> torch.device:
    """accelerate says "cpu:0" under DDP, and "cuda" for one GPU."""
    return torch.empty(0, device=device).device


def _row(tensor: Tensor, as_floats: bool) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("only a contiguous tensor can be paged")
    row = tensor.detach().view(-1)
    return row if as_floats else row.view(torch.uint8)


class TransferQueue:
    """Owns a pinned ring for each direction on one device, from its first use until `close`.

    No call waits for the device unless a ring is full. Offsets are in bytes, and `factors` is a
    float32 tensor by whose items the stored values are multiplied in turn.
    """

    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self.device = as_tensors_name_it(device)
        self.sent = self.fetched = 0  # bytes
        self.ring_bytes = ring_bytes
        self._backend = device_for(self.device)
        self._handle: _C.Conveyor | None = None
        self._lock = threading.RLock()  # autograd has threads of its own

    def _create(self, ring_bytes: int) -> "_C.Conveyor":
        # With many slots, a small tensor wastes little of a ring.
        slot_bytes = min(ring_bytes // _C.MAX_RING_SLOTS, _LARGEST_SLOT)
        slot_bytes = max(slot_bytes // _SLOT_UNIT, 1) * _SLOT_UNIT
        slots = min(max(ring_bytes // slot_bytes, 1), _C.MAX_RING_SLOTS)
        return self._backend.run(_C.conveyor_create, slot_bytes, slots)

    def open(self) -> "TransferQueue":
        """With small rings, if the device is too full for its own."""
        with self._lock:
            if self._handle is None:
                with Attempt(lambda: self.device, self.ring_bytes > _SMALL_RING_BYTES):
                    self._handle = self._create(self.ring_bytes)
                self._handle = self._handle or self._create(_SMALL_RING_BYTES)
        return self

    def _run(self, function: Callable[..., None], *args: Any) -> None:
        with self._lock:
            self._backend.run(function, self.open()._handle, *args)

    def send(
        self, pages: HostBuffer, tensor: Tensor, offset: int = 0, squares: Tensor | None = None
    ) -> None:
        """The tensor may be freed or changed as soon as this returns."""
        row = _row(tensor, squares is not None)
        self._run(_C.conveyor_send, pages.handle, offset, row, None, squares, False)
        self.sent += tensor.nbytes

    def add(
        self, pages: HostBuffer, tensor: Tensor, factors: Tensor | None, squares: Tensor
    ) -> None:
        """pages = pages * factors + tensor"""
        self._run(_C.conveyor_send, pages.handle, 0, _row(tensor, True), factors, squares, True)
        self.sent += tensor.nbytes
        self.fetched += tensor.nbytes

    def fetch(
        self, pages: HostBuffer, tensor: Tensor, offset: int = 0, factors: Tensor | None = None
    ) -> Tensor:
        """Fills the tensor, and returns it."""
        row = _row(tensor, factors is not None)
        self._run(_C.conveyor_fetch, pages.handle, offset, row, factors)
        self.fetched += tensor.nbytes
        return tensor

    def prefetch(self, pages: HostBuffer) -> None:
        """Starts the pages that will be fetched next on their way. A wrong guess does no harm."""
        self._run(_C.conveyor_prefetch, pages.handle)

    def flush(self) -> None:
        """Waits until all that was sent is in its pages."""
        if self._handle is not None:
            self._run(_C.conveyor_flush)

    def close(self) -> None:
        """Frees the rings. The next use opens them again."""
        with self._lock:
            self.flush()
            self._handle = None
