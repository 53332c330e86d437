"""Sends each gradient to the host as soon as backward has finished it."""

import weakref

import torch
from torch import Tensor

from leantrainer.ops.pages import HostSpace, TransferQueue, empty_squares
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.stored import Stored


class PagedGradient:
    """Owns the hook on one weight, and the pages that its gradient uses in every step of a run.

    The window's first gradient is replaced with a `PagedTensor`, to which autograd adds the later
    ones. So setting `weight.grad` to None discards the window, as it does without paging.
    """

    def __init__(self, weight: Tensor, queue: TransferQueue, space: HostSpace) -> None:
        self._queue = queue
        self._space = space
        self._take_room(weight)  # now, so that backward cannot run out of it
        self._last: weakref.ref[Stored] | None = None
        self._hook = weight.register_post_accumulate_grad_hook(self.send)

    def _take_room(self, weight: Tensor) -> None:
        self._pages = self._space.allocate(weight.nbytes)
        self._squares = empty_squares(weight.numel(), weight.device)
        self._kind = weight.shape, weight.dtype, weight.device

    def send(self, weight: Tensor) -> None:
        gradient = weight.grad
        if type(gradient) is not Tensor or gradient.layout != torch.strided:
            return  # it is paged already, or sparse, or a hook has taken it
        kind = gradient.shape, gradient.dtype, gradient.device
        if kind != self._kind or gradient.requires_grad or not gradient.is_contiguous():
            return
        if self._last and self._last():  # somebody has kept an earlier step's gradient
            self._take_room(weight)
        stored = Stored(self._queue, self._pages, gradient.dtype, self._squares)
        stored.write(gradient)
        self._last = weakref.ref(stored)
        weight.grad = PagedTensor.of(stored, gradient.shape)

    def close(self) -> None:
        self._hook.remove()
