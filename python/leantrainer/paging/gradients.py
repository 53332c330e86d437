"""Sends each gradient to the host as soon as backward has finished it."""

import weakref

import torch
from torch import Tensor

from leantrainer.ops.pages import HostBuffer, HostSpace, TransferQueue, empty_squares
from leantrainer.paging.narrow_gradients import NarrowStored, narrowed
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.stored import Stored


class PagedGradient:
    """Owns the hook on one weight, and the pages that its gradient uses in every step of a run.

    The window's first gradient is replaced with a `PagedTensor`, to which autograd adds the later
    ones. So setting `weight.grad` to None discards the window, as it does without paging.
    """

    def __init__(
        self, weight: Tensor, queue: TransferQueue, space: HostSpace, narrow: torch.dtype | None
    ) -> None:
        self.narrow = narrow  # the pages' dtype, until a gradient does not fit it
        self._queue = queue
        self._space = space
        self._wide_bytes = weight.nbytes
        self._pages: HostBuffer | None
        self._take_room(weight)  # now, so that backward cannot run out of it
        self._last: weakref.ref[Stored] | None = None
        self._hook = weight.register_post_accumulate_grad_hook(self.send)

    @property
    def saved_bytes(self) -> int:
        """By its being narrow."""
        return self._wide_bytes // 2 if self.narrow else 0

    def _take_room(self, weight: Tensor) -> HostBuffer:
        self._squares = empty_squares(weight.numel(), weight.device)
        self._pages = self._space.allocate(weight.nbytes // (2 if self.narrow else 1))
        self._kind = weight.shape, weight.dtype, weight.device
        return self._pages

    def _take_wide_pages(self) -> HostBuffer:
        """For a narrow gradient that is written to, as the later steps' are then likely to be."""
        self.narrow = self._pages = None
        return self._space.allocate(self._wide_bytes)

    def send(self, weight: Tensor) -> None:
        gradient = weight.grad
        if type(gradient) is not Tensor or gradient.layout != torch.strided:
            return  # it is paged already, or sparse, or a hook has taken it
        kind = gradient.shape, gradient.dtype, gradient.device
        if kind != self._kind or gradient.requires_grad or not gradient.is_contiguous():
            return
        values = narrowed(gradient, self.narrow) if self.narrow else gradient
        if values is None:
            values, self.narrow, self._pages = gradient, None, None
        pages = self._pages
        if pages is None or (self._last and self._last()):  # somebody may keep an earlier gradient
            pages = self._take_room(weight)
        stored = Stored(self._queue, pages, values.dtype, self._squares)
        stored.write(values)
        if values is not gradient:
            stored = NarrowStored(stored, self._take_wide_pages)
        self._last = weakref.ref(stored)
        weight.grad = PagedTensor.of(stored, gradient.shape)

    def close(self) -> None:
        self._hook.remove()
