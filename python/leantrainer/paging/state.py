"""Moves the tensors in an optimizer's state between the device and their pages."""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leantrainer.ops.pages import HostBuffer, HostSpace, TransferQueue
from leantrainer.paging.paged_tensor import PagedTensor, Unpaged
from leantrainer.paging.stored import Stored

Entries = dict[Any, Any]  # one weight's state


def bring_back(entries: Entries) -> dict[Any, PagedTensor]:
    """Puts ordinary tensors in place of the paged ones, and returns those."""
    paged = {key: value for key, value in entries.items() if isinstance(value, PagedTensor)}
    entries.update({key: value.fetch() for key, value in paged.items()})
    entries.update({key: value.data for key, value in entries.items() if type(value) is Unpaged})
    return paged


class PagedState:
    """Knows which weights have their state paged in one run, and holds the pages set aside for it.

    Once it is written, the state belongs to the optimizer and outlives the run.
    """

    def __init__(
        self, queues: Mapping[torch.device, TransferQueue], space: HostSpace, least_bytes: int
    ) -> None:
        self._queues = queues
        self._space = space
        self._least_bytes = least_bytes
        self._spare: dict[Tensor, list[HostBuffer]] = {}

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._spare

    def include(self, weight: Tensor, entries: Entries, sizes: list[int]) -> None:
        """Sets pages aside now, since a disk that fills during a step would leave it half done."""
        paged = [value for value in entries.values() if isinstance(value, PagedTensor)]
        queue = self._queues[weight.device]
        for value in paged:  # from an earlier run, whose rings need not be opened again
            if value.stored.queue is not queue:
                value.stored.queue.close()
                value.stored.queue = queue
        missing = Counter(sizes) - Counter(value.nbytes for value in paged)
        large = [size for size in missing.elements() if size >= self._least_bytes]
        self._spare[weight] = [self._space.allocate(size) for size in large]
        before = {
            key: weakref.ref(value) for key, value in entries.items() if type(value) is Tensor
        }
        self.send(weight, entries, {})
        # Code that ran out of memory may be about to write to one. It goes after the next update.
        entries.update({key: held for key, ref in before.items() if (held := ref()) is not None})

    def empty(self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> PagedTensor:
        size, spare = torch.Size(shape).numel() * dtype.itemsize, self._spare[weight]
        sizes = [pages.size for pages in spare]
        pages = spare.pop(sizes.index(size)) if size in sizes else self._space.allocate(size)
        return PagedTensor.of(Stored(self._queues[weight.device], pages, dtype), shape)

    def is_worth_paging(self, value: Tensor) -> bool:
        is_dense = value.layout == torch.strided and value.is_contiguous()
        return is_dense and value.dim() > 0 and value.nbytes >= self._least_bytes

    def send(self, weight: Tensor, entries: Entries, earlier: dict[Any, PagedTensor]) -> None:
        """Pages a weight's state, into the `earlier` pages where they fit."""
        if weight not in self:
            return
        found = {
            key: value
            for key, value in entries.items()
            if type(value) is Tensor and value.device == weight.device
            if self.is_worth_paging(value) and not value.requires_grad
        }
        # A tensor that shares its memory stays, or it would no longer follow its twin.
        users = Counter(value.untyped_storage().data_ptr() for value in (weight, *found.values()))
        for key, value in found.items():
            storage = value.untyped_storage()
            if users[storage.data_ptr()] > 1 or storage.nbytes() != value.nbytes:
                continue
            paged = earlier.get(key)
            if paged is None or (paged.shape, paged.dtype) != (value.shape, value.dtype):
                paged = self.empty(weight, value.shape, value.dtype)
            paged.stored.write(value)
            entries[key] = paged
